//! Opens a source that may be a GGUF, and brings a GGUF to the names that stages know.

use std::path::Path;

use ckptforge_codec::Float;
use ckptforge_engine::{Checkpoint, Config, Origin, PlanContext, Result, Spec, digest, dtype_of};
use ckptforge_formats::config;
use ckptforge_formats::decode::Output;
use ckptforge_gguf::{Entry, Gguf, diffusion, family, tokenizer};
use ckptforge_quant::Dequantize;
use ckptforge_rename::ranks;
use ckptforge_store::gguf::Value;
use serde_json::json;

use super::error::GgufError;
use crate::recipe::Recipe;
use crate::report::Totals;
use crate::stages::read_config;
use crate::step::Step;

#[allow(clippy::large_enum_variant, reason = "a conversion has one")]
pub(crate) enum Source {
    Checkpoint(Checkpoint),
    Gguf(Gguf),
}

impl Source {
    /// Ranks are merged by the renames of `recipe`.
    pub fn open(path: &Path, recipe: &Recipe) -> Result<(Source, Origin)> {
        match ckptforge_gguf::open(path)? {
            Some(opened) => Ok((Source::Gguf(opened.gguf), opened.origin)),
            None => ranks::open(path, &recipe.renames())
                .map(|(checkpoint, origin)| (Source::Checkpoint(checkpoint), origin)),
        }
    }

    pub fn totals(&self, origin: &Origin) -> Totals {
        match self {
            Source::Checkpoint(checkpoint) => Totals::as_stored(checkpoint, origin),
            Source::Gguf(gguf) => totals(gguf),
        }
    }

    /// The checkpoint that the first stage of `recipe` gets. For a GGUF, it has the tokenizer as side files.
    pub fn into_checkpoint(
        self,
        recipe: &mut Recipe,
        origin: &mut Origin,
        context: &mut PlanContext,
    ) -> Result<Checkpoint> {
        let mut gguf = match self {
            Source::Checkpoint(checkpoint) => return Ok(checkpoint),
            Source::Gguf(gguf) => gguf,
        };
        let mut checkpoint = import(&mut gguf, recipe, origin, context)?;
        if !is_denoiser(&gguf) {
            checkpoint.side_files.append(&mut tokenizer::import(
                &gguf.keys,
                &mut checkpoint.config,
                context,
            )?);
        }
        Ok(checkpoint)
    }
}

pub(crate) fn totals(gguf: &Gguf) -> Totals {
    let mut totals = Totals::default();
    for entry in gguf.tensors.values() {
        totals.add(&entry.data.spec);
    }
    totals
}

pub(super) fn is_denoiser(gguf: &Gguf) -> bool {
    gguf.architecture().is_some_and(diffusion::is_architecture)
}

/// The tensors and the config of `gguf` under Hugging Face's names, or for a denoiser its own. Safetensors has no type
/// for blocks, so a recipe that does not start by decoding them is given that step.
pub(super) fn import(
    gguf: &mut Gguf,
    recipe: &mut Recipe,
    origin: &mut Origin,
    context: &mut PlanContext,
) -> Result<Checkpoint> {
    if gguf.tensors.is_empty() {
        return Err(GgufError::NoTensors.into());
    }
    if recipe.settings.overlay || recipe.keeps_shards() {
        return Err(GgufError::WithSource(if recipe.settings.overlay {
            "--overlay"
        } else {
            "--keep-shards"
        })
        .into());
    }
    let config = recipe.settings.config.as_ref().map(|input| read_config(input, context)).transpose()?;
    if gguf.tensors.values().any(Entry::is_in_blocks)
        && !matches!(recipe.steps.first(), Some(Step::Dequantize(_)))
    {
        context.warn("the source is a quantised GGUF, so it is dequantised to F32 first");
        recipe.steps.insert(0, Step::Dequantize(Dequantize::to_f32()));
    }
    match recipe.steps.first() {
        Some(Step::Dequantize(dequantize)) => decode(gguf, dequantize, config.as_ref(), context)?,
        _ => gguf.decode(Float::F32, context)?,
    }
    context.count_among(&gguf.tensors);
    origin.is_decoded = true;
    if is_denoiser(gguf) {
        diffusion::import(gguf, config, context)
    } else {
        family::import(gguf, config, context)
    }
}

/// Does what `dequantize` asks. A type that the user has named is also given to the matrices in F16 or BF16. Those
/// in F32 stay, since they are routers and the like, which need it.
pub(super) fn decode(
    gguf: &mut Gguf,
    dequantize: &Dequantize,
    config: Option<&Config>,
    context: &mut PlanContext,
) -> Result<()> {
    if dequantize.has_patterns() {
        return Err(GgufError::WithSource("dequantize with --include or --exclude").into());
    }
    let stated = || Spec::new(config::stated_dtype(config?)?, []).float();
    gguf.decode(dequantize.float().or_else(stated).unwrap_or(Float::Bf16), context)?;
    let Some(float) = dequantize.float() else { return Ok(()) };
    for (name, entry) in &mut gguf.tensors {
        let spec = &entry.data.spec;
        if spec.shape.len() > 1 && spec.float().is_some_and(|own| own != float && own != Float::F32) {
            let output =
                Output { name: name.as_str().into(), float, diagnostics: context.diagnostics.clone() };
            *entry = Entry::plain(output.cast(&entry.data)).expect("GGUF has every float type");
            context.changed(&format!("cast to {}", dtype_of(float)), name);
        }
    }
    Ok(())
}

/// The values of `gguf` under Hugging Face's names, in F32 where they are decoded.
pub(crate) fn imported(mut gguf: Gguf, origin: &mut Origin) -> Result<Checkpoint> {
    import(&mut gguf, &mut Recipe::default(), origin, &mut PlanContext::default())
}

/// The values of `gguf` under its own names, with its keys as the config. A long list is there as its digest.
pub(crate) fn as_stored(mut gguf: Gguf) -> Result<Checkpoint> {
    gguf.decode(Float::F32, &mut PlanContext::default())?;
    let as_json = |value: &Value| match value {
        Value::Array(array) => json!(format!(
            "{value} {}",
            &digest(&Vec::from_iter(array.iter().map(|item| item.to_string())))[..8]
        )),
        Value::String(text) => json!(text),
        number => serde_json::from_str(&number.to_string()).unwrap_or_default(),
    };
    let config =
        Config::new(gguf.decisive_keys().map(|(name, value)| (name.clone(), as_json(value))).collect());
    let tensors = gguf.tensors.into_iter().map(|(name, entry)| (name, entry.data)).collect();
    Ok(Checkpoint { tensors, config, ..Checkpoint::default() })
}
