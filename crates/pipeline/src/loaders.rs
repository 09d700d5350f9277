//! Says which loaders open a checkpoint, and refuses an output that the named loader would not open.

use std::collections::BTreeMap;

use ckptforge_df11::Audience;
use ckptforge_engine::{self as engine, Checkpoint, PlanContext, names, some_of};
use ckptforge_formats::conventions::modelopt;
use ckptforge_formats::diffusion::Diffusion;
use ckptforge_formats::loaders::{Builds, Cause, Judge, Loader, Obstacle, Status, Storage, Verdict};
use ckptforge_formats::{Model, Modules, Weight, df11};
use serde::Serialize;

/// What one loader makes of a checkpoint.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Compatibility {
    /// Whether it opens the checkpoint.
    pub status: Status,
    /// Why, and for [`Status::No`] what would work, if anything is known to.
    pub reason: String,
}

#[derive(Debug, thiserror::Error)]
#[error("the output would not open in {}, which {}", loader.profile().title, obstacle.reason())]
struct WouldNotOpen {
    loader: Loader,
    obstacle: Obstacle,
}

const DECOMPRESS_FIRST: &str = "any other loader needs `ckptforge decompress` first";
const ONLY_CKPTFORGE: &str = "only ckptforge";

/// Each loader's verdict on one model.
pub(crate) struct Claim {
    verdicts: BTreeMap<Loader, Verdict>,
    named: Option<Loader>,
    /// Whether its config is one of transformers', so that the loaders of diffusion models are beside the point.
    has_model_type: bool,
    has_denoiser: bool,
    /// Whether its header has its config, which is there for mmgp.
    embeds_config: bool,
    is_single_file: bool,
    has_ranks: bool,
    kind: Kind,
}

/// What the sentence about a model's loaders starts from.
enum Kind {
    Plain,
    /// In a quantisation that ckptforge only copies.
    Foreign,
    Hybrid,
    /// In these layouts.
    Quantized(Vec<&'static str>),
    Compressed(Audience),
}

impl Claim {
    pub fn new(model: &Model, storage: &Storage) -> Claim {
        let modules = Modules::of(&model.config);
        let verdict = |loader| (loader, Judge::new(loader, model, &modules).verdict(storage));
        let mut layouts = model.layout_names();
        let is_foreign = model.weights.values().any(|weight| matches!(weight, Weight::Opaque(_)))
            || (layouts.is_empty() && !model.unknown_declarations().is_empty());
        let kind = if storage.is_compressed && layouts.is_empty() {
            Kind::Compressed(Audience::Dfloat11)
        } else if storage.is_compressed {
            layouts.insert(df11::NAME);
            Kind::Quantized(Vec::from_iter(layouts))
        } else if is_foreign {
            Kind::Foreign
        } else if layouts.is_empty() {
            Kind::Plain
        } else if modelopt::is_hybrid(model) {
            Kind::Hybrid
        } else {
            Kind::Quantized(Vec::from_iter(layouts))
        };
        Claim {
            verdicts: Loader::all().map(verdict).collect(),
            named: model.loader,
            has_model_type: model.config.get("model_type").is_some(),
            embeds_config: model.embeds_config(),
            has_denoiser: Diffusion::of(model).has_denoiser(),
            is_single_file: storage.is_single_file,
            has_ranks: storage.has_ranks,
            kind,
        }
    }

    /// For a checkpoint that is on disk or is copied as it is, so that its DF11 groups stay packed.
    pub fn of_stored(checkpoint: &Checkpoint, storage: Storage) -> impl FnOnce(&Model) -> Claim + use<> {
        let is_compressed = !df11::groups(&checkpoint.tensors).is_empty();
        let members = is_compressed.then(|| ckptforge_df11::members(checkpoint)).flatten();
        move |model| {
            let audience = if members.is_some() { Audience::Dfloat11 } else { Audience::Nobody };
            let compressed = members.unwrap_or_default();
            let mut claim = Claim::new(model, &Storage { is_compressed, compressed, ..storage });
            if is_compressed {
                claim.narrow_to(audience);
            }
            claim
        }
    }

    /// Takes into account how the DF11 groups were formed, which the model does not show.
    pub fn narrow_to(&mut self, audience: Audience) {
        let Kind::Compressed(own) = &mut self.kind else { return };
        *own = audience;
        if audience == Audience::Nobody {
            let obstacle = Obstacle::new("cannot run these groups; run `ckptforge decompress` before use");
            self.verdicts.insert(Loader::Dfloat11, Err(obstacle));
        } else if audience == Audience::ComfyUi && self.is_single_file {
            let reason = "ComfyUI-DFloat11-Extended has this order of members; no test has run it";
            self.verdicts.insert(Loader::Comfyui, Ok((Status::Untested, reason.into())));
        }
    }

    /// The verdicts that a user of this model may care for.
    fn relevant(&self) -> impl Iterator<Item = (Loader, &Verdict)> {
        let is_relevant = |(loader, verdict): &(Loader, &Verdict)| {
            let is_usual = match loader {
                Loader::Mmgp => self.embeds_config && self.is_single_file,
                _ if !self.has_denoiser => {
                    matches!(loader.profile().builds, Builds::Pretrained | Builds::Vllm)
                }
                Loader::Comfyui => self.is_single_file,
                Loader::Diffusers => !self.is_single_file,
                _ => false,
            };
            let is_for_other_models = (!loader.profile().builds_models()
                || loader.profile().diffusion.is_some())
                && !self.has_ranks
                && self.has_model_type
                && matches!(self.kind, Kind::Plain);
            let is_unrelated = verdict.as_ref().is_err_and(|obstacle| obstacle.cause == Cause::Unrelated);
            is_usual || self.named == Some(*loader) || !(is_unrelated || is_for_other_models)
        };
        self.verdicts.iter().map(|(loader, verdict)| (*loader, verdict)).filter(is_relevant)
    }

    /// By the names that `--loader` takes.
    pub fn compatibility(&self) -> BTreeMap<String, Compatibility> {
        let entry = |(loader, verdict): (Loader, &Verdict)| {
            let (status, reason) = match verdict {
                Ok(verdict) => verdict.clone(),
                Err(obstacle) => (Status::No, format!("it {}", obstacle.reason())),
            };
            (loader.to_string(), Compatibility { status, reason })
        };
        self.relevant().map(entry).collect()
    }

    /// Fails if the user has named a loader that would not open the model.
    pub fn require_named(&self, is_gate: bool) -> engine::Result<()> {
        match self.named.map(|loader| (loader, &self.verdicts[&loader])) {
            Some((loader, Err(obstacle))) => {
                let miss = WouldNotOpen { loader, obstacle: obstacle.clone() };
                Err(if is_gate { engine::Error::check_failed(miss) } else { engine::Error::rejected(miss) })
            }
            _ => Ok(()),
        }
    }

    /// The loaders that would open the model, but for an obstacle of this cause.
    fn held_back(&self, cause: Cause) -> impl Iterator<Item = (Loader, &Obstacle)> {
        let obstacles =
            self.relevant().filter_map(|(loader, verdict)| Some((loader, verdict.as_ref().err()?)));
        obstacles.filter(move |(_, obstacle)| obstacle.cause == cause)
    }

    /// One sentence on all loaders.
    pub fn sentence(&self) -> String {
        let title = |loader: Loader| match &loader.profile().note {
            Some(note) => format!("{} ({note})", loader.profile().title),
            None => loader.profile().title.clone(),
        };
        let opening = self.relevant().filter(|(_, verdict)| verdict.is_ok()).map(|(loader, _)| title(loader));
        let waiting = self
            .held_back(Cause::Config)
            .map(|(loader, _)| format!("{}, given the model's whole config.json", title(loader)));
        let mut parts: Vec<String> = opening.chain(waiting).collect();
        let objections = self
            .held_back(Cause::Other)
            .map(|(loader, obstacle)| format!("not {}, which {}", loader.profile().title, obstacle.text));
        let mut objections: Vec<String> = objections.collect();
        match &self.kind {
            _ if self.has_ranks && parts.is_empty() => parts.push("code that loads a file for each rank".into()),
            _ if self.has_ranks => {}
            Kind::Plain => parts = vec!["any loader of safetensors files".into()],
            Kind::Foreign => return "those that opened the source".into(),
            Kind::Hybrid => return "vLLM with an NF3 hybrid loader, which has not been run on it; stock vLLM does not load NF3".into(),
            Kind::Compressed(Audience::Nobody) => return format!("{ONLY_CKPTFORGE}: run `ckptforge decompress` before use"),
            Kind::Compressed(_) if !parts.is_empty() => parts.push(DECOMPRESS_FIRST.into()),
            Kind::Compressed(_) => objections.push(DECOMPRESS_FIRST.into()),
            Kind::Quantized(layouts) if parts.is_empty() && layouts.contains(&modelopt::NF3.name) => {
                objections = vec!["NF3 is served only inside a hybrid; see `ckptforge hybrid`".into()];
            }
            Kind::Quantized(layouts) if parts.is_empty() && objections.is_empty() => {
                let mix = if layouts.len() > 1 { "a mix of " } else { "" };
                objections.push(format!("no loader reads {mix}{} here", layouts.join(", ")));
            }
            Kind::Quantized(_) => {}
        }
        if parts.is_empty() {
            format!("{ONLY_CKPTFORGE}: {}", objections.join("; "))
        } else {
            [parts, objections].concat().join("; ")
        }
    }

    /// Warns where the answer may surprise. Whoever only renames has chosen between loaders, and is
    /// warned only if none is left.
    pub fn warn(&self, has_config: bool, only_renames: bool, context: &mut PlanContext) {
        if matches!(self.kind, Kind::Plain | Kind::Foreign | Kind::Compressed(Audience::Nobody))
            || self.named.is_some()
        {
            return;
        }
        let needs_config = match self.kind {
            Kind::Compressed(audience) => audience != Audience::ComfyUi || !self.is_single_file,
            Kind::Hybrid => true,
            _ => self.held_back(Cause::Config).next().is_some(),
        };
        if needs_config && self.is_single_file {
            context.warn("this format's loaders need a config.json, which a single file lacks; write a folder to get one");
        } else if needs_config && !has_config {
            context.warn("the source has no config.json, so the one written describes only the format; pass the model's with --config");
        }
        if let Some(why) = self
            .sentence()
            .strip_prefix(ONLY_CKPTFORGE)
            .filter(|_| self.held_back(Cause::Other).next().is_none())
        {
            context.warn(format!("{ONLY_CKPTFORGE} opens the result{why}"));
        }
        let some_opens = self.relevant().any(|(_, verdict)| verdict.is_ok());
        if matches!(self.kind, Kind::Hybrid) || (only_renames && some_opens) {
            return;
        }
        for (loader, obstacle) in self.held_back(Cause::Other) {
            context.warn(format!("{} {}", loader.profile().title, obstacle.reason()));
        }
    }
}

/// Warns of the modules that a server fuses with one in another format.
pub(crate) fn warn_of_split_siblings(model: &Model, context: &mut PlanContext) {
    let modules = Modules::of(&model.config);
    let split = names::fold(Judge::new(Loader::Vllm, model, &modules).split_siblings());
    if !split.is_empty() {
        context.warn(format!(
            "servers fuse these modules, but they are in different formats: {}",
            some_of(&split)
        ));
    }
}
