//! From a base and an overlay to the checkpoint that they stand for.

use std::collections::BTreeMap;
use std::path::Path;

use ckptforge_store::header::{METADATA_KEY, data_size};
use ckptforge_store::{Boundary, Config, Destination, Naming, document, is_plain_name, limits};
use serde_json::Value;

use super::description::{Description, Extent, Rearranged};
use super::folder::{Damage, EXTENSION, FILE, OverlayError};
use crate::checkpoint::{Checkpoint, GROUPS_KEY, Origin};
use crate::error::{Error, Result};
use crate::execute::Executor;
use crate::manifest::Manifest;
use crate::plan::{Contents, Plan};
use crate::side_file::SideFile;
use crate::spec::Spec;
use crate::tensor::Tensor;

/// An overlay laid over its base, lazily.
pub struct Applied {
    pub checkpoint: Checkpoint,
    /// The overlay's origin. Its manifest has the checksum of every tensor that is not rearranged.
    pub origin: Origin,
    /// Whether the recipe ran on another checkpoint than the base.
    pub has_other_source: bool,
    loaders: String,
}

/// An overlay on its own.
pub struct Unapplied {
    /// The tensors that it stores, with the model's config.
    pub checkpoint: Checkpoint,
    pub origin: Origin,
    /// The dtype and shape of each tensor of its base.
    pub base: Vec<Spec>,
    /// How many of those the model has as they are, and how many other tensors it makes of their bytes.
    pub unchanged: usize,
    pub rearranged: usize,
    pub has_other_source: bool,
}

impl Unapplied {
    pub fn is_at(path: &Path) -> bool {
        ckptforge_store::is_file(&path.join(FILE))
    }

    pub fn open(folder: &Path) -> Result<Unapplied> {
        let (description, manifest) = read(folder)?;
        let (mut checkpoint, origin) = open_files(folder, &manifest)?;
        if let Some(text) = description.texts.get(Config::FILE) {
            checkpoint.config =
                Config::parse(text).map_err(|fault| damaged(folder, Damage::Config(fault)))?;
        }
        Ok(Unapplied {
            checkpoint,
            origin: Origin { manifest: Some(manifest), ..origin },
            unchanged: description.base.keys().filter(|name| !description.removed.contains(*name)).count(),
            rearranged: description.rearranged.len(),
            has_other_source: description.has_other_source,
            base: description.base.into_values().map(|tensor| tensor.spec).collect(),
        })
    }
}

fn read(folder: &Path) -> Result<(Description, Manifest)> {
    Manifest::check_version_in(folder)?;
    let text = document::read_text(&Boundary::file_in(folder, FILE)?)?;
    let manifest = Manifest::read_in(folder)?;
    let mut description: Description =
        serde_json::from_str(&text).map_err(|error| damaged(folder, Damage::Description(error)))?;
    check_names(&description, &manifest).map_err(|problem| damaged(folder, problem))?;
    description.forget_nested_overlays();
    Ok((description, manifest))
}

impl Applied {
    /// Lays the overlay in `folder` over `base`. With an executor, it reads the whole base to check that
    /// the overlay was made for it.
    pub fn open(base: Checkpoint, folder: &Path, executor: Option<Executor>) -> Result<Applied> {
        let (description, mut manifest) = read(folder)?;
        description.check_base(&base, executor)?;

        let (mut checkpoint, mut origin) = open_files(folder, &manifest)?;
        let mut taken = rearranged(&description, &base).map_err(|problem| damaged(folder, problem))?;
        let mut kept = base.tensors;
        kept.retain(|name, _| !description.removed.contains(name));
        let checksums = kept.keys().map(|name| (name.as_str(), description.base[name].checksum));
        manifest.crc32 = manifest.crc32.with(checksums);
        taken.extend(kept);
        for (name, tensor) in taken {
            if checkpoint.tensors.insert(name.clone(), tensor).is_some() {
                return Err(damaged(folder, Damage::TwoSources(name)));
            }
        }
        checkpoint.check_limits()?;

        checkpoint.side_files =
            base.side_files.into_iter().filter(|(name, _)| description.copies.contains_key(name)).collect();
        checkpoint.metadata = description.metadata;
        checkpoint.naming = Naming::of(&description.naming);
        for (name, text) in description.texts {
            if name == Config::FILE {
                checkpoint.config =
                    Config::parse(&text).map_err(|fault| damaged(folder, Damage::Config(fault)))?;
            } else {
                checkpoint.side_files.insert(name, SideFile::Text(text));
            }
        }
        if let Some(recipe) = manifest.recipe.as_object_mut() {
            recipe.shift_remove("overlay");
        }
        origin.manifest = Some(manifest);
        Ok(Applied {
            checkpoint,
            origin,
            has_other_source: description.has_other_source,
            loaders: description.loaders,
        })
    }

    /// Plans the output that the recipe would have written without `--overlay`, in shards of another size
    /// if one is given. `contents` must be made from [`Applied::checkpoint`].
    pub fn plan(
        &self,
        mut contents: Contents,
        destination: &Destination,
        max_shard_bytes: Option<u64>,
    ) -> Result<Plan> {
        let manifest = self.origin.manifest.clone().unwrap_or(Manifest::new(Value::Null));
        let checkpoint = &mut contents.checkpoint;
        if !checkpoint.group_records.is_empty() {
            checkpoint
                .metadata
                .insert(GROUPS_KEY.into(), Value::Object(checkpoint.group_records.clone()).to_string());
            checkpoint.metadata.entry("format".into()).or_insert("pt".into());
        }
        let mut recipe = manifest.recipe;
        let size = max_shard_bytes.or(recipe["max-shard-size"].as_u64()).unwrap_or(u64::MAX);
        if let Some(recipe) = recipe.as_object_mut() {
            recipe.insert("max-shard-size".into(), size.into());
        }
        let mut plan = Plan::new(contents, destination, size, recipe)?;
        plan.manifest.layouts = manifest.layouts;
        plan.loaders = self.loaders.clone();
        Ok(plan)
    }
}

fn damaged(folder: &Path, problem: Damage) -> Error {
    Error::rejected(OverlayError::Damaged { path: folder.into(), problem })
}

/// Whether a JSON file of this name lies within a model's folder, and takes the place of no index or record.
pub fn is_side_json(name: &str) -> bool {
    let is_inside = name.split('/').all(is_plain_name);
    is_inside
        && name.ends_with(".json")
        && !name.contains(".index")
        && ![FILE, Manifest::FILE].contains(&name)
}

/// No file may lie outside the folder, and no text may take the place of weights, an index or a manifest.
fn check_names(description: &Description, manifest: &Manifest) -> Result<(), Damage> {
    let mut files = manifest.files.iter().chain([&description.naming]);
    let outside = || description.texts.keys().find(|name| !name.split('/').all(is_plain_name));
    if let Some(name) = files.find(|name| !is_plain_name(name)).or_else(outside) {
        return Err(Damage::NotPlainName(name.clone()));
    }
    let texts = description.texts.keys().filter(|name| !is_side_json(name) && *name != SideFile::CARD);
    let keys = description.metadata.keys().filter(|key| [Manifest::KEY, GROUPS_KEY].contains(&key.as_str()));
    match texts.chain(keys).next() {
        Some(name) => Err(Damage::Reserved(name.clone())),
        None => Ok(()),
    }
}

/// The tensors that the overlay itself holds.
fn open_files(folder: &Path, manifest: &Manifest) -> Result<(Checkpoint, Origin)> {
    let mut checkpoint = Checkpoint::default();
    let mut origin = Origin { path: folder.into(), folder: Some(folder.into()), ..Origin::default() };
    for file in manifest.files.iter().filter(|name| name.ends_with(EXTENSION)) {
        let (stored, its_origin) = Checkpoint::open(&Boundary::file_in(folder, file)?)?;
        checkpoint.tensors.extend(stored.tensors);
        checkpoint.group_records.extend(stored.group_records);
        origin.files.extend(its_origin.files);
    }
    if !checkpoint.tensors.keys().eq(manifest.crc32.names()) {
        return Err(damaged(folder, Damage::OtherTensors));
    }
    for (tensor, (_, checksum)) in checkpoint.tensors.values_mut().zip(manifest.crc32.iter()) {
        tensor.checksum = Some(checksum);
    }
    Ok((checkpoint, origin))
}

/// The tensors that are made of the base's bytes.
fn rearranged(description: &Description, base: &Checkpoint) -> Result<Vec<(String, Tensor)>, Damage> {
    let extents = description.rearranged.values().flat_map(|tensor| &tensor.extents);
    limits::check_expansion(extents.map(|extent| extent.len), base.bytes())?;
    let join = |(name, Rearranged { spec, extents }): (&String, &Rearranged)| {
        let pieces = cut(&base.tensors, extents).filter(|pieces| {
            name != METADATA_KEY
                && data_size(spec.dtype, &spec.shape)
                    == Some(pieces.iter().map(|piece| piece.spec.bytes()).sum())
        });
        let pieces = pieces.ok_or_else(|| Damage::DoesNotFit(name.clone()))?;
        Ok((name.clone(), Tensor::joined(spec.clone(), pieces)))
    };
    description.rearranged.iter().map(join).collect()
}

/// The bytes of each extent as a tensor, or `None` if an extent does not lie within `tensors`.
fn cut(tensors: &BTreeMap<String, Tensor>, extents: &[Extent]) -> Option<Vec<Tensor>> {
    let piece = |extent: &Extent| {
        let whole = tensors.get(&extent.tensor)?;
        let end = extent.offset.checked_add(extent.len)?;
        (end <= whole.spec.bytes()).then(|| whole.bytes(extent.offset..end))
    };
    extents.iter().map(piece).collect()
}
