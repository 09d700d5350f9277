//! What one loader makes of a whole model.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use ckptforge_engine::{Dtype, clipped, names, some_of};
use serde::Serialize;

use super::fit::Weights;
use super::objection::{Candidate, Judge, Objection, shown};
use super::profile::{Builds, Loader};
use crate::architecture::renames::Operation;
use crate::architecture::{self, Located};
use crate::conventions::{comfy, compressed_tensors, deepseek, gpt_oss, modelopt};
use crate::layout::Purpose;
use crate::modules::is_representative;
use crate::roles;
use crate::scheme::Element;
use crate::weight::{Quantized, Weight};
use crate::{config, df11, stacks};

/// The key, among a loader's layouts, of a model with no quantised weight.
pub const PLAIN: &str = "plain";

/// Whether a loader opens a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// This architecture, in this layout, ran right in that loader.
    Tested,
    /// No obstacle is known.
    Untested,
    /// It raises, or gives wrong results.
    No,
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Status::Tested => "tested",
            Status::Untested => "untested",
            Status::No => "no",
        })
    }
}

/// How a model is, or will be, stored.
#[derive(Default)]
pub struct Storage {
    pub is_single_file: bool,
    /// Whether there is a file for each tensor-parallel rank.
    pub has_ranks: bool,
    pub is_compressed: bool,
    /// The weights in DF11 groups, which the model lacks if it was not decompressed.
    pub compressed: Vec<String>,
    /// Parameters that a rename has left without a tensor.
    pub lost: Vec<String>,
}

/// Why a loader does not open a model.
#[derive(Clone, Debug)]
pub struct Obstacle {
    pub cause: Cause,
    /// What the loader does, in words that follow its name.
    pub text: String,
    /// The modules or keys concerned, folded.
    pub names: Vec<String>,
    /// What would work.
    pub advice: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The loader is not for such models, or not for this layout.
    Unrelated,
    /// Only the config is missing, or too thin.
    Config,
    Other,
}

/// A loader's verdict: the reason to believe that it opens the model, or the obstacle.
pub type Verdict = Result<(Status, String), Obstacle>;

pub(super) fn obstacle(cause: Cause, text: impl Into<String>) -> Obstacle {
    Obstacle { cause, text: text.into(), names: Vec::new(), advice: None }
}

impl Obstacle {
    pub fn new(text: impl Into<String>) -> Obstacle {
        obstacle(Cause::Other, text)
    }

    pub(super) fn advising(self, advice: impl Into<Option<String>>) -> Obstacle {
        Obstacle { advice: advice.into(), ..self }
    }

    /// The whole reason, in words that follow the loader's name.
    pub fn reason(&self) -> String {
        let names = if self.names.is_empty() { String::new() } else { format!(": {}", some_of(&self.names)) };
        let advice = self.advice.as_ref().map_or(String::new(), |advice| format!("; {advice}"));
        format!("{}{names}{advice}", self.text)
    }
}

/// Fails with `text` if there are any `names`.
pub(super) fn none_of(names: impl IntoIterator<Item = impl AsRef<str>>, text: &str) -> Result<(), Obstacle> {
    let names = names::fold(names);
    if names.is_empty() { Ok(()) } else { Err(Obstacle { names, ..Obstacle::new(text) }) }
}

impl Judge<'_> {
    pub fn verdict(&self, storage: &Storage) -> Verdict {
        self.check_ranks(storage)?;
        let layouts = self.check_layouts(storage)?;
        self.check_weights()?;
        self.check_config(storage)?;
        self.check_names(storage)?;
        self.check_diffusion_names(storage)?;
        self.check_diffusion_declarations()?;
        self.check_block()?;
        // The matrix records layouts, and it runs quanto's packed layout only with four bits.
        if self.quantized().any(|(_, weight)| weight.scheme.element == Element::Unsigned { bits: 2 }) {
            return Ok((Status::Untested, "no test has loaded qint2, and no obstacle is known".into()));
        }
        if self.profile.diffusion.is_some() {
            return Ok(self.diffusion_status(&layouts));
        }

        let class = architecture::class_name(&self.model.config).filter(|_| self.modules.has_facts());
        let is_tested =
            matches!((class, &layouts[..]), (Some(class), [layout]) if self.loader.is_tested(class, layout));
        let layouts = layouts.join(" with ");
        let strangers =
            names::fold(self.strangers(&storage.compressed).0.into_iter().map(|name| names::module_of(name)));
        Ok(match class {
            _ if !self.profile.builds_models() => (Status::Untested, "no test has run it".into()),
            _ if !self.modules.has_facts() => (
                Status::Untested,
                "there are no facts about this model, whose code must have these names".into(),
            ),
            Some(class) if is_tested && strangers.is_empty() => {
                (Status::Tested, format!("{class} in {layouts} was right {}", self.profile.tested_by))
            }
            _ if !strangers.is_empty() => {
                (Status::Untested, format!("the architecture's usual form has no {}", some_of(&strangers)))
            }
            _ => (
                Status::Untested,
                format!("no test has loaded this class in {layouts}, and no obstacle is known"),
            ),
        })
    }

    /// The quantised weights that stand for all.
    fn quantized(&self) -> impl Iterator<Item = (&String, &Quantized)> {
        self.model.quantized().filter(|(name, _)| is_representative(name))
    }

    fn chosen(&self) -> Weights<'_> {
        self.quantized().map(|(name, weight)| (name.as_str(), weight.full_shape())).collect()
    }

    /// A format that the loader would take for the weights that are quantised now, or else another loader.
    fn advise_format(&self) -> Option<String> {
        let chosen = self.chosen();
        let advise = |judge: &Judge| {
            Some(format!(
                "`quantize --loader {} {}` works",
                judge.loader,
                judge.best(&chosen, |_| true)?.options()?
            ))
        };
        let in_quanto = || advise(&Judge::new(Loader::Quanto, self.model, self.modules));
        advise(self)
            .or_else(|| (self.profile.builds == Builds::Pretrained).then(in_quanto)?)
            .filter(|_| !chosen.is_empty())
    }

    /// Says so if the loader would take the same layout with a few weights left plain.
    fn advise_leaving(&self, objection: &Objection) -> Option<String> {
        let layout = self.quantized().next()?.1.layout;
        let is_enough = self.fit(&self.chosen(), &[], layout).is_good && objection.in_every_format;
        is_enough
            .then(|| format!("`quantize --loader {}` leaves them plain, unless you name them", self.loader))
    }

    /// Returns the keys of the model's layouts.
    fn check_layouts(&self, storage: &Storage) -> Result<Vec<&'static str>, Obstacle> {
        if let Some(refusal) = &self.profile.refusal {
            return Err(obstacle(Cause::Unrelated, refusal));
        }
        if matches!(self.profile.builds, Builds::Pretrained | Builds::Vllm) && self.diffusion.has_denoiser() {
            return Err(obstacle(Cause::Unrelated, "loads no diffusion model"));
        }
        let key = |(name, weight): (&String, &Weight)| {
            weight
                .quantized()
                .map(|weight| comfy::as_marked(self.model, name, weight).key())
                .or(weight.layout_name())
        };
        let mut layouts: BTreeSet<&str> = self.model.weights.iter().filter_map(key).collect();
        if storage.is_compressed {
            layouts.insert(df11::NAME);
        }
        if layouts.is_empty() {
            layouts.insert(PLAIN);
        }
        let layouts = Vec::from_iter(layouts);
        let unread: Vec<&str> = layouts.iter().copied().filter(|key| self.takes(key).is_none()).collect();
        if unread.is_empty() {
            return Ok(layouts);
        }
        let advice = match unread[..] {
            [PLAIN] if self.takes(df11::NAME).is_some() => Some("`compress` writes what it reads".into()),
            _ if unread.contains(&df11::NAME) => Some("run `ckptforge decompress` first".into()),
            _ if layouts.contains(&modelopt::NF3.key()) => None,
            _ => self.advise_format(),
        };
        let text = match unread[..] {
            [PLAIN] => "reads no model that is neither quantised nor compressed".into(),
            _ => format!("does not read {}", unread.join(" or ")),
        };
        Err(obstacle(Cause::Unrelated, text).advising(advice))
    }

    fn check_weights(&self) -> Result<(), Obstacle> {
        let mut objected: BTreeMap<Objection, Vec<String>> = BTreeMap::new();
        for (name, weight) in self.quantized() {
            let layout = comfy::as_marked(self.model, name, weight);
            let candidate = Candidate { name, shape: weight.full_shape(), layout, scheme: weight.scheme };
            if let Some(objection) = self.objection(candidate) {
                objected.entry(objection).or_default().push(shown(name));
            }
        }
        if let Some((objection, names)) = objected.pop_last() {
            let unstack = self
                .drops_scales()
                .then(|| format!("`--loader {}` gives each expert its own tensors", self.loader));
            let advice = unstack.or_else(|| self.advise_leaving(&objection)).or_else(|| self.advise_format());
            // An objection to every weight is one to the model, and a list would add nothing.
            let names = if names.len() == self.quantized().count() { Vec::new() } else { names::fold(names) };
            return Err(Obstacle { names, advice, ..Obstacle::new(objection.text) });
        }
        if matches!(self.profile.builds, Builds::Pretrained | Builds::Vllm) {
            let advice = "give whole layers to --include and --exclude".to_owned();
            none_of(
                self.mixed_experts(),
                "takes all of a layer's experts in one format, and these are mixed",
            )
            .map_err(|found| found.advising(advice))?;
        }
        if self.profile.builds == Builds::Vllm {
            let advice = "quantise them in one stage".to_owned();
            none_of(
                self.split_siblings(),
                "makes one matrix of modules that differ in format or global scale",
            )
            .map_err(|found| found.advising(advice))?;
        }
        Ok(())
    }

    /// The modules of routed experts that hold weights in several formats.
    fn mixed_experts(&self) -> Vec<&str> {
        let mut formats: BTreeMap<&str, BTreeSet<_>> = BTreeMap::new();
        for (name, weight) in self.model.weights.iter().filter(|(_, weight)| weight.shape().len() > 1) {
            if let Some(at) = name.find(".experts.").filter(|_| !name.ends_with("bias")) {
                formats.entry(&name[..at + ".experts".len()]).or_default().insert(weight.layout_name());
            }
        }
        formats.into_iter().filter(|(_, formats)| formats.len() > 1).map(|(scope, _)| scope).collect()
    }

    /// The modules that vLLM fuses with one in another format, or with another global scale.
    pub fn split_siblings(&self) -> Vec<&str> {
        if self.model.quantized().next().is_none() {
            return Vec::new();
        }
        let mut groups: BTreeMap<String, Vec<(&String, Option<&Quantized>)>> = BTreeMap::new();
        for (name, weight) in self
            .model
            .weights
            .iter()
            .filter(|(name, weight)| weight.shape().len() == 2 && is_representative(name))
        {
            if let Some(fused) = names::module_of_weight(name).and_then(|_| self.modules.fused(name)) {
                let quantized = weight.quantized().filter(|weight| !self.decodes(name, weight.layout));
                groups.entry(fused.group).or_default().push((name, quantized));
            }
        }
        let format =
            |weight: &Quantized| (weight.layout.name, weight.scheme.element, weight.codes().spec.dtype);
        // Stored scales must be read to be compared, so one group of each kind stands for the others.
        let mut compared = BTreeSet::new();
        let mut split = Vec::new();
        for (group, members) in groups {
            let first = members[0].1;
            let scales: Vec<_> =
                members.iter().filter_map(|(_, weight)| (*weight)?.piece(Purpose::GlobalScale)).collect();
            let differs_in_format = members.iter().any(|(_, weight)| weight.map(format) != first.map(format));
            let is_first_of_kind = scales.len() > 1 && compared.insert(architecture::template(&group));
            if differs_in_format
                || (is_first_of_kind && !scales[1..].iter().all(|scale| scale.is_known_to_equal(scales[0])))
            {
                split.extend(members.iter().map(|(name, _)| names::module_of(name)));
            }
        }
        split
    }

    fn check_config(&self, storage: &Storage) -> Result<(), Obstacle> {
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

    fn check_names(&self, storage: &Storage) -> Result<(), Obstacle> {
        if self.profile.builds_models() {
            none_of(&storage.lost, "finds no tensor for some parameters after the rename")?;
        }
        let doubled = self.aliases(&storage.compressed).into_iter().filter(|alias| alias.twin.is_some());
        none_of(doubled.map(|alias| alias.stored), "raises on the second copy of a tied parameter").map_err(
            |found| found.advising(format!("`--loader {}` leaves it out if the two are equal", self.loader)),
        )?;
        let misnamed = self.misnamed(&storage.compressed);
        let advice = || {
            (!self.renames().is_empty())
                .then(|| format!("`--loader {}` renames them where it can", self.loader))
        };
        none_of(
            misnamed.iter().map(|name| shown(name)),
            "has other names, or another arrangement, for some weights",
        )
        .map_err(|found| found.advising(advice()))
    }

    fn check_block(&self) -> Result<(), Obstacle> {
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
