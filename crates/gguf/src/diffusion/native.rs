//! Makes a model one denoiser of floats, under its makers' names.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{NameMap, PlanContext, Result, clipped, names, parse_value, some_of};
use ckptforge_formats::diffusion::{self, Diffusion};
use ckptforge_formats::{Component, Model};
use ckptforge_quant::Dequantize;
use ckptforge_rename::Rename;
use serde_json::{Value, json};

use super::error::DenoiserError;
use crate::mix::denoisers::{DENOISERS, Denoiser};

/// A denoiser of ComfyUI-GGUF's within a model.
pub(super) struct Found {
    /// What stands before its own names.
    prefix: &'static str,
    pub architecture: &'static str,
    pub denoiser: &'static Denoiser,
}

/// For each weight, the weights of the source that it is made from.
pub(super) type Sources = BTreeMap<String, Vec<String>>;

/// Finds a denoiser that has its makers' names.
pub(super) fn find(model: &Model) -> Option<Found> {
    DENOISERS.prefixes.iter().find_map(|prefix| {
        let has = |mark: &String| model.weights.contains_key(&format!("{prefix}{mark}"));
        let (architecture, denoiser) =
            DENOISERS.architecture.iter().find(|(_, own)| own.marks.iter().all(has))?;
        Some(Found { prefix, architecture, denoiser })
    })
}

/// Leaves in `model` only its denoiser, decoded and renamed.
pub(super) fn make_native(model: &mut Model, context: &mut PlanContext) -> Result<(Found, Sources)> {
    if let Some(other) = model.chosen.iter().find(|component| !diffusion::is_denoiser(&component.name)) {
        return Err(DenoiserError::OtherComponent(clipped(&other.name)).into());
    }
    let is_asked_for = !std::mem::take(&mut model.chosen).is_empty();
    let mut sources: Sources = model.weights.keys().map(|name| (name.clone(), vec![name.clone()])).collect();
    let prefix = prefix_of(model);
    if !prefix.is_empty() {
        if !is_asked_for {
            warn_of_others(model, prefix, context);
        }
        let denoiser =
            Component { name: diffusion::DENOISER.into(), prefix: prefix.into(), root: prefix.into() };
        rename(model, &denoiser.rename_to_take_out(), &mut sources, context)?;
    }
    // Decoding comes first, since one scale for a whole weight cannot follow the joining of q, k and v.
    decode(model, context)?;
    if let Some(found) = find(model) {
        return Ok((found, sources));
    }

    let family = Diffusion::of(model).family_name();
    let class = diffusion::class_name(&model.config).map(clipped);
    let renamed = rename(model, &json!({"to": "native"}), &mut sources, context);
    match (renamed.map(|()| find(model)), family.filter(|family| has_architecture(family))) {
        (Ok(Some(found)), _) => {
            for name in model.weights.keys() {
                context.changed("given their makers' names", name);
            }
            Ok((found, sources))
        }
        (Err(why), Some(family)) => Err(DenoiserError::NotNative { family, why: why.to_string() }.into()),
        _ => {
            let model = class.or(family.map(str::to_owned)).unwrap_or("this denoiser".into());
            let known = DENOISERS.architecture.keys().map(String::as_str).collect();
            Err(DenoiserError::Unknown { model, known }.into())
        }
    }
}

fn has_architecture(family: &str) -> bool {
    DENOISERS.architecture.values().flat_map(|denoiser| &denoiser.families).any(|own| own == family)
}

/// What stands before the denoiser's own names. Under diffusers' names, only an all-in-one file's prefix is known.
fn prefix_of(model: &Model) -> &'static str {
    if let Some(found) = find(model) {
        return found.prefix;
    }
    let usual = &DENOISERS.prefixes[0];
    if model.weights.keys().any(|name| name.starts_with(usual)) { usual } else { "" }
}

fn warn_of_others(model: &Model, prefix: &str, context: &mut PlanContext) {
    let components = model.components();
    let owner = |name: &String| match components.iter().find(|component| name.starts_with(&component.prefix))
    {
        Some(component) => component.name.clone(),
        None => name.clone(),
    };
    let others: BTreeSet<String> =
        model.weights.keys().filter(|name| !name.starts_with(prefix)).map(owner).collect();
    if !others.is_empty() {
        context.warn(format!(
            "a GGUF holds only the denoiser, so these are left out: {}",
            some_of(&names::fold(others))
        ));
    }
}

/// ComfyUI takes FP8 that has no scale at its face value, and so does this.
fn decode(model: &mut Model, context: &mut PlanContext) -> Result<()> {
    model.require_understood("convert")?;
    if model.quantized().next().is_none() && model.unscaled().is_empty() {
        return Ok(());
    }
    let stage: Dequantize = parse_value(&json!({"allow-unscaled": true})).expect("valid built-in options");
    model.run(&stage, context)
}

/// Runs the rename that has these `options`, and brings `sources` up to date.
fn rename(
    model: &mut Model,
    options: &Value,
    sources: &mut Sources,
    context: &mut PlanContext,
) -> Result<()> {
    let stage: Rename = parse_value(options).expect("valid built-in options");
    // The stage's own account would fill the summary with a line for each kind of weight.
    let mut own = PlanContext::default();
    own.name_map = Some(model.weights.keys().map(|name| (name.clone(), vec![name.clone()])).collect());
    model.run(&stage, &mut own)?;
    let moves = own.name_map.take().unwrap_or_default();
    for warning in own.warnings {
        context.warn(warning);
    }

    let old = std::mem::take(sources);
    for (name, targets) in &moves {
        for target in targets {
            sources.entry(target.clone()).or_default().extend(old.get(name).into_iter().flatten().cloned());
        }
    }
    for targets in context.name_map.iter_mut().flat_map(NameMap::values_mut) {
        *targets = targets.iter().filter_map(|target| moves.get(target)).flatten().cloned().collect();
    }
    Ok(())
}
