//! What the loaders of diffusion models ask: the names, the kind of file, and which layers may have scales.

use std::collections::BTreeSet;

use ckptforge_engine::{clipped, names};
use serde_json::Value;

use super::objection::{Candidate, Judge, KEEPS_PLAIN, Objection, always};
use super::profile::{Names, Takes};
use super::verdict::{Cause, Obstacle, Status, Storage, none_of, obstacle};
use crate::conventions::comfy;
use crate::conventions::quanto::in_diffusers;
use crate::diffusion::{self, Family};
use crate::{architecture, config};

impl Judge<'_> {
    pub(super) fn objection_in_family(&self, weight: Candidate, takes: &Takes) -> Option<Objection> {
        let class = diffusion::class_name(&self.model.config);
        let in_f32 =
            self.profile.diffusion.as_ref().zip(class).and_then(|(takes, class)| takes.in_f32.get(class));
        if in_f32.into_iter().flatten().any(|kept| weight.name.split('.').any(|segment| segment == kept)) {
            return always("keeps some modules in F32");
        }
        let family = self.diffusion.family_of(weight.name)?;
        let is_comfyui = self.profile.diffusion.as_ref().is_some_and(|takes| takes.names == Names::Native);
        if self.diffusion.is_bare(weight.name) {
            always("applies scales only in Linear layers, and some weights are bare parameters")
        } else if is_comfyui && family.never_scaled {
            always(KEEPS_PLAIN)
        } else if is_comfyui && takes.packed && family.measured.iter().any(|part| weight.name.contains(part))
        {
            always("tells the model's sizes from the width of some weights, which packing halves")
        } else {
            None
        }
    }

    /// Whether the model has other names than the loader's own for it.
    pub(super) fn has_other_names(&self) -> bool {
        let (Some(takes), Some(main)) = (&self.profile.diffusion, self.diffusion.main()) else {
            return false;
        };
        let class = diffusion::class_name(&self.model.config);
        // Such a loader takes whichever class its user gives it, so only a config of diffusers' decides the names.
        if takes.any_class && class.is_none_or(Family::is_own_class) {
            return false;
        }
        let has_prefix = !main.root.is_empty() && !takes.all_in_one;
        has_prefix || main.family.is_some_and(|family| ![Names::Both, takes.names].contains(&family.names))
    }

    /// Fails unless the loader finds the model in such a file, under these names.
    pub(super) fn check_diffusion_names(&self, storage: &Storage) -> Result<(), Obstacle> {
        let Some(takes) = &self.profile.diffusion else { return Ok(()) };
        if !takes.all_in_one && !self.model.components().is_empty() {
            let advice = format!("`--loader {}` takes one component out", self.loader);
            return Err(obstacle(Cause::Unrelated, "reads no all-in-one file").advising(advice));
        }
        let class = diffusion::class_name(&self.model.config);
        if let Some(class) =
            class.filter(|class| Family::is_own_class(class) && self.profile.config_key.is_some())
        {
            let advice = format!("`--loader {}` writes its names and config where it can", self.loader);
            return Err(
                obstacle(Cause::Unrelated, format!("has no class {}", clipped(class))).advising(advice)
            );
        }
        if self.has_other_names() {
            self.check_converts(takes.names, storage)?;
        }
        match &takes.file {
            Some(file) if file != self.model.naming.base() => {
                let advice = format!("`--loader {}` gives them that name", self.loader);
                Err(Obstacle::new(format!("looks for weights files called {file}")).advising(advice))
            }
            _ => Ok(()),
        }
    }

    /// Fails unless the loader makes `wanted` names of the model's by itself.
    fn check_converts(&self, wanted: Names, storage: &Storage) -> Result<(), Obstacle> {
        let family = self.diffusion.main().and_then(|main| main.family);
        let is_converted = wanted == Names::Native && family.is_some_and(|family| family.converted);
        let is_plain = self.model.quantized().next().is_none() && !storage.is_compressed;
        let text = match wanted {
            _ if is_converted && is_plain => return Ok(()),
            _ if is_converted => "converts diffusers' names as it loads them, and leaves the scales behind",
            Names::Native => "does not know this model by these names",
            _ => "knows this model only by diffusers' names",
        };
        let advice = match self.model.loader {
            None => format!("`--loader {}` renames the source first", self.loader),
            Some(_) => {
                "no key map could rename it; `ckptforge maps` lists them, and `rename --to` says why".into()
            }
        };
        Err(Obstacle::new(text).advising(advice))
    }

    /// Fails unless the markers, or the config block, make the loader apply every scale.
    pub(super) fn check_diffusion_declarations(&self) -> Result<(), Obstacle> {
        let Some(takes) = &self.profile.diffusion else { return Ok(()) };
        if takes.names == Names::Native {
            let advice = "`quantize --format fp8-comfy` moves them to the current layout".to_owned();
            let unannounced = comfy::unannounced(self.model).into_iter().map(|name| names::module_of(name));
            return none_of(unannounced, "finds no legacy marker that it heeds for some modules")
                .map_err(|found| found.advising(advice));
        }
        if !takes.by_last_segment || self.model.quantized().next().is_none() {
            return Ok(());
        }
        let block = self.model.declarations.blocks.first().map(|block| &block.object);
        if block.is_some_and(|block| !block.contains_key(in_diffusers::DTYPE_KEY)) {
            return Ok(());
        }
        if in_diffusers::weights_dtype(self.model).is_none() {
            return Err(Obstacle::new(
                "reads one qtype for all layers: qfloat8_e4m3fn, qint8, qint4 or qint2",
            ));
        }
        let modules = |weights: Vec<&String>| {
            Vec::from_iter(weights.iter().map(|name| names::module_of(name).to_owned()))
        };
        let advice = "give --include and --exclude whole kinds of layer, such as `to_q`".to_owned();
        none_of(
            modules(in_diffusers::namesakes(self.model)),
            "tells layers apart only by the last segment of their names, and plain ones share theirs with quantised ones",
        )
        .map_err(|found| found.advising(advice))?;
        let again = || format!("`quantize --loader {}` on the source writes it", self.loader);
        let Some(block) = block else {
            return Err(
                Obstacle::new("leaves quanto's layers random without a config block").advising(again())
            );
        };
        let listed = block.get(in_diffusers::LIST_KEY).and_then(Value::as_array).into_iter().flatten();
        let listed: BTreeSet<&str> = listed.filter_map(Value::as_str).collect();
        let quantized = self.model.quantized().map(|(name, _)| name);
        let wrong = quantized.filter(|name| listed.contains(in_diffusers::last_segment(name)));
        none_of(modules(wrong.collect()), "is told by the config block that some quantised layers are plain")
            .map_err(|found| found.advising(again()))
    }

    /// What `mappings/loaders/tested` calls the models that are stored in the layout. Empty if one has no name there.
    fn tested_names(&self) -> BTreeSet<&str> {
        let config = &self.model.config;
        if self.profile.diffusion.as_ref().is_some_and(|takes| takes.names == Names::Diffusers) {
            return diffusion::class_name(config).or(architecture::class_name(config)).into_iter().collect();
        }
        let mut families: Vec<_> =
            self.model.quantized().map(|(name, _)| self.diffusion.family_of(name)).collect();
        if families.is_empty() {
            families.push(self.diffusion.main().and_then(|main| main.family));
        }
        families
            .into_iter()
            .map(|family| Some(family?.name.as_str()))
            .collect::<Option<_>>()
            .unwrap_or_default()
    }

    /// The status of a model to which the loader has no obstacle.
    pub(super) fn diffusion_status(&self, layouts: &[&str]) -> (Status, String) {
        let models = Vec::from_iter(self.tested_names());
        let is_tested = |layout| models.iter().all(|model| self.loader.is_tested(model, layout));
        let embeds_config = self.profile.diffusion.as_ref().is_some_and(|takes| takes.embeds_config);
        match layouts {
            _ if embeds_config && !config::describes_a_model(&self.model.config) => (
                Status::Untested,
                "there is no config for the file's header, so your code must build the model; --config gives one".into(),
            ),
            _ if embeds_config && !self.model.embeds_config() => (
                Status::Untested,
                format!("it needs the model's config.json; `--loader {}` puts that in the header", self.loader),
            ),
            _ if models.is_empty() => {
                (Status::Untested, "there are no facts about this model, whose code must have these names".into())
            }
            [layout] if is_tested(layout) => (
                Status::Tested,
                format!("{} in {layout} passed a test {}", models.join(" with "), self.profile.tested_by),
            ),
            _ => (
                Status::Untested,
                format!("no test has loaded {} in {}, and no obstacle is known", clipped(&models.join(" with ")), layouts.join(" with ")),
            ),
        }
    }
}
