//! Renames that a recipe gains, so that a loader finds the weights. They are recorded like any other stage.

use ckptforge_engine::{PlanContext, parse_value};
use ckptforge_formats::loaders::{Judge, Loader};
use ckptforge_formats::{Model, Modules, roles};
use ckptforge_rename::Rename;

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

/// The first of the known renames after which `loader` finds every weight, if it does not already.
pub(crate) fn rename_for(loader: Loader, model: &Model) -> Option<Step> {
    let is_named_rightly =
        |model: &Model| Judge::new(loader, model, &Modules::of(&model.config)).misnamed(&[]).is_empty();
    if is_named_rightly(model) {
        return None;
    }
    let renames = Judge::new(loader, model, &Modules::of(&model.config)).renames();
    let mut renames =
        renames.iter().map(|options| parse_value::<Rename>(options).expect("valid built-in options"));
    let works = |rename: &Rename| {
        let mut trial = model.clone();
        trial.run(&rename.clone(), &mut PlanContext::default()).is_ok() && is_named_rightly(&trial)
    };
    renames.find(works).map(Step::Rename)
}
