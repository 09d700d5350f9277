//! The modules of the MXFP8 tier.

use std::collections::BTreeSet;

use ckptforge_engine::roles::{self, Role};
use ckptforge_engine::{Checkpoint, Error, Patterns, PlanContext, Result, names, some_of, tier};

use crate::error::HybridError;
use crate::normalise::normalise;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct TierOptions {
    /// Take only the modules that match
    #[arg(long, value_name = "PAT")]
    include: Vec<String>,

    /// Leave out the modules that match
    #[arg(long, value_name = "PAT")]
    exclude: Vec<String>,

    /// Also list fused_qkv_a_proj, which is vLLM's name for q_a_proj with kv_a_proj_with_mqa
    #[arg(long)]
    fused_qkv_a: bool,
}

impl TierOptions {
    /// The entries of the tier file.
    pub fn entries(&self, mut checkpoint: Checkpoint, context: &mut PlanContext) -> Result<BTreeSet<String>> {
        normalise(&mut checkpoint, context)?;
        let modules = choose(default_modules(&checkpoint, context), &self.include, &self.exclude, context)?;
        context.check()?;
        if modules.is_empty() {
            return Err(Error::rejected(HybridError::EmptyTier));
        }
        let mut entries = tier::entries(&modules);
        if self.fused_qkv_a {
            let is_whole = |entry: &&String| {
                entry.ends_with(".q_a_proj")
                    && roles::siblings(entry).iter().all(|part| entries.contains(part))
            };
            let fused: Vec<String> = entries
                .iter()
                .filter(is_whole)
                .map(|entry| format!("{}fused_qkv_a_proj", names::split_last(entry).0))
                .collect();
            entries.extend(fused);
        }
        Ok(entries)
    }
}

/// Every module with a matrix.
pub fn matrices(checkpoint: &Checkpoint) -> Vec<&str> {
    checkpoint
        .tensors
        .iter()
        .filter(|(_, tensor)| tensor.spec.shape.len() == 2)
        .filter_map(|(name, _)| names::module_of_weight(name))
        .collect()
}

/// Attention projections, shared experts and dense MLPs.
pub fn default_modules<'a>(checkpoint: &'a Checkpoint, context: &mut PlanContext) -> Vec<&'a str> {
    let is_dense =
        |module: &&str| roles::is_dense_tier(module) && Role::of(module, &checkpoint.config) == Role::Linear;
    let spec = |module: &str| &checkpoint.tensors[&names::weight_of(module)].spec;
    let (modules, ragged): (Vec<&str>, Vec<&str>) = matrices(checkpoint)
        .into_iter()
        .filter(|module| is_dense(module) && spec(module).values() > 0)
        .partition(|module| spec(module).shape[1].is_multiple_of(32));
    if !ragged.is_empty() {
        context.warn(format!(
            "left out of the tier, since MXFP8 needs a width that is a multiple of 32: {}",
            some_of(&names::fold(ragged))
        ));
    }
    modules
}

pub fn choose(
    modules: Vec<&str>,
    include: &[String],
    exclude: &[String],
    context: &mut PlanContext,
) -> Result<BTreeSet<String>> {
    let (include, exclude, mut chosen) = (Patterns::new(include)?, Patterns::new(exclude)?, BTreeSet::new());
    for module in &modules {
        chosen.extend(include.admits(&exclude, &names::weight_of(module))?.then(|| module.to_string()));
    }
    context.dead_patterns(&include, &exclude, &modules);
    let left_out: BTreeSet<&str> = modules.into_iter().filter(|module| !chosen.contains(*module)).collect();
    let split =
        names::fold(chosen.iter().filter(|module| {
            roles::siblings(module).iter().any(|sibling| left_out.contains(sibling.as_str()))
        }));
    if !split.is_empty() {
        context.warn(format!(
            "servers fuse these with modules that are not in the tier, and will not match them: {}",
            some_of(&split)
        ));
    }
    Ok(chosen)
}
