//! The hybrid stage: an MXFP8 tier, some experts in FP4, and the rest in NF3.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::layout::{self, BLOCK_KEY};
use ckptforge_engine::tier::Tier;
use ckptforge_engine::{
    Checkpoint, Dtype, Error, Input, PlanContext, Result, Spec, Stage, Tensor, TierPlan, names, roles,
};
use ckptforge_quant::{Choice, Scheme, quantise};

use crate::donor::Donor;
use crate::error::HybridError;
use crate::experts::{Layer, layers};
use crate::keep::{BitMap, KEPT};
use crate::normalise::normalise;
use crate::options::{Dense, Hybrid, KeptFormat};
use crate::{config, dense};

/// Beyond this relative RMS, a tensor's values are too small for NF3's scales.
const NF3_WARNING: f64 = 0.22;

impl Stage for Hybrid {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        Input::given([
            ("tier", &mut self.tier),
            ("bit-map", &mut self.bit_map),
            ("scores", &mut self.scores),
            ("donor", &mut self.donor),
        ])
    }

    fn apply(&self, checkpoint: &mut Checkpoint, context: &mut PlanContext) -> Result<()> {
        let nf3 = Scheme::nf3(self.scale_rule).ok_or_else(|| Error::rejected(HybridError::NotAnNf3Rule))?;
        let format = self.kept_format.unwrap_or_default();
        if self.donor.is_some() && format == KeptFormat::Mxfp4 {
            return Err(Error::rejected(HybridError::DonorWithMxfp4));
        }
        let named_donor = self.donor.as_ref().map(|input| Donor::open(input, context)).transpose()?.flatten();
        // A source that is NVFP4 already is its own donor, as far as it can be.
        let (is_donor_named, donor) =
            (named_donor.is_some(), named_donor.unwrap_or_else(|| Donor::new(checkpoint.clone())));
        normalise(checkpoint, context)?;
        let layers = layers(checkpoint)?;
        warn_of_shapes(&layers, checkpoint, context);
        let modules: Vec<String> = dense::matrices(checkpoint).into_iter().map(str::to_owned).collect();

        context.diagnostics.start_measuring();
        let tier = self.tier_modules(checkpoint, context)?;
        if let (Dense::Mxfp8, Some(scheme)) = (self.dense.unwrap_or_default(), Scheme::mxfp8(None)) {
            quantise(
                checkpoint,
                tier.iter()
                    .map(|module| Choice { name: names::weight_of(module), scheme, is_named: true })
                    .collect(),
                context,
            );
        } else {
            tier.iter()
                .for_each(|module| context.left_alone("in the tier, to be made MXFP8 at load", module));
        }
        context.check()?;
        let bit_map = self.bit_map(&layers, checkpoint, context)?;
        let schemes =
            assign(&layers, &bit_map, nf3, Scheme::mxfp4(None).filter(|_| format == KeptFormat::Mxfp4));
        store_experts(schemes, &donor, is_donor_named, checkpoint, context);
        context.check()?;
        plan_tiers(checkpoint, context);

        let block = config::render(
            donor.block(),
            &modules.iter().map(String::as_str).collect::<Vec<_>>(),
            &bit_map,
            format,
        );
        checkpoint.config.values.insert(BLOCK_KEY.into(), block);
        checkpoint.remove_side_file(layout::MODELOPT_FILE);
        // The block is already true, and holds more than could be rendered from the tensors.
        (checkpoint.tier, checkpoint.is_requantised) = (Some(tier), false);
        Ok(())
    }
}

impl Hybrid {
    fn tier_modules(&self, checkpoint: &Checkpoint, context: &mut PlanContext) -> Result<BTreeSet<String>> {
        let Some(input) = &self.tier else {
            return dense::choose(dense::default_modules(checkpoint, context), &[], &self.exclude, context);
        };
        let mut modules = dense::matrices(checkpoint);
        modules.retain(|module| roles::expert(module).is_none());
        let listed = Tier::read(input, &modules, context)?;
        dense::choose(listed.into_iter().collect(), &[], &self.exclude, context)
    }
}

/// A layer that the map lacks is all NVFP4, whatever the kept format.
fn assign<'a>(
    layers: &'a [Layer],
    bit_map: &BitMap,
    nf3: Scheme,
    other_kept: Option<Scheme>,
) -> Vec<(&'a String, Scheme)> {
    let mut schemes = Vec::new();
    for layer in layers {
        let bits = layer.number.and_then(|number| bit_map.get(&number));
        for (expert, weights) in layer.experts.iter().enumerate() {
            let scheme = bits
                .and_then(|bits| if bits[expert] == KEPT { other_kept } else { Some(nf3) })
                .unwrap_or(Scheme::NVFP4_MODELOPT);
            schemes.extend(weights.iter().map(|name| (name, scheme)));
        }
    }
    schemes
}

fn store_experts(
    schemes: Vec<(&String, Scheme)>,
    donor: &Donor,
    is_donor_named: bool,
    checkpoint: &mut Checkpoint,
    context: &mut PlanContext,
) {
    let (mut choices, mut lacking, mut kept) =
        (Vec::new(), BTreeMap::<&str, Vec<&String>>::new(), Vec::new());
    for (name, scheme) in schemes {
        let is_nvfp4 = *scheme.layout == layout::NVFP4_MODELOPT;
        kept.extend(names::module_of_weight(name).filter(|_| is_nvfp4));
        match is_nvfp4.then(|| donor.tensors(name, &checkpoint.tensors[name].spec.shape)) {
            Some(Ok(tensors)) => {
                checkpoint.tensors.extend(tensors);
                context.changed("copied as NVFP4, byte for byte", name);
            }
            Some(Err(why)) if is_donor_named => lacking.entry(why).or_default().push(name),
            _ => choices.push(Choice { name: name.clone(), scheme, is_named: true }),
        }
    }
    for (why, names) in lacking {
        context.problem(HybridError::Donor { why, names: names::fold(names) });
    }
    quantise(checkpoint, choices, context);
    // The loaders expect the tensor, and discard its value.
    let one = Tensor::inline(Spec::new(Dtype::F32, []), 1f32.to_le_bytes());
    for module in kept {
        checkpoint.tensors.entry(format!("{module}.input_scale")).or_insert_with(|| one.clone());
    }
}

/// The NF3 kernel's tiles are 256 wide.
fn warn_of_shapes(layers: &[Layer], checkpoint: &Checkpoint, context: &mut PlanContext) {
    let downs = layers
        .iter()
        .flat_map(|layer| &layer.experts[0])
        .filter(|name| name.ends_with("down_proj.weight") || name.ends_with("w2.weight"));
    for shape in downs.map(|name| &checkpoint.tensors[name].spec.shape).collect::<BTreeSet<_>>() {
        if shape[0] % 256 != 0 || shape[1] % 128 != 0 {
            context.warn(format!(
                "the NF3 serving kernel needs a hidden size that is a multiple of 256, and an expert width that is a multiple of 128 on each GPU; these are {} and {}",
                shape[0], shape[1]
            ));
        }
    }
}

fn plan_tiers(checkpoint: &Checkpoint, context: &mut PlanContext) {
    let mut tiers: BTreeMap<&str, TierPlan> = BTreeMap::new();
    for weight in layout::recognise(&checkpoint.tensors) {
        let warn_above = (*weight.layout == layout::NF3).then_some(NF3_WARNING);
        let tier = tiers.entry(weight.layout.name).or_insert(TierPlan {
            format: weight.layout.name,
            warn_above,
            ..TierPlan::default()
        });
        tier.values += weight.shape.iter().product::<usize>() as u64;
        tier.bytes += weight.bytes(checkpoint);
        tier.weights.push(weight.name);
    }
    context.tiers = tiers.into_values().collect();
}
