//! The components of an all-in-one file, which its tensors' prefixes tell apart.

use ckptforge_engine::{Error, Naming, Result, parse_value};
use ckptforge_formats::{Component, Model};
use ckptforge_rename::Rename;

use super::choose;
use super::error::ComponentError;
use crate::recipe::Recipe;
use crate::report::StageReport;
use crate::step::Step;

/// The components of `model` that `words` name.
pub(crate) fn chosen(words: &[String], model: &Model) -> Vec<Component> {
    let mut components = model.components();
    components.retain(|component| words.iter().any(|word| choose::means(word, &component.name)));
    components
}

/// Checks the recipe's choice of components. Where the output cannot hold the others, the recipe gains a first
/// rename that takes the chosen one out. It then names no component, so that its record can be run again.
pub(crate) fn settle(recipe: &mut Recipe, model: &mut Model) -> Result<()> {
    let components = model.components();
    let words = &recipe.settings.component;
    if components.is_empty() {
        return if words.is_empty() { Ok(()) } else { Err(Error::rejected(ComponentError::OneModel)) };
    }
    let known: Vec<String> = components.iter().map(|component| component.name.clone()).collect();
    let names = choose::named_or_denoisers(words, &known)?;
    let Some(what) = needs_one_alone(recipe, model) else { return Ok(()) };
    let name = choose::only(names, what)?;
    let options =
        components.iter().find(|component| component.name == name).map(Component::rename_to_take_out);
    let rename = parse_value(&options.unwrap_or_default()).expect("valid built-in options");
    let first = usize::from(matches!(recipe.steps.first(), Some(Step::Decompress(_))));
    recipe.steps.insert(first, Step::Rename(rename));
    recipe.settings.component.clear();
    model.chosen.clear();
    model.naming = Naming::default();
    Ok(())
}

/// What, if anything, keeps the other components out of the output.
fn needs_one_alone(recipe: &Recipe, model: &Model) -> Option<&'static str> {
    let takes = model.loader.map(|loader| loader.profile().diffusion.as_ref());
    if recipe.settings.component.is_empty() {
        let reads_one = takes.flatten().is_some_and(|takes| !takes.all_in_one);
        return (reads_one && !recipe.renames().into_iter().any(Rename::chooses_tensors))
            .then_some("this loader");
    }
    if takes.is_some_and(|takes| takes.is_none_or(|takes| !takes.all_in_one)) {
        return Some("this loader");
    }
    // ComfyUI would no longer find a component with other names, or a compressed one.
    let changes_names = |step: &&Step| matches!(step, Step::Rename(_) | Step::Hybrid(_) | Step::Compress(_));
    recipe.steps.iter().find(changes_names).map(Step::kind)
}

/// Fails if `stage` has changed weights outside the chosen components. Only an adapter can name those.
pub(crate) fn check_stayed_inside(stage: &StageReport, model: &Model) -> Result<()> {
    let changed = stage.changed.iter().flat_map(|tally| &tally.names);
    let outside: Vec<String> = changed.filter(|name| model.is_in_other_component(name)).cloned().collect();
    if outside.is_empty() { Ok(()) } else { Err(Error::rejected(ComponentError::MergedElsewhere(outside))) }
}
