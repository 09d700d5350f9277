//! What the user's options make of a GGUF's tensors.

use std::collections::BTreeMap;

use ckptforge_engine::{Input, Patterns, PlanContext, Result, names, some_of};

use super::error::MixError;
use crate::model::{Entry, Gguf};

/// The user's options on top of a mix.
#[derive(Clone, Copy, Default)]
pub struct Choice<'a> {
    pub include: &'a [String],
    pub exclude: &'a [String],
    pub importance: Option<&'a Input>,
}

impl Choice<'_> {
    /// The tensors that the patterns leave out, each with the reason. Only a tensor that `can_change` is among them.
    pub(super) fn left_out(
        &self,
        gguf: &Gguf,
        can_change: impl Fn(&str, &Entry) -> bool,
        context: &mut PlanContext,
    ) -> Result<BTreeMap<String, &'static str>> {
        let mut left_out = BTreeMap::new();
        if self.include.is_empty() && self.exclude.is_empty() {
            return Ok(left_out);
        }
        let include = Patterns::new(self.include)?;
        let exclude = Patterns::new(self.exclude)?;
        let (open, fixed): (Vec<_>, Vec<_>) =
            gguf.tensors.iter().partition(|(name, entry)| can_change(name, entry));

        let mut divided = Vec::new();
        for (name, entry) in open {
            let reasons = reasons(&include, &exclude, name, entry)?;
            match reasons.iter().copied().collect::<Option<Vec<_>>>() {
                Some(reasons) => left_out.extend(reasons.first().map(|why| (name.clone(), *why))),
                None if reasons.iter().any(Option::is_some) => divided.push(name),
                None => {}
            }
        }
        if !divided.is_empty() {
            context.problem(MixError::PartOfTensor(names::fold(divided)));
        }

        let mut idle = include.dead();
        for (name, entry) in fixed {
            reasons(&include, &exclude, name, entry)?;
        }
        let dead = include.dead();
        idle.retain(|pattern| !dead.contains(pattern));
        if !idle.is_empty() {
            context.mismatch(Some(format!(
                "--include names only tensors that must keep their type: {}",
                some_of(&idle)
            )));
        }
        let real = gguf.tensors.iter().flat_map(|(name, entry)| entry.sources.iter().chain([name]));
        let real: Vec<&str> = real.map(|name| names::module_of(name)).collect();
        context.dead_patterns(&include, &exclude, &real);
        context.check()?;
        Ok(left_out)
    }
}

/// For each weight that the tensor is made from, why it is left out, or `None` if it is taken.
fn reasons(
    include: &Patterns,
    exclude: &Patterns,
    name: &String,
    entry: &Entry,
) -> Result<Vec<Option<&'static str>>> {
    let is_all_included = include.is_empty() || include.matches(name)?;
    let is_all_excluded = exclude.matches(name)?;
    let reason = |source: &String| {
        // Every pattern is tried, so that none that matches is reported as dead.
        let is_included = include.matches(source)? || is_all_included;
        let is_excluded = exclude.matches(source)? || is_all_excluded;
        Ok(if is_included { is_excluded.then_some("excluded") } else { Some("not included") })
    };
    let sources = if entry.sources.is_empty() { std::slice::from_ref(name) } else { &entry.sources };
    sources.iter().map(reason).collect()
}
