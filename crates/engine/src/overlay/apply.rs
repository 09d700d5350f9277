//! From a base and an overlay to the checkpoint that they stand for.

use std::collections::BTreeMap;
use std::path::Path;

use ckptforge_store::header::{METADATA_KEY, data_size};
use ckptforge_store::{Boundary, Config, Destination, Naming, clipped, document, is_plain_name, limits};
use serde_json::Value;

use super::description::{Description, Extent};
use super::{EXTENSION, FILE, OverlayError};
use crate::checkpoint::{Checkpoint, GROUPS_KEY, Origin};
use crate::error::{Error, Result};
use crate::execute::Executor;
use crate::manifest::Manifest;
use crate::plan::Plan;
use crate::quanto_map;
use crate::stage::PlanContext;
use crate::tensor::{Spec, Tensor};

/// An overlay laid over its base, lazily.
pub struct Applied {
    pub checkpoint: Checkpoint,
    /// Of the overlay. Its manifest has the checksums of all that is whole in the base or the overlay.
    pub origin: Origin,
    loaders: String,
}

impl Applied {
    /// With an executor, it reads the whole base to make sure that it is the right one.
    pub fn open(base: Checkpoint, folder: &Path, executor: Option<Executor>) -> Result<Applied> {
        Manifest::check_version_in(folder)?;
        let text = document::read_text(&Boundary::file_in(folder, FILE)?)?;
        let mut manifest = Manifest::read_in(folder)?;
        let description: Description = serde_json::from_str(&text).map_err(|error| damaged(folder, error))?;
        check_names(&description, &manifest).map_err(|problem| damaged(folder, problem))?;
        description.check_base(&base, executor)?;

        let (mut checkpoint, mut origin) = open_files(folder, &manifest)?;
        let mut taken = rearranged(&description, &base).map_err(|problem| damaged(folder, problem))?;
        for (name, tensor) in base.tensors.into_iter().filter(|(name, _)| !description.removed.contains(name))
        {
            manifest.crc32.insert(name.clone(), description.base[&name].2);
            taken.push((name, tensor));
        }
        for (name, tensor) in taken {
            if checkpoint.tensors.insert(name.clone(), tensor).is_some() {
                return Err(damaged(folder, format!("`{name}` comes from two places")));
            }
        }
        checkpoint.check_limits()?;

        checkpoint.side_files =
            base.side_files.into_iter().filter(|(name, _)| description.copies.contains_key(name)).collect();
        (checkpoint.metadata, checkpoint.naming) = (description.metadata, Naming::of(&description.naming));
        checkpoint.rewritten = description.texts;
        read_texts(&mut checkpoint, &manifest).map_err(|problem| damaged(folder, problem))?;
        manifest.recipe.as_object_mut().map(|recipe| recipe.shift_remove("overlay"));
        origin.manifest = Some(manifest);
        Ok(Applied { checkpoint, origin, loaders: description.loaders })
    }

    /// The plan that the direct run had, or the same in shards of another size.
    pub fn plan(
        &self,
        destination: &Destination,
        max_shard_bytes: Option<u64>,
        context: &mut PlanContext,
    ) -> Result<Plan> {
        let (mut checkpoint, manifest) =
            (self.checkpoint.clone(), self.origin.manifest.clone().unwrap_or(Manifest::new(Value::Null)));
        if !checkpoint.group_records.is_empty() {
            checkpoint
                .metadata
                .insert(GROUPS_KEY.into(), Value::Object(checkpoint.group_records.clone()).to_string());
            checkpoint.metadata.entry("format".into()).or_insert("pt".into());
        }
        let mut recipe = manifest.recipe;
        let size = max_shard_bytes.or(recipe["max-shard-size"].as_u64()).unwrap_or(u64::MAX);
        recipe.as_object_mut().map(|recipe| recipe.insert("max-shard-size".into(), size.into()));
        let mut plan = Plan::new(checkpoint, destination, size, recipe, context)?;
        (plan.manifest.layouts, plan.loaders) = (manifest.layouts, self.loaders.clone());
        Ok(plan)
    }
}

fn damaged(folder: &Path, problem: impl ToString) -> Error {
    Error::rejected(OverlayError::Damaged { path: folder.into(), problem: problem.to_string() })
}

/// No file may lie outside the folder, and no text may take the place of weights, an index or a manifest.
fn check_names(description: &Description, manifest: &Manifest) -> Result<(), String> {
    let mut files = manifest.files.iter().chain(description.texts.keys()).chain([&description.naming]);
    if let Some(name) = files.find(|name| !is_plain_name(name)) {
        return Err(format!("`{}` is not a plain file name", clipped(name)));
    }
    let is_side_file = |name: &str| {
        name.ends_with(".json") && !name.contains(".index") && ![FILE, Manifest::FILE].contains(&name)
    };
    let texts = description.texts.keys().filter(|name| !is_side_file(name));
    let keys = description.metadata.keys().filter(|key| [Manifest::KEY, GROUPS_KEY].contains(&key.as_str()));
    texts.chain(keys).next().map_or(Ok(()), |name| Err(format!("it may not set `{name}`")))
}

/// The tensors that the overlay itself holds.
fn open_files(folder: &Path, manifest: &Manifest) -> Result<(Checkpoint, Origin)> {
    let mut checkpoint = Checkpoint::default();
    let mut origin = Origin { folder: Some(folder.into()), ..Origin::default() };
    for file in manifest.files.iter().filter(|name| name.ends_with(EXTENSION)) {
        let (stored, its_origin) = Checkpoint::open(&Boundary::file_in(folder, file)?)?;
        checkpoint.tensors.extend(stored.tensors);
        checkpoint.group_records.extend(stored.group_records);
        origin.files.extend(its_origin.files);
    }
    if !checkpoint.tensors.keys().eq(manifest.crc32.keys()) {
        return Err(damaged(folder, "its files do not hold the tensors that its manifest lists"));
    }
    checkpoint
        .tensors
        .values_mut()
        .zip(manifest.crc32.values())
        .for_each(|(tensor, sum)| tensor.checksum = Some(*sum));
    Ok((checkpoint, origin))
}

/// The tensors that are made of the base's bytes.
fn rearranged(description: &Description, base: &Checkpoint) -> Result<Vec<(String, Tensor)>, String> {
    let extents = description.rearranged.values().flat_map(|(.., extents)| extents);
    limits::check_expansion(extents.map(|(.., len)| *len), base.bytes())
        .map_err(|limit| limit.to_string())?;
    let join = |(name, (dtype, shape, extents)): (&String, &(_, Vec<usize>, Vec<Extent>))| {
        let parts = cut(&base.tensors, extents).filter(|parts| {
            name != METADATA_KEY
                && data_size(*dtype, shape) == Some(parts.iter().map(|part| part.spec.bytes()).sum())
        });
        let parts = parts.ok_or_else(|| format!("`{}` does not fit the base", clipped(name)))?;
        Ok((name.clone(), Tensor::joined(Spec::new(*dtype, shape.clone()), parts)))
    };
    description.rearranged.iter().map(join).collect()
}

/// `None` if an extent is not within `tensors`.
fn cut(tensors: &BTreeMap<String, Tensor>, extents: &[Extent]) -> Option<Vec<Tensor>> {
    let part = |(name, offset, len): &Extent| {
        let (whole, end) = (tensors.get(name)?, offset.checked_add(*len)?);
        (end <= whole.spec.bytes()).then(|| whole.bytes(*offset..end))
    };
    extents.iter().map(part).collect()
}

/// Gives `checkpoint` the config and the quanto map that are among its rewritten files.
fn read_texts(checkpoint: &mut Checkpoint, manifest: &Manifest) -> Result<(), String> {
    if let Some(text) = checkpoint.rewritten.get(Config::FILE) {
        checkpoint.config = Config::parse(text).map_err(|fault| fault.to_string())?;
    }
    if let Some(text) = checkpoint.rewritten.get(quanto_map::FILE) {
        checkpoint.quanto_map = serde_json::from_str(text).map_err(|error| error.to_string())?;
        for (module, entry) in &mut checkpoint.quanto_map {
            entry.shape = manifest.shapes.get(module).cloned();
        }
    }
    Ok(())
}
