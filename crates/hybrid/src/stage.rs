//! The hybrid stage: an MXFP8 tier, some experts in FP4, and the rest in NF3.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{Dtype, Error, Executor, HasInputs, Input, PlanContext, Result, Spec, Tensor, names};
use ckptforge_formats::conventions::modelopt::hybrid::{BitMap, KEPT_BITS};
use ckptforge_formats::conventions::modelopt::tier::Tier;
use ckptforge_formats::conventions::{kv_cache, modelopt};
use ckptforge_formats::encode::Encoding;
use ckptforge_formats::imatrix::{Imatrix, Statistics};
use ckptforge_formats::{Model, Purpose, Stage, Weight, roles};
use ckptforge_quant::{Choice, encodings};

use crate::dense;
use crate::donor::Donor;
use crate::error::HybridError;
use crate::experts::{Experts, Layer, down_projection, layers};
use crate::normalize::{arranged, normalize};
use crate::options::{Dense, Hybrid, KeptFormat};
use crate::stored::Stored;

impl HasInputs for Hybrid {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        Input::given([
            ("tier", &mut self.tier),
            ("bit-map", &mut self.bit_map),
            ("scores", &mut self.scores),
            ("donor", &mut self.donor),
            ("importance", &mut self.importance),
        ])
    }
}

impl Stage for Hybrid {
    fn apply(&self, model: &mut Model, context: &mut PlanContext) -> Result<()> {
        let nf3 =
            encodings::nf3(self.scale_rule).ok_or_else(|| Error::rejected(HybridError::NotAnNf3Rule))?;
        let kept = match self.kept_format.unwrap_or_default() {
            KeptFormat::Mxfp4 if self.donor.is_some() => {
                return Err(Error::rejected(HybridError::DonorWithMxfp4));
            }
            KeptFormat::Mxfp4 => encodings::mxfp4(None, &modelopt::MXFP4).expect("the default rule"),
            KeptFormat::Nvfp4 => encodings::nvfp4(&modelopt::NVFP4),
        };
        let usable = [&modelopt::MXFP8, &modelopt::NF3, &modelopt::NVFP4, &modelopt::MXFP4];
        let can_give = model.quantized().any(|(_, weight)| usable.contains(&weight.layout));
        let source = if can_give { arranged(model) } else { Model::default() };
        let stored = Stored::of(&source);
        let donor = Donor::open(self.donor.as_ref(), source, context)?;
        let source_scales: Vec<String> = kv_cache::scales(model).map(|(name, _)| name.clone()).collect();
        normalize(model, context)?;
        let layers = layers(model)?;
        warn_of_shapes(&layers, model, context);
        let statistics = match &self.importance {
            Some(input) => {
                Some(Imatrix::of_option(input, Executor::new(&context.progress))?.fit(model, context)?)
            }
            None => None,
        };
        let statistics = statistics.as_ref();
        let donor_scales = donor.kv_cache_scales();
        model.weights.extend(donor_scales.iter().cloned());

        context.diagnostics.start_measuring();
        let tier = self.store_tier(&stored, model, context)?;
        let bit_map = self.bit_map(&Experts { layers: &layers, model, statistics }, context)?;
        store_experts(assign(layers, &bit_map, nf3, kept), &donor, &stored, statistics, model, context)?;
        context.check()?;
        stored.warn_of_decoded(model, context);

        // The scales counted towards --fit. Declaring another convention would remove them.
        for (name, _) in &donor_scales {
            model.weights.remove(name);
        }
        let declared = model.declare_hybrid(donor.block(), &bit_map.into_keys().collect(), tier, context);
        declared.ok_or_else(|| Error::rejected(HybridError::NotAHybrid))?;
        model.weights.extend(donor_scales);
        for name in source_scales.into_iter().filter(|name| !model.weights.contains_key(name)) {
            context.changed(kv_cache::REMOVED, name);
        }
        Ok(())
    }
}

impl Hybrid {
    /// Quantises the tier, unless that is left to the loader. Returns its modules.
    fn store_tier(
        &self,
        stored: &Stored,
        model: &mut Model,
        context: &mut PlanContext,
    ) -> Result<BTreeSet<String>> {
        let candidates = match &self.tier {
            None => dense::default_modules(model, context),
            Some(input) => {
                let mut modules = model.matrices();
                modules.retain(|module| roles::expert(module).is_none());
                Tier::read(input, &modules, context)?.into_iter().collect()
            }
        };
        let tier = dense::choose(candidates, &[], &self.exclude, context)?;
        match self.dense.unwrap_or_default() {
            Dense::Mxfp8 => {
                let encoding = encodings::mxfp8(None, &modelopt::MXFP8).expect("the default rule");
                let choice =
                    |module: &String| Choice { name: names::weight_of(module), encoding, is_named: true };
                stored.quantize(model, tier.iter().map(choice).collect(), None, context);
            }
            Dense::Bf16 => {
                for module in &tier {
                    context.left_alone("in the tier, to be made MXFP8 at load", module);
                }
            }
        }
        context.check()?;
        Ok(tier)
    }
}

/// The encoding of each expert's weights. A layer that the map lacks is all NVFP4, whatever `kept` is.
fn assign(layers: Vec<Layer>, bit_map: &BitMap, nf3: Encoding, kept: Encoding) -> Vec<Choice> {
    let mut choices = Vec::with_capacity(layers.iter().flat_map(|layer| &layer.experts).map(Vec::len).sum());
    for layer in layers {
        let bits = layer.number.and_then(|number| bit_map.get(&number));
        for (expert, weights) in layer.experts.into_iter().enumerate() {
            let encoding = match bits {
                None => encodings::nvfp4(&modelopt::NVFP4),
                Some(bits) if bits[expert] == KEPT_BITS => kept,
                Some(_) => nf3,
            };
            choices.extend(weights.into_iter().map(|name| Choice { name, encoding, is_named: true }));
        }
    }
    choices
}

fn store_experts(
    mut choices: Vec<Choice>,
    donor: &Donor,
    stored: &Stored,
    statistics: Option<&Statistics>,
    model: &mut Model,
    context: &mut PlanContext,
) -> Result<()> {
    let mut copies = Vec::new();
    let mut lacking: BTreeMap<_, Vec<String>> = BTreeMap::new();
    choices.retain(|Choice { name, encoding, .. }| {
        let is_nvfp4 = *encoding.layout == modelopt::NVFP4;
        match is_nvfp4.then(|| donor.weight(name, model.weights[name].shape())) {
            Some(Ok(weight)) => {
                copies.push((name.clone(), Weight::Quantized(weight.clone())));
                context.changed("copied as NVFP4, byte for byte", name);
            }
            Some(Err(why)) if donor.is_named => lacking.entry(why).or_default().push(name.clone()),
            _ => return true,
        }
        false
    });
    for (why, names) in lacking {
        context.problem(HybridError::Donor { why, names: names::fold(names) });
    }
    donor.warn_if_foreign(copies.iter().map(|(name, _)| name), model, context)?;
    model.replace(copies);
    stored.quantize(model, choices, statistics, context);

    // The loaders expect an input scale, and discard its value.
    let one = Tensor::inline(Spec::new(Dtype::F32, []), 1f32.to_le_bytes());
    for weight in model.weights.values_mut() {
        if let Weight::Quantized(weight) = weight
            && *weight.layout == modelopt::NVFP4
            && !weight.is_calibrated()
        {
            weight.push(Purpose::InputScale, one.clone());
        }
    }
    Ok(())
}

/// The NF3 kernel's tiles are 256 wide.
fn warn_of_shapes(layers: &[Layer], model: &Model, context: &mut PlanContext) {
    let downs = layers.iter().filter_map(|layer| down_projection(&layer.experts[0]));
    for shape in downs.map(|name| model.weights[name].shape()).collect::<BTreeSet<_>>() {
        if shape[0] % 256 != 0 || shape[1] % 128 != 0 {
            context.warn(format!(
                "the NF3 serving kernel needs a hidden size that is a multiple of 256, and an expert width that is a multiple of 128 on each GPU; these are {} and {}",
                shape[0], shape[1]
            ));
        }
    }
}
