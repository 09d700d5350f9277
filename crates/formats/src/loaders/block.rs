//! Whether a loader reads the config's quantisation block, and takes it to mean what is stored.

use ckptforge_engine::{Dtype, clipped};

use super::objection::{Judge, shown};
use super::profile::Builds;
use super::verdict::{Cause, Obstacle, none_of, obstacle};
use crate::architecture::Located;
use crate::architecture::renames::Operation;
use crate::conventions::{compressed_tensors, deepseek, gpt_oss, modelopt};
use crate::modules::is_representative;
use crate::{roles, stacks};

impl Judge<'_> {
    pub(super) fn check_block(&self) -> Result<(), Obstacle> {
        let is_quantized = self.model.weights.values().any(|weight| weight.layout_name().is_some());
        let methods = &self.profile.methods;
        match self.model.quant_method() {
            _ if methods.is_empty() => return Ok(()),
            None if is_quantized => {
                return Err(Obstacle::new(
                    "needs a config block that describes all these formats, and there is none",
                ));
            }
            None => return Ok(()),
            Some(method) if !methods.iter().any(|known| known == method) => {
                return Err(obstacle(
                    Cause::Unrelated,
                    format!("does not read the quant_method `{}`", clipped(method)),
                ));
            }
            Some(_) if !is_quantized => {
                return Err(Obstacle::new("is told by the config that these plain weights are quantised"));
            }
            Some(_) => {}
        }
        let block = &self.model.declarations.blocks[0].object;
        if modelopt::hybrid::is_hybrid(block) {
            return Err(obstacle(Cause::Unrelated, "reads a hybrid only with an NF3 loader"));
        }
        let again = || "dequantize and quantize it again".to_owned();
        none_of(self.misdeclared(), "has names for some modules that the config's lists miss")
            .map_err(|found| found.advising(again()))?;
        match self.profile.builds {
            Builds::Pretrained if self.model.quant_method() == Some(compressed_tensors::NAME) => {
                self.check_compressed_tensors()
            }
            Builds::Vllm => self.check_in_vllm(),
            _ => Ok(()),
        }
    }

    /// Two faults of transformers' own, which a block can work round.
    fn check_compressed_tensors(&self) -> Result<(), Obstacle> {
        let block = &self.model.declarations.blocks[0].object;
        let says = |value: Option<&serde_json::Value>| value.is_some_and(|value| value == true);
        if says(self.model.config.get("is_encoder_decoder"))
            && !says(block.get(compressed_tensors::DECODE_AT_LOAD))
        {
            let advice = format!("set `{}` to true in the config block", compressed_tensors::DECODE_AT_LOAD);
            return Err(Obstacle::new("raises in `generate` unless `forward` has run").advising(advice));
        }
        let is_stacked = |name: &str| {
            self.modules.locate(name).as_ref().and_then(Located::operation) == Some(Operation::Stack)
        };
        let takes_packed = compressed_tensors::takes_experts_for_packed(self.model);
        let experts =
            self.quantized().filter(|(name, _)| roles::expert(name).is_some() && !self.modules.is_mtp(name));
        let misread =
            experts.filter(|(name, weight)| weight.codes().spec.is_fp8() == takes_packed && is_stacked(name));
        none_of(
            misread.map(|(name, _)| shown(name)),
            "takes the experts of all layers for one format, and leaves these random",
        )
        .map_err(|found| found.advising(self.advise_format()))
    }

    fn check_in_vllm(&self) -> Result<(), Obstacle> {
        let Some(architecture) = self.architecture() else { return Ok(()) };
        if self.model.quant_method() == Some(gpt_oss::NAME) {
            let stacks = self.model.plain().filter(|(name, tensor)| {
                stacks::stack(name, &tensor.spec.shape, &self.model.config).is_some()
            });
            none_of(
                stacks.map(|(name, _)| name),
                "takes every stack for quantised in this layout, and these are plain",
            )?;
        }
        if !architecture.entry.vllm.unlisted.is_empty() {
            let is_unlisted = |name: &&String| architecture.locate(name).is_in(|entry| &entry.vllm.unlisted);
            let plain = self
                .model
                .plain()
                .map(|(name, _)| name)
                .filter(|name| name.ends_with(".weight") && is_representative(name));
            none_of(
                plain.filter(is_unlisted).map(|name| shown(name)),
                "cannot be told to leave these plain",
            )?;
        }
        if !architecture.entry.vllm.assumes_fp4_experts {
            return Ok(());
        }
        let says_fp8 = self.model.config.get(deepseek::EXPERT_KEY).is_some_and(|dtype| dtype == "fp8");
        if !says_fp8 && deepseek::needs_fp8_key(self.model) {
            return Err(Obstacle::new(format!("needs `{}` to be fp8 in the config", deepseek::EXPERT_KEY)));
        }
        let misread =
            self.quantized().filter(|(_, weight)| says_fp8 != (weight.scales().spec.dtype == Dtype::F32));
        none_of(
            misread.map(|(name, _)| shown(name)),
            "reads scales as F32 if the experts are FP8, and else as E8M0",
        )
    }
}
