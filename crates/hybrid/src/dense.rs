//! The modules of the MXFP8 tier.

use std::collections::BTreeSet;

use ckptforge_engine::{Error, Patterns, PlanContext, Result, names, some_of};
use ckptforge_formats::Model;
use ckptforge_formats::conventions::modelopt::tier;
use ckptforge_formats::roles::{self, Role};

use crate::error::HybridError;
use crate::normalize::normalize;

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
    pub fn entries(&self, mut model: Model, context: &mut PlanContext) -> Result<BTreeSet<String>> {
        normalize(&mut model, context)?;
        let modules = choose(default_modules(&model, context), &self.include, &self.exclude, context)?;
        context.check()?;
        if modules.is_empty() {
            return Err(Error::rejected(HybridError::EmptyTier));
        }
        let mut entries = tier::entries(&modules);
        if self.fused_qkv_a {
            let is_whole = |entry: &&String| {
                entry.ends_with(".q_a_proj")
                    && roles::siblings(entry).iter().all(|sibling| entries.contains(sibling))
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

/// The modules that the tier takes by default: attention projections, shared experts and dense MLPs.
pub fn default_modules<'a>(model: &'a Model, context: &mut PlanContext) -> Vec<&'a str> {
    let is_dense =
        |module: &&str| roles::is_dense_tier(module) && Role::of(module, &model.config) == Role::Linear;
    let shape = |module: &str| model.weights[&names::weight_of(module)].shape();
    let dense = model.matrices().into_iter().filter(|module| is_dense(module) && !shape(module).contains(&0));
    let (modules, ragged): (Vec<&str>, Vec<&str>) =
        dense.partition(|module| shape(module)[1].is_multiple_of(32));
    if !ragged.is_empty() {
        context.warn(format!(
            "left out of the tier, since MXFP8 needs a width that is a multiple of 32: {}",
            some_of(&names::fold(ragged))
        ));
    }
    modules
}

/// Returns the `modules` that the patterns admit, and warns if that splits modules that servers fuse.
pub fn choose(
    modules: Vec<&str>,
    include: &[String],
    exclude: &[String],
    context: &mut PlanContext,
) -> Result<BTreeSet<String>> {
    let include = Patterns::new(include)?;
    let exclude = Patterns::new(exclude)?;
    let mut chosen = BTreeSet::new();
    for module in &modules {
        if include.admits(&exclude, &names::weight_of(module))? {
            chosen.insert(module.to_string());
        }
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
