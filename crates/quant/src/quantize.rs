//! The quantize stage.

use ckptforge_engine::{Error, Executor, HasInputs, Input, PlanContext, Result, clipped, names};
use ckptforge_formats::conventions::modelopt::{self, tier};
use ckptforge_formats::conventions::{comfy, gpt_oss, quanto};
use ckptforge_formats::diffusion::{self, Diffusion};
use ckptforge_formats::encode::Encoding;
use ckptforge_formats::imatrix::{Imatrix, Statistics};
use ckptforge_formats::{Model, Modules, Stage, Weight};

use crate::encodings;
use crate::error::QuantError;
use crate::format::Format;
use crate::options::Quantize;
use crate::select::select;
use crate::target;
use crate::weights::{Choice, quantize_weights};

impl HasInputs for Quantize {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        Input::given([("map", &mut self.map), ("tier", &mut self.tier), ("importance", &mut self.importance)])
    }
}

impl Stage for Quantize {
    fn apply(&self, model: &mut Model, context: &mut PlanContext) -> Result<()> {
        let encoding = self.encoding(model, context).map_err(Error::rejected)?;
        model.require_understood("quantise")?;
        // The result would lose the block by which loaders find the experts.
        if model.quant_method() == Some(gpt_oss::NAME) && *encoding.layout != gpt_oss::MXFP4 {
            return Err(Error::rejected(QuantError::BesideGptOss));
        }
        if modelopt::is_hybrid(model) && *encoding.layout != modelopt::MXFP8 {
            return Err(Error::rejected(QuantError::BesideHybrid));
        }
        let mut choices = select(self, encoding, model, context)?;
        let moved = self.move_codes(encoding, &mut choices, model, context)?;
        let has_quantized = model.quantized().next().is_some();
        // quanto's one layout holds several formats.
        let is_done = |choice: &mut Choice| {
            let stored = || model.weights.get(&choice.name).and_then(Weight::quantized);
            has_quantized
                && choice.encoding.layout.convention != quanto::NAME
                && stored().is_some_and(|weight| {
                    weight.layout == choice.encoding.layout && weight.scheme == choice.encoding.scheme()
                })
        };
        let kept: Vec<Choice> = choices.extract_if(.., is_done).collect();
        for choice in &kept {
            context.left_alone("in this format already", &choice.name);
        }
        target::widen_scales(&mut choices, model);
        self.warn_of_defaults(model, context);
        let earlier_tier = tier::modules(model);
        let statistics = self.statistics(encoding, model, context)?;
        let done = quantize_weights(model, choices, statistics.as_ref(), context);
        context.check()?;
        if done.is_empty() && kept.is_empty() && moved == 0 {
            let message =
                "there is no weight to quantise: none that was chosen is a float matrix that fits the format";
            let hint = match model.quantized().next() {
                Some(_) => "; to round quantised weights again, chain dequantize and quantize in a recipe",
                None => "",
            };
            context.mismatch(Some(format!("{message}{hint}")));
        } else if *encoding.layout == modelopt::MXFP8 {
            // One config block describes all MXFP8 weights, so earlier ones join the new ones' convention.
            modelopt::set_mxfp8_layout(model, encoding.layout);
            if self.tier.is_some() || earlier_tier.is_some() {
                let weights = done.iter().map(|name| &**name).chain(kept.iter().map(|choice| &*choice.name));
                let modules = weights.map(|name| names::module_of(name).to_owned());
                tier::set(model, modules.chain(earlier_tier.into_iter().flatten()));
            }
        }
        if *encoding.layout == comfy::FP8_LEGACY && comfy::has_table_in_header(model) {
            return Err(Error::rejected(QuantError::LegacyBesideTable));
        }
        target::divide_plain_stacks(model, encoding, context);
        target::fit_dtype(model, context);
        Ok(())
    }
}

impl Quantize {
    fn statistics(
        &self,
        encoding: Encoding,
        model: &Model,
        context: &mut PlanContext,
    ) -> Result<Option<Statistics>> {
        let Some(input) = &self.importance else { return Ok(None) };
        if !encoding.takes_importance() {
            return Err(Error::rejected(QuantError::NoUseForImportance(encoding.name)));
        }
        context.diagnostics.start_measuring();
        Imatrix::of_option(input, Executor::new(&context.progress))?.fit(model, context).map(Some)
    }

    fn warn_of_defaults(&self, model: &Model, context: &mut PlanContext) {
        if self.map.is_some() || self.tier.is_some() {
            return;
        }
        let diffusion = Diffusion::of(model);
        let is_unasked = self.format.is_none() && self.qtype.is_none() && model.loader.is_none();
        if is_unasked && diffusion.has_denoiser() {
            // diffusers reads quanto by the config block that a model of its own gets.
            if diffusion::class_name(&model.config).is_none() {
                context.warn(
                    "the format is quanto, which ComfyUI does not read. Name your loader with --loader, such as `--loader comfyui`",
                );
            }
        } else if is_unasked {
            context.warn(
                "the format is quanto, which only optimum-quanto and mmgp read: plain `from_pretrained` would leave these \
                 layers random. Name your loader with --loader, such as `--loader transformers`",
            );
        }
        if self.include.is_empty() && !Modules::of(&model.config).has_facts() && !diffusion.has_facts() {
            let cause = match model.config.get("model_type").and_then(|name| name.as_str()) {
                _ if diffusion.has_denoiser() => {
                    "ckptforge has no facts about this family of diffusion models".into()
                }
                Some(name) => format!("ckptforge has no facts about the model_type `{}`", clipped(name)),
                None => "no config gives a model_type".into(),
            };
            context.warn(format!(
                "{cause}, so the general rules choose the layers by their names; --dry-run shows them"
            ));
        }
    }

    fn encoding(&self, model: &Model, context: &mut PlanContext) -> Result<Encoding, QuantError> {
        if self.tier.is_some() && self.format.is_none() {
            context.warn(
                "a tier only selects modules, and the format is still quanto; for MXFP8, add --format mxfp8",
            );
        }
        match &self.map {
            Some(_) if self.tier.is_some() => Err(QuantError::Exclusive("--map", "--tier")),
            Some(_) if self.qtype.is_some() => Err(QuantError::Exclusive("--map", "--qtype")),
            Some(_) if self.safetensors_format()? != Format::Quanto => Err(QuantError::MapNeedsQuanto),
            _ => encodings::from_options(self, model),
        }
    }

    /// The same format for every weight that can take it. Whatever any release chose by default is
    /// among those, which lets `verify` follow an older output.
    pub fn on_every_weight(&self) -> impl Stage + '_ {
        OnEveryWeight(self)
    }
}

struct OnEveryWeight<'a>(&'a Quantize);

impl Stage for OnEveryWeight<'_> {
    fn apply(&self, model: &mut Model, context: &mut PlanContext) -> Result<()> {
        if self.0.map.is_some() || self.0.tier.is_some() {
            return self.0.apply(model, context);
        }
        let encoding = self.0.encoding(model, context).map_err(Error::rejected)?;
        let weights =
            model.plain().filter(|(name, tensor)| name.ends_with(".weight") || tensor.spec.shape.len() > 2);
        let choices = weights.map(|(name, _)| Choice { name: name.clone(), encoding, is_named: false });
        let choices = choices.collect();
        let statistics = self.0.statistics(encoding, model, context)?;
        quantize_weights(model, choices, statistics.as_ref(), context);
        Ok(())
    }
}
