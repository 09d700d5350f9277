//! Fits a quantize stage to its loaders: the format and layout before it runs, and the config after.

use std::collections::BTreeSet;

use ckptforge_engine::PlanContext;
use ckptforge_formats::conventions::{compressed_tensors, deepseek};
use ckptforge_formats::encode::Encoding;
use ckptforge_formats::loaders::{Judge, Loader, Takes, Weights};
use ckptforge_formats::stacks;
use ckptforge_formats::{Model, Modules, config, is_representative, roles};
use clap::ValueEnum;

use crate::encodings;
use crate::error::QuantError;
use crate::format::{Format, FormatName, spelling};
use crate::options::{LayoutName, Quantize};
use crate::select::select;
use crate::weights::Choice;

impl Quantize {
    /// Whether the user has chosen the format, by its name or by an option that only one format has.
    pub fn has_format(&self) -> bool {
        self.format.is_some() || self.map.is_some() || self.qtype.is_some()
    }

    /// The format, where the output is no GGUF.
    pub(crate) fn safetensors_format(&self) -> Result<Format, QuantError> {
        match self.format {
            None => Ok(Format::default()),
            Some(FormatName::Safetensors(format)) => Ok(format),
            Some(FormatName::Mix(mix)) => Err(QuantError::MixOutsideGguf(&mix.name)),
        }
    }

    /// Fills in the format and the layout that the user left open, so that the recorded recipe has them.
    pub fn resolve(&mut self, model: &Model) {
        let may_be_for_stacks = matches!(self.format, Some(FormatName::Safetensors(Format::Mxfp4)));
        if self.layout.is_some()
            || (model.loader.is_none() && !may_be_for_stacks)
            || self.safetensors_format().is_err()
            || (self.has_format() && self.format.is_none())
        {
            return;
        }
        // The selection is made without the loader, whose objections would hide what the format must hold.
        let mut unaimed = model.clone();
        unaimed.loader = None;
        let encoding = encodings::from_options(self, model).ok();
        let Some(choices) =
            encoding.and_then(|encoding| select(self, encoding, &unaimed, &mut PlanContext::default()).ok())
        else {
            return;
        };
        let shapes = choices
            .iter()
            .filter_map(|choice| Some((choice.name.as_str(), model.weights.get(&choice.name)?.shape())));
        let chosen: Weights = shapes.filter(|(name, _)| is_representative(name)).collect();

        if may_be_for_stacks && stacks::has_interleaved(&chosen, &model.config) {
            self.layout = Some(LayoutName::GptOss);
        } else if let Some(loader) = model.loader {
            self.choose_for(loader, &chosen, model);
        }
    }

    fn choose_for(&mut self, loader: Loader, chosen: &Weights, model: &Model) {
        let modules = Modules::of(&model.config);
        let given = self.format.as_ref().map(spelling);
        let is_wanted = |takes: &Takes| given.is_none() || takes.format == given;
        // If none suits, the first is kept, so that the refusal speaks of the loader's usual format.
        let first = || {
            loader
                .profile()
                .layouts
                .values()
                .find(|takes| takes.format.is_some() && takes.layout.is_none() && is_wanted(takes))
        };
        let Some(takes) = Judge::new(loader, model, &modules).best(chosen, is_wanted).or_else(first) else {
            return;
        };
        self.format = takes.format.as_ref().and_then(|format| FormatName::from_str(format, false).ok());
        self.layout = takes.layout.as_ref().and_then(|layout| LayoutName::from_str(layout, false).ok());
    }
}

/// vLLM reads the scales of DeepSeek's layout as F32 once the experts are FP8, and as E8M0 otherwise.
pub(crate) fn widen_scales(choices: &mut [Choice], model: &Model) {
    let is_expert = |choice: &Choice| {
        roles::expert(&choice.name).is_some()
            || model.tensor(&choice.name).is_some_and(|tensor| tensor.spec.shape.len() == 3)
    };
    if deepseek::assumes_fp4_experts(model) && choices.iter().any(is_expert) {
        for choice in choices.iter_mut().filter(|choice| *choice.encoding.layout == deepseek::FP8_BLOCK) {
            choice.encoding.layout = &deepseek::FP8_BLOCK_F32;
        }
    }
}

/// Under some conventions, transformers holds an architecture's experts one by one, the plain ones too. And vLLM's
/// class for it reads either stacks or single experts, but not both.
pub(crate) fn divide_plain_stacks(model: &mut Model, encoding: Encoding, context: &mut PlanContext) {
    let modules = Modules::of(&model.config);
    let judge = Judge::new(Loader::Transformers, model, &modules);
    let has_single_experts = || model.quantized().any(|(name, _)| roles::expert(name).is_some());
    if judge.unstacks_for(encoding.layout.convention)
        || (judge.unstacks_for(compressed_tensors::NAME) && has_single_experts())
    {
        let taken: BTreeSet<String> = model.weights.keys().cloned().collect();
        for stack in
            crate::stacks::divide(model, |_, experts| experts.iter().all(|(name, _)| !taken.contains(name)))
        {
            context.changed("divided into its experts, which stay plain", stack);
        }
    }
}

/// Makes the config's dtype one in which the loaders run the model's layouts.
pub(crate) fn fit_dtype(model: &mut Model, context: &mut PlanContext) {
    let modules = Modules::of(&model.config);
    let needs = |loader| Some((loader, Judge::new(loader, model, &modules).needed_dtype()?));
    let Some((loader, dtype)) =
        Loader::all().filter(|loader| model.loader.is_none_or(|named| named == *loader)).find_map(needs)
    else {
        return;
    };
    if config::stated_dtype(&model.config).is_some() {
        context.warn(format!(
            "the config's dtype is now {dtype}, since {} runs this format in no other",
            loader.profile().title
        ));
    }
    config::set_dtype(&mut model.config, dtype);
}
