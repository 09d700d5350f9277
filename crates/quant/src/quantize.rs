//! The quantize stage.

use std::collections::BTreeSet;

use ckptforge_engine::layout::{self, BLOCK_KEY, COMFY_MARKER, MODELOPT};
use ckptforge_engine::{Checkpoint, Dtype, Error, Input, PlanContext, Result, Spec, Stage, Tensor, tier};
use serde_json::json;

use crate::encode::quantise;
use crate::error::QuantError;
use crate::options::{Flavour, Format, Quantize};
use crate::scheme::Scheme;
use crate::select::select;

/// What ComfyUI may find before the names of a diffusion model.
const COMFY_PREFIXES: [&str; 2] = ["model.diffusion_model.", "net."];

impl Stage for Quantize {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        Input::given([("map", &mut self.map), ("tier", &mut self.tier)])
    }

    fn apply(&self, checkpoint: &mut Checkpoint, context: &mut PlanContext) -> Result<()> {
        let scheme = self.scheme(context).map_err(Error::rejected)?;
        let choices = select(self, scheme, checkpoint, context)?;
        let earlier_tier = tier::modules_of(checkpoint);
        let done = quantise(checkpoint, choices, context);
        context.check()?;
        if done.is_empty() {
            context.mismatch(Some(
                "there is no weight to quantise: none that was chosen is a float matrix that fits the format"
                    .into(),
            ));
        } else if *scheme.layout == layout::FP8_COMFY_LEGACY {
            mark_for_comfy(checkpoint, &done);
        } else if *scheme.layout == layout::MXFP8 {
            self.state_family(checkpoint);
            if self.tier.is_some() || earlier_tier.is_some() {
                checkpoint.tier = Some(done.into_iter().chain(earlier_tier.into_iter().flatten()).collect());
            }
        }
        Ok(())
    }
}

impl Quantize {
    fn scheme(&self, context: &mut PlanContext) -> Result<Scheme, QuantError> {
        if self.tier.is_some() && self.format.is_none() {
            context.warn(
                "a tier only selects modules, and the format is still quanto; for MXFP8, add --format mxfp8",
            );
        }
        match &self.map {
            Some(_) if self.tier.is_some() => Err(QuantError::Exclusive("--map", "--tier")),
            Some(_) if self.qtype.is_some() => Err(QuantError::Exclusive("--map", "--qtype")),
            Some(_) if self.format.unwrap_or_default() != Format::Quanto => Err(QuantError::MapNeedsQuanto),
            _ => Scheme::from_options(self),
        }
    }

    /// MXFP8's tensors are the same in two families, so the config must remember which was asked for.
    fn state_family(&self, checkpoint: &mut Checkpoint) {
        let is_modelopt =
            checkpoint.config.get(BLOCK_KEY).is_some_and(|block| block["quant_method"] == MODELOPT);
        let only_mxfp8 =
            || layout::recognise(&checkpoint.tensors).iter().all(|weight| *weight.layout == layout::MXFP8);
        match self.layout {
            Some(Flavour::Modelopt) if !is_modelopt && only_mxfp8() => {
                drop(checkpoint.config.values.insert(BLOCK_KEY.into(), json!({"quant_method": MODELOPT})))
            }
            Some(Flavour::CompressedTensors) if is_modelopt && only_mxfp8() => {
                drop(checkpoint.config.values.shift_remove(BLOCK_KEY))
            }
            _ => {}
        }
    }
}

/// With no elements, the marker lets ComfyUI multiply in FP8.
fn mark_for_comfy(checkpoint: &mut Checkpoint, modules: &BTreeSet<String>) {
    let prefix =
        COMFY_PREFIXES.into_iter().find(|prefix| modules.iter().any(|module| module.starts_with(prefix)));
    let name = format!("{}{COMFY_MARKER}", prefix.unwrap_or_default());
    checkpoint.tensors.entry(name).or_insert(Tensor::inline(Spec::new(Dtype::F8_E4M3, [0]), []));
}
