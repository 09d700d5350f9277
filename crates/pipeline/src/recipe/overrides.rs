//! `--set`, which changes one option of one stage.

use ckptforge_engine::{self as engine, document};

use super::error::{BadRecipe, OverrideError};
use super::table::Table;

/// An option that `--set` gave.
pub(super) struct Override {
    /// The stage's index, from 0.
    pub stage: usize,
    pub key: String,
}

/// Applies `STAGE.KEY=VALUE` to `stages`.
pub(super) fn set(stages: &mut [Table], assignment: &str) -> engine::Result<Override> {
    let bad =
        |problem| engine::Error::rejected(BadRecipe::Override { assignment: assignment.into(), problem });
    let (target, text) = assignment.split_once('=').ok_or_else(|| bad(OverrideError::Syntax))?;
    let (stage, key) = target.split_once('.').ok_or_else(|| bad(OverrideError::Syntax))?;
    let is_meant = |index: &usize| {
        stage.parse() == Ok(index + 1) || stages[*index].get("kind").is_some_and(|kind| kind == stage)
    };
    let index = match (0..stages.len()).filter(is_meant).collect::<Vec<_>>()[..] {
        [index] => index,
        [] => return Err(bad(OverrideError::NoSuchStage)),
        _ => return Err(bad(OverrideError::SeveralStages)),
    };
    // A value that is not valid TOML, such as `f16` without quotes, is taken as a string.
    let typed = document::toml_from_str(&format!("value = {text}"))
        .ok()
        .map(|mut document| document.value["value"].take());
    let key = key.replace('_', "-");
    stages[index].insert(key.clone(), typed.unwrap_or(text.into()));
    Ok(Override { stage: index, key })
}
