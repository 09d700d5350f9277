//! An overlay: only what a conversion changed, with enough to recognise its base.
//!
//! It is a folder that no loader takes for a model: it has no config.json and no `.safetensors`.
//! New tensors are in `*.overlay` files, in the safetensors format, and all else is in [`FILE`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ckptforge_store::header::{Metadata, data_size};
use ckptforge_store::{Config, Destination, Dtype, InputFile, Naming, document, some_of};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::checkpoint::{Checkpoint, GROUPS_KEY, Origin};
use crate::error::{Error, Result};
use crate::execute::Executor;
use crate::manifest::{Checksum, Manifest};
use crate::plan::Plan;
use crate::stage::Notes;
use crate::tensor::{Data, Spec, Tensor};
use crate::{names, quanto_map};

pub const FILE: &str = "ckptforge-overlay.json";
const EXTENSION: &str = ".overlay";

#[derive(Debug, thiserror::Error)]
pub(crate) enum OverlayError {
    #[error("{}: this is an overlay, not a model; make the model with `ckptforge apply BASE OVERLAY DST`", .0.display())]
    NotAModel(PathBuf),
    #[error(
        "an overlay is a folder, so that nobody takes it for a model; give a DST that does not end in .safetensors"
    )]
    SingleFile,
    #[error("{}: damaged overlay: {problem}", path.display())]
    Damaged { path: PathBuf, problem: String },
    #[error("this is not the overlay's base: {what}: {}", some_of(names))]
    OtherBase { what: &'static str, names: Vec<String> },
}

/// A run of a base tensor's bytes: its name, the offset and the length.
type Extent = (String, u64, u64);

#[derive(Serialize, Deserialize)]
struct Description {
    /// The dtype, shape and checksum of every tensor of the base.
    base: BTreeMap<String, (Dtype, Vec<usize>, Checksum)>,
    /// The base's tensors that keep their names and bytes are in neither of these two.
    removed: BTreeSet<String>,
    rearranged: BTreeMap<String, (Dtype, Vec<usize>, Vec<Extent>)>,
    metadata: Metadata,
    /// What a lone weights file would be called.
    naming: String,
    /// The config and the other files that are written anew, by name.
    texts: BTreeMap<String, String>,
    /// The base's side files that are copied, with their checksums.
    copies: BTreeMap<String, Checksum>,
    loaders: String,
}

/// A checkpoint as it was before the stages, whose tensors can be traced through them.
pub struct Base {
    tensors: BTreeMap<String, Arc<Tensor>>,
}

impl Base {
    /// Makes every tensor of `checkpoint` traceable.
    pub fn mark(checkpoint: &mut Checkpoint) -> Base {
        let mark = |(name, tensor): (&String, &mut Tensor)| {
            let whole = Arc::new(tensor.clone());
            tensor.data = Data::Part { whole: whole.clone(), offset: 0 };
            (name.clone(), whole)
        };
        Base { tensors: checkpoint.tensors.iter_mut().map(mark).collect() }
    }

    /// Turns the plan of a whole output into that of its overlay. Without an executor, as in a dry
    /// run, the base is not read and the plan is not fit to be written.
    pub fn subtract_from(&self, plan: &mut Plan, executor: Option<Executor>) -> Result<()> {
        if plan.is_single_file {
            return Err(Error::rejected(OverlayError::SingleFile));
        }
        let names: HashMap<*const Tensor, &String> =
            self.tensors.iter().map(|(name, tensor)| (Arc::as_ptr(tensor), name)).collect();
        let (mut removed, mut rearranged): (BTreeSet<String>, _) =
            (self.tensors.keys().cloned().collect(), BTreeMap::new());
        let naming = Naming::of(&plan.shards[0].name).shard(0, 1);
        for shard in &mut plan.shards {
            shard.tensors.retain(|(name, tensor)| {
                let Some(extents) = trace(tensor, 0, tensor.spec.bytes(), &names) else { return true };
                if self.tensors.get(name).is_some_and(|old| old.spec == tensor.spec)
                    && extents == [(name.clone(), 0, tensor.spec.bytes())]
                {
                    removed.remove(name);
                } else {
                    rearranged.insert(name.clone(), (tensor.spec.dtype, tensor.spec.shape.clone(), extents));
                }
                false
            });
        }
        plan.shards.retain(|shard| !shard.tensors.is_empty() || !shard.packers.is_empty());
        plan.shards
            .iter_mut()
            .zip(1..)
            .for_each(|(shard, number)| shard.name = format!("tensors-{number:05}{EXTENSION}"));

        let tensors: Vec<(&String, &Tensor)> =
            self.tensors.iter().map(|(name, tensor)| (name, &**tensor)).collect();
        let sums = executor.map(|executor| checksums(&tensors, executor)).transpose()?.unwrap_or_default();
        let base = tensors
            .iter()
            .zip(sums)
            .map(|((name, tensor), sum)| {
                ((*name).clone(), (tensor.spec.dtype, tensor.spec.shape.clone(), sum))
            })
            .collect();
        let copies = std::mem::take(&mut plan.copies)
            .into_iter()
            .map(|(name, path)| Ok((name, checksum_of_file(&path)?)))
            .collect::<Result<_>>()?;
        let loaders = std::mem::replace(
            &mut plan.loaders,
            "nothing: it is an overlay, from which `ckptforge apply` makes the model".into(),
        );
        let (metadata, texts) = (std::mem::take(&mut plan.metadata), std::mem::take(&mut plan.texts));
        let description = Description { base, removed, rearranged, metadata, naming, texts, copies, loaders };
        plan.texts.insert(FILE.into(), serde_json::to_string(&description).expect("only string keys"));
        plan.index = None;
        Ok(())
    }
}

/// Where `len` bytes of `tensor` from `offset` lie in the base, if they are only moved and not computed.
fn trace(
    tensor: &Tensor,
    offset: u64,
    len: u64,
    names: &HashMap<*const Tensor, &String>,
) -> Option<Vec<Extent>> {
    match &tensor.data {
        Data::Part { whole, offset: start } => match names.get(&Arc::as_ptr(whole)) {
            Some(name) => Some(vec![((*name).clone(), start + offset, len)]),
            None => trace(whole, start + offset, len, names),
        },
        Data::Joined(parts) if (offset, len) == (0, tensor.spec.bytes()) => parts
            .iter()
            .map(|(_, part)| trace(part, 0, part.spec.bytes(), names))
            .collect::<Option<Vec<_>>>()
            .map(|extents| extents.concat()),
        _ => None,
    }
}

fn checksums(tensors: &[(&String, &Tensor)], executor: Executor) -> Result<Vec<Checksum>> {
    executor.progress.expect(tensors.iter().map(|(_, tensor)| tensor.spec.bytes()).sum());
    tensors.par_iter().with_max_len(4).map(|(_, tensor)| executor.checksum(tensor)).collect()
}

fn checksum_of_file(path: &Path) -> Result<Checksum> {
    let file = InputFile::open(path)?;
    let mut bytes = vec![0; file.size() as usize];
    file.read_at(0, &mut bytes)?;
    Ok(Checksum(Checksum::share(&bytes, 0)))
}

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
        let damaged =
            |problem: String| Error::rejected(OverlayError::Damaged { path: folder.into(), problem });
        Manifest::check_version_in(folder)?;
        let text = document::read_text(&folder.join(FILE))?;
        let mut manifest = Manifest::read(&folder.join(Manifest::FILE))?;
        let description: Description =
            serde_json::from_str(&text).map_err(|error| damaged(error.to_string()))?;
        let files = manifest.files.iter().chain(description.texts.keys()).chain([&description.naming]);
        if let Some(name) =
            files.into_iter().find(|name| name.contains(['/', '\\', ':']) || name.starts_with('.'))
        {
            return Err(damaged(format!("`{name}` is not a plain file name")));
        }
        description.check_base(&base, executor)?;

        let mut checkpoint = Checkpoint {
            metadata: description.metadata,
            naming: Naming::of(&description.naming),
            ..Checkpoint::default()
        };
        let mut origin = Origin { folder: Some(folder.into()), ..Origin::default() };
        for file in manifest.files.iter().filter(|name| name.ends_with(EXTENSION)) {
            let (mut stored, its_origin) = Checkpoint::open(&folder.join(file))?;
            stored
                .tensors
                .iter_mut()
                .for_each(|(name, tensor)| tensor.checksum = manifest.crc32.get(name).copied());
            checkpoint.tensors.append(&mut stored.tensors);
            checkpoint.group_records.extend(stored.group_records);
            origin.files.extend(its_origin.files);
        }
        if !checkpoint.tensors.keys().eq(manifest.crc32.keys()) {
            return Err(damaged("its files do not hold the tensors that its manifest lists".into()));
        }
        for (name, (dtype, shape, extents)) in description.rearranged {
            let part = |(name, offset, len): &Extent| {
                base.tensors
                    .get(name)
                    .filter(|whole| offset.checked_add(*len).is_some_and(|end| end <= whole.spec.bytes()))
                    .map(|whole| whole.bytes(*offset..offset + len))
            };
            let parts = extents.iter().map(part).collect::<Option<Vec<_>>>().filter(|parts| {
                data_size(dtype, &shape) == Some(parts.iter().map(|part| part.spec.bytes()).sum())
            });
            let tensor = Tensor::joined(
                Spec { dtype, shape },
                parts.ok_or_else(|| damaged(format!("`{name}` does not fit the base")))?,
            );
            checkpoint.tensors.insert(name, tensor);
        }
        for (name, tensor) in base.tensors.into_iter().filter(|(name, _)| !description.removed.contains(name))
        {
            manifest.crc32.insert(name.clone(), description.base[&name].2);
            checkpoint.tensors.insert(name, tensor);
        }

        checkpoint.side_files =
            base.side_files.into_iter().filter(|(name, _)| description.copies.contains_key(name)).collect();
        checkpoint.rewritten = description.texts;
        if let Some(text) = checkpoint.rewritten.get(Config::FILE) {
            checkpoint.config = Config::parse(text).map_err(|fault| damaged(fault.to_string()))?;
        }
        if let Some(text) = checkpoint.rewritten.get(quanto_map::FILE) {
            checkpoint.quanto_map = serde_json::from_str(text).map_err(|error| damaged(error.to_string()))?;
            checkpoint
                .quanto_map
                .iter_mut()
                .for_each(|(module, entry)| entry.shape = manifest.shapes.get(module).cloned());
        }
        manifest.recipe.as_object_mut().map(|recipe| recipe.shift_remove("overlay"));
        origin.manifest = Some(manifest);
        Ok(Applied { checkpoint, origin, loaders: description.loaders })
    }

    /// The plan that the direct run had, or the same in shards of another size.
    pub fn plan(
        &self,
        destination: &Destination,
        max_shard_bytes: Option<u64>,
        notes: &mut Notes,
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
        let mut plan = Plan::new(checkpoint, destination, size, recipe, notes)?;
        (plan.manifest.layouts, plan.loaders) = (manifest.layouts, self.loaders.clone());
        Ok(plan)
    }
}

impl Description {
    fn check_base(&self, base: &Checkpoint, executor: Option<Executor>) -> Result<()> {
        let refuse = |what, names: Vec<&String>| {
            if names.is_empty() {
                Ok(())
            } else {
                Err(Error::rejected(OverlayError::OtherBase { what, names: names::fold(names) }))
            }
        };
        let spec_of =
            |name: &String| self.base.get(name).map(|(dtype, shape, _)| Spec::new(*dtype, shape.clone()));
        let differs =
            |name: &&String| base.tensors.get(*name).map(|tensor| tensor.spec.clone()) != spec_of(name);
        refuse(
            "tensors are missing, extra or of another shape",
            self.base.keys().chain(base.tensors.keys()).filter(differs).collect(),
        )?;
        let is_other = |(name, sum): &(&String, &Checksum)| {
            base.side_files.get(*name).and_then(|path| checksum_of_file(path).ok()) != Some(**sum)
        };
        refuse(
            "side files are missing or differ",
            self.copies.iter().filter(is_other).map(|(name, _)| name).collect(),
        )?;

        let tensors: Vec<(&String, &Tensor)> = base.tensors.iter().collect();
        let sums = executor.map(|executor| checksums(&tensors, executor)).transpose()?.unwrap_or_default();
        refuse(
            "tensors have other values",
            tensors
                .iter()
                .zip(sums)
                .filter(|((name, _), sum)| self.base[*name].2 != *sum)
                .map(|((name, _), _)| *name)
                .collect(),
        )
    }
}
