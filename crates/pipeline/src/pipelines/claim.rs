//! Whether diffusers opens a pipeline, from what is known of each component.

use ckptforge_engine::Config;
use ckptforge_formats::diffusion::{self, is_denoiser};
use ckptforge_formats::loaders::{Loader, Status};

use crate::loaders::Compatibility;
use crate::report::ComponentReport;

/// The library to which diffusers leaves a component with this config.
pub(super) fn library(config: &Config) -> Loader {
    let is_transformers = config.get("model_type").is_some() && diffusion::class_name(config).is_none();
    if is_transformers { Loader::Transformers } else { Loader::Diffusers }
}

/// The worst verdict on the denoisers and on the quantised components, each in its library. The others are as their
/// library saved them.
pub(super) fn verdict<'a>(components: impl Iterator<Item = (&'a ComponentReport, Loader)>) -> Compatibility {
    let judged =
        components.filter(|(component, _)| is_denoiser(&component.name) || !component.layouts.is_empty());
    let verdict = |(component, library): (&ComponentReport, Loader)| {
        let name = &component.name;
        match component.compatibility.get(&library.to_string()) {
            Some(own) if library == Loader::Diffusers => (own.status, format!("{name}: {}", own.reason)),
            Some(own) => (own.status, format!("{name}, in {library}: {}", own.reason)),
            None => (Status::No, format!("{name} does not open in {library}")),
        }
    };
    let badness = |status: Status| {
        [Status::Tested, Status::Untested].iter().position(|better| *better == status).unwrap_or(2)
    };
    let mut verdicts: Vec<(Status, String)> = judged.map(verdict).collect();
    // Of equally bad verdicts, the first is shown.
    verdicts.sort_by_key(|(status, _)| std::cmp::Reverse(badness(*status)));
    let (status, reason) = verdicts
        .into_iter()
        .next()
        .unwrap_or((Status::Untested, "no component is quantised, or known as a denoiser".into()));
    Compatibility { status, reason }
}
