//! The course of a recipe whose output is a GGUF: the stages, the export, and then a mix or a cast.

use std::path::Path;

use ckptforge_engine::{Origin, PlanContext, Result};
use ckptforge_formats::Model;
use ckptforge_gguf::{Gguf, diffusion, family, general, tokenizer};
use ckptforge_store::gguf::Keys;
use ckptforge_store::{gguf_stem, hub_model, resolve, weights_stem};

use super::claim::{Claim, TOKENS_KEY};
use super::ending::Ending;
use super::read::{self, Source};
use crate::components::all_in_one;
use crate::recipe::Recipe;
use crate::stages::{self, Converted, Course};
use crate::step::Step;

/// Afterwards `recipe` has the steps as they ran.
pub(crate) fn convert(
    recipe: &mut Recipe,
    source: Source,
    origin: &mut Origin,
    context: &mut PlanContext,
) -> Result<Converted> {
    let ending = Ending::take(recipe)?;
    let (mut gguf, mut course) = export(recipe, source, origin, context)?;
    let step = ending.apply(&mut gguf, context)?;
    context.check()?;
    context.count_among(&gguf.tensors);
    match step {
        Some(step) => course.record(step, context),
        None => course.add_to_last(context),
    }
    let claim = Claim::of(&gguf);
    claim.require(recipe.settings.loader, recipe.has_loader_gate)?;
    recipe.steps = course.steps;
    let mut contents = gguf.into_contents()?;
    contents.loaders = claim.sentence();
    Ok(Converted {
        layouts: contents.weights.iter().map(|weight| weight.layout()).collect(),
        contents,
        stages: course.stages,
        tiers: Vec::new(),
        compatibility: claim.compatibility(),
        components: Vec::new(),
    })
}

/// What `recipe` makes of `source` before its last quantisation or cast, which is what `verify` compares with.
pub(crate) fn unencoded(mut recipe: Recipe, source: Source, origin: &mut Origin) -> Result<Gguf> {
    if matches!(Ending::take(&mut recipe)?, Ending::Plain) {
        recipe.steps.pop_if(|step| matches!(step, Step::Quantize(_)));
    }
    export(&mut recipe, source, origin, &mut PlanContext::default()).map(|(gguf, _)| gguf)
}

fn export(
    recipe: &mut Recipe,
    mut source: Source,
    origin: &mut Origin,
    context: &mut PlanContext,
) -> Result<(Gguf, Course)> {
    context.allow_unmatched = recipe.settings.allow_unmatched;
    if let (Source::Gguf(gguf), Some(name)) = (&mut source, &recipe.settings.pre_tokenizer) {
        tokenizer::override_pre(&mut gguf.keys, name)?;
    }
    let (checkpoint, kept_keys) = match source {
        Source::Checkpoint(checkpoint) => (checkpoint, None),
        Source::Gguf(gguf) if keeps_names(recipe) => return pass_through(recipe, gguf, context),
        Source::Gguf(mut gguf) => (read::import(&mut gguf, recipe, origin, context)?, Some(gguf.keys)),
    };
    let mut model = stages::open(recipe, checkpoint, origin, context)?;
    all_in_one::settle(recipe, &mut model)?;
    // The named loader reads the GGUF, so it has no say in the names and formats on the way there.
    model.loader = None;
    let mut course = Course::default();
    course.take_all(&std::mem::take(&mut recipe.steps), false, &mut model, context)?;
    ckptforge_merge::refuse_adapter(&model, "a GGUF's export")?;

    let gguf = if diffusion::is_denoiser(&model) {
        diffusion::export(model, context)?
    } else if let Some(kept) = kept_keys {
        let (mut gguf, _) = family::export(model, context)?;
        let is_kept = |name: &str| name.starts_with("general.") || name.starts_with("tokenizer.");
        for (name, value) in kept.into_iter().filter(|(name, _)| is_kept(name)) {
            gguf.keys.entry(name).or_insert(value);
        }
        gguf
    } else {
        language_model(model, &name_of(&origin.path), recipe.settings.pre_tokenizer.as_deref(), context)?
    };
    context.check()?;
    Ok((gguf, course))
}

/// Whether no step of `recipe` needs Hugging Face's names, so that a GGUF of any architecture can be its source.
fn keeps_names(recipe: &Recipe) -> bool {
    recipe.settings.config.is_none() && matches!(recipe.steps[..], [] | [Step::Dequantize(_)])
}

fn pass_through(recipe: &mut Recipe, mut gguf: Gguf, context: &mut PlanContext) -> Result<(Gguf, Course)> {
    let mut course = Course::default();
    if let Some(Step::Dequantize(dequantize)) = recipe.steps.pop() {
        read::decode(&mut gguf, &dequantize, None, context)?;
        course.record(Step::Dequantize(dequantize), context);
    }
    Ok((gguf, course))
}

fn language_model(
    model: Model,
    name: &str,
    pre_tokenizer: Option<&str>,
    context: &mut PlanContext,
) -> Result<Gguf> {
    let files = model.side_files.clone();
    let config = model.config.clone();
    let (mut gguf, vocabulary) = family::export(model, context)?;
    context.check()?;
    let described = general::export(name, &files, &config, &gguf, context)?;
    // The architecture comes first and the long lists last, for whoever reads only the start of the file.
    let mut keys = Keys::from_iter(gguf.keys.shift_remove_entry(ckptforge_gguf::ARCHITECTURE));
    keys.extend(described);
    keys.extend(gguf.keys);
    keys.extend(tokenizer::export(&files, &config, &vocabulary, pre_tokenizer, context)?);
    if !keys.contains_key(TOKENS_KEY) {
        // With no tokens to count, llama.cpp needs their number.
        keys.insert(
            format!("{}.vocab_size", keys[ckptforge_gguf::ARCHITECTURE]),
            (vocabulary.size as u32).into(),
        );
    }
    Ok(Gguf { keys, tensors: gguf.tensors })
}

/// The model's name on the Hub, or else that of its folder or its file.
fn name_of(source: &Path) -> String {
    let path = hub_model(source).map_or_else(|| resolve(source).unwrap_or(source.into()), Into::into);
    let path = if path.extension().is_some_and(|suffix| suffix == "json") {
        path.parent().unwrap_or(&path)
    } else {
        &path
    };
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    weights_stem(&name).or(gguf_stem(&name)).unwrap_or(&name).into()
}
