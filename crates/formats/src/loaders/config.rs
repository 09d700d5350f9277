//! Whether a loader finds the files and the config keys that it builds a model from.

use ckptforge_engine::clipped;

use super::objection::Judge;
use super::profile::Builds;
use super::verdict::{Cause, Obstacle, Storage, none_of, obstacle};
use crate::{architecture, config};

impl Judge<'_> {
    pub(super) fn check_config(&self, storage: &Storage) -> Result<(), Obstacle> {
        let config = &self.model.config;
        let is_foreign = |key: &String| config.get(key).is_none();
        if let Some(key) = self.profile.config_key.as_ref().filter(|key| is_foreign(key)) {
            let advice =
                self.diffusion.has_denoiser().then(|| "pass the model's own with --config".to_owned());
            return Err(
                obstacle(Cause::Unrelated, format!("needs a config.json with `{key}`")).advising(advice)
            );
        }
        match self.profile.single_file {
            Some(true) if !storage.is_single_file => {
                return Err(obstacle(Cause::Unrelated, "reads a single file")
                    .advising("end DST in .safetensors".to_owned()));
            }
            Some(false) if storage.is_single_file => {
                return Err(
                    obstacle(Cause::Config, "needs a config.json").advising("write a folder".to_owned())
                );
            }
            _ => {}
        }
        if !self.profile.builds_models() {
            return Ok(());
        }
        if storage.is_single_file && self.profile.builds != Builds::Bare && self.model.has_block() {
            return Err(obstacle(Cause::Config, "needs a config.json").advising("write a folder".to_owned()));
        }
        let give_config = || "pass the model's own with --config".to_owned();
        if self.profile.builds != Builds::Bare && architecture::model_type(config).is_none() {
            return Err(
                obstacle(Cause::Config, "needs a config.json with a `model_type`").advising(give_config())
            );
        }
        none_of(self.missing_keys(), "cannot build the model from a config that lacks")
            .map_err(|found| Obstacle { cause: Cause::Config, ..found }.advising(give_config()))?;
        if self.profile.builds == Builds::Vllm && self.modules.in_vllm.is_none() {
            match architecture::class_name(config) {
                None => {
                    return Err(obstacle(Cause::Config, "needs a config.json with `architectures`")
                        .advising(give_config()));
                }
                Some(class) if self.modules.has_facts() => {
                    return Err(obstacle(Cause::Unrelated, format!("has no class for {}", clipped(class))));
                }
                Some(_) => {}
            }
        }
        match self.needed_dtype().and_then(config::dtype_name) {
            Some(dtype) => {
                Err(Obstacle::new(format!("runs this layout only if the config's dtype is {dtype}")))
            }
            None => Ok(()),
        }
    }
}
