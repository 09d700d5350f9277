//! Renames that a recipe gains, so that a loader finds the weights. They are recorded like any other stage.

use ckptforge_engine::{PlanContext, parse_value};
use ckptforge_formats::loaders::{Judge, Loader};
use ckptforge_formats::{Model, Modules, roles};
use serde_json::Value;

use crate::step::Step;

/// The loader whose names the model should have after `done`, where `later` are the steps to come.
pub(crate) fn wanted_after(done: &Step, later: &[Step], model: &Model) -> Option<Loader> {
    let changes_names = |step: &Step| matches!(step, Step::Rename(_) | Step::Hybrid(_));
    let has_single_experts = || model.weights.keys().any(|name| roles::expert(name).is_some());
    match done {
        _ if later.iter().any(changes_names) || !has_single_experts() => None,
        // Quantising gives each expert weights of its own, under names that only a quantised loader may read.
        Step::Dequantize(_) if model.quantized().next().is_none() => Some(Loader::Transformers),
        Step::Hybrid(_) => Some(Loader::Vllm),
        _ => None,
    }
}

/// The rename that a loader of diffusion models needs before `steps`, if those start by quantising. One scale for a
/// whole tensor cannot follow the joining of q, k and v, and which layers stay plain depends on the final names.
pub(crate) fn rename_before(steps: &[Step], model: &Model) -> Option<Step> {
    let loader = model.loader.filter(|loader| loader.profile().diffusion.is_some())?;
    let quantizes = matches!(steps.first(), Some(Step::Quantize(_)));
    if quantizes && steps.iter().all(|step| step.rename().is_none()) {
        rename_for(loader, model)
    } else {
        None
    }
}

/// The first of the known renames after which `loader` finds every weight, if it does not already.
pub(crate) fn rename_for(loader: Loader, model: &Model) -> Option<Step> {
    let is_named_rightly = |model: &Model| {
        let modules = Modules::of(&model.config);
        let judge = Judge::new(loader, model, &modules);
        // Only for a loader that the user has named does more than the names change.
        if model.loader == Some(loader) { !judge.needs_rename() } else { judge.misnamed(&[]).is_empty() }
    };
    if is_named_rightly(model) {
        return None;
    }
    let renames = Judge::new(loader, model, &Modules::of(&model.config)).renames();
    let works = |step: &Step| {
        let mut trial = model.clone();
        let has_run = step
            .rename()
            .is_some_and(|rename| trial.run(&rename.clone(), &mut PlanContext::default()).is_ok());
        has_run && is_named_rightly(&trial)
    };
    steps(&renames).find(works)
}

/// The renames that have these built-in options.
pub(crate) fn steps(renames: &[Value]) -> impl Iterator<Item = Step> {
    renames.iter().map(|options| Step::Rename(parse_value(options).expect("valid built-in options")))
}
