//! What `.metadata` says: the entries of the state dict, their shards, and where each shard is stored.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use safetensors::Dtype;

use super::instance::{Instance, name};
use super::tiling::Region;
use crate::error::{DcpFault, ShardFault, clipped};
use crate::limits::{NESTING, TENSORS};
use crate::torch::{self, Id, Object, Pickle};

/// The attributes of a `_StorageInfo`. Any other might change what the bytes mean.
const STORAGE_ATTRIBUTES: [&str; 4] = ["relative_path", "offset", "length", "transform_descriptors"];

pub(super) struct Metadata<'a> {
    pickle: &'a Pickle,
    pub entries: Vec<Entry<'a>>,
    /// Every file that is named, with the size that it must have at least.
    pub files: BTreeMap<&'a str, u64>,
    /// Each shard's `MetadataIndex` and `_StorageInfo`, by the key of its entry. Most are the optimiser's, and stay unread.
    storage: HashMap<&'a str, Vec<(Id, Id)>>,
    /// How many more shards may be listed. A pickle can name one long list of shards for every tensor.
    shards_left: usize,
}

/// One value of the state dict that was saved.
pub(super) struct Entry<'a> {
    /// The keys that lead to the value, joined by dots.
    pub key: &'a str,
    /// Those keys one by one, such as `["model", "lm_head.weight"]`. Never empty.
    pub path: Vec<String>,
    /// Absent for a value that was pickled whole, such as a step count.
    pub tensor: Option<Instance<'a>>,
}

/// A tensor as `.metadata` describes it. Its shape is PyTorch's, which counts FP4 values in pairs.
pub(super) struct ShardedTensor<'a> {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Empty shards are left out.
    pub shards: Vec<Shard<'a>>,
}

pub(super) struct Shard<'a> {
    pub region: Region,
    pub file: &'a str,
    /// Where the shard's archive lies in the file.
    pub bytes: Range<u64>,
}

fn malformed(what: &str) -> DcpFault {
    DcpFault::Damaged(format!("its `{}` is missing or malformed", clipped(what)))
}

impl<'a> Metadata<'a> {
    pub fn read(pickle: &'a Pickle) -> Result<Metadata<'a>, DcpFault> {
        let root = Instance::read(pickle, pickle.root).ok_or_else(|| malformed("Metadata"))?;
        if let Some(version) = root.name("version").filter(|version| version.split('.').next() != Some("1")) {
            return Err(DcpFault::Version(clipped(version)));
        }
        let dict = |attribute| {
            root.get(attribute).and_then(|id| pickle.dict(id)).ok_or_else(|| malformed(attribute))
        };
        let values = dict("state_dict_metadata")?;
        TENSORS.check(values.len()).map_err(|limit| DcpFault::Damaged(format!("it lists {limit}")))?;
        // A planner that does not flatten the state dict records no paths.
        let paths = dict("planner_data").unwrap_or_default().iter();
        let paths: HashMap<&str, Id> =
            paths.filter_map(|[key, path]| Some((name(pickle, *key)?, *path))).collect();

        let mut metadata = Metadata {
            pickle,
            entries: Vec::new(),
            files: BTreeMap::new(),
            storage: HashMap::new(),
            shards_left: pickle.objects.ids().len(),
        };
        for [key, value] in values {
            let key = name(pickle, *key).ok_or_else(|| malformed("state_dict_metadata"))?;
            let path = paths.get(key).and_then(|path| read_path(pickle, *path, key));
            let value = Instance::read(pickle, *value).ok_or_else(|| malformed(key))?;
            let tensor = match value.class {
                "TensorStorageMetadata" => Some(value),
                "BytesStorageMetadata" => None,
                other => return Err(DcpFault::tensor(key, ShardFault::UnknownStorage(clipped(other)))),
            };
            metadata.entries.push(Entry { key, path: path.unwrap_or_else(|| vec![key.to_owned()]), tensor });
        }
        for [index, info] in dict("storage_data")? {
            metadata.add_storage(*index, *info).ok_or_else(|| malformed("storage_data"))?;
        }
        Ok(metadata)
    }

    /// Records one item of `storage_data`. Its `info` is judged only once its tensor is wanted.
    fn add_storage(&mut self, index: Id, info: Id) -> Option<()> {
        let key = Instance::read(self.pickle, index)?.name("fqn")?;
        self.storage.entry(key).or_default().push((index, info));
        if let Some((file, bytes)) = Instance::read(self.pickle, info).and_then(read_place) {
            let size = self.files.entry(file).or_default();
            *size = bytes.end.max(*size);
        }
        Some(())
    }

    /// Reads the description of `tensor`, which the entry `key` holds.
    pub fn describe(&mut self, key: &'a str, tensor: Instance<'a>) -> Result<ShardedTensor<'a>, DcpFault> {
        let pickle = self.pickle;
        let refuse = |problem| DcpFault::tensor(key, problem);
        let damaged = || malformed(key);
        let dtype_name = read_dtype(pickle, tensor).ok_or_else(damaged)?;
        let dtype = torch::dtype(dtype_name).ok_or_else(|| refuse(ShardFault::Dtype(clipped(dtype_name))))?;
        let shape = tensor.sides("size").ok_or_else(damaged)?;
        let chunks = tensor.get("chunks").and_then(|id| pickle.list(id)).ok_or_else(damaged)?;
        self.shards_left = self.shards_left.checked_sub(chunks.len()).ok_or_else(damaged)?;

        let stored = self.stored_shards(key);
        let mut shards = Vec::with_capacity(chunks.len());
        for chunk in chunks {
            let region = read_region(pickle, *chunk, shape.len()).ok_or_else(damaged)?;
            if !region.shape.contains(&0) {
                shards.push(self.locate(&stored, region).map_err(refuse)?);
            }
        }
        Ok(ShardedTensor { dtype, shape, shards })
    }

    /// The `_StorageInfo` of each shard of the entry `key`, by the shard's first index.
    fn stored_shards(&self, key: &str) -> HashMap<Vec<usize>, Id> {
        let start = |index| Instance::read(self.pickle, index)?.sides("offset");
        let listed = self.storage.get(key).into_iter().flatten();
        listed.filter_map(|(index, info)| Some((start(*index)?, *info))).collect()
    }

    fn locate(&self, stored: &HashMap<Vec<usize>, Id>, region: Region) -> Result<Shard<'a>, ShardFault> {
        let unknown = |what: &str| ShardFault::UnknownStorage(clipped(what));
        let Some(info) = stored.get(&region.start) else {
            return Err(ShardFault::Missing(region.start));
        };
        let info = Instance::read(self.pickle, *info).ok_or_else(|| unknown("storage_data"))?;
        if info.class != "_StorageInfo" {
            return Err(unknown(info.class));
        }
        if let Some((other, _)) = info.attributes().find(|(name, _)| !STORAGE_ATTRIBUTES.contains(name)) {
            return Err(unknown(other));
        }
        if let Some(transforms) = info.get("transform_descriptors") {
            match self.pickle.objects.get(transforms) {
                Object::Other | Object::List([]) => {}
                Object::List(listed) => {
                    return Err(ShardFault::Transform(clipped(self.pickle.text(listed[0]).unwrap_or("?"))));
                }
                _ => return Err(unknown("transform_descriptors")),
            }
        }
        let (file, bytes) = read_place(info).ok_or_else(|| unknown(info.class))?;
        Ok(Shard { region, file, bytes })
    }
}

/// The keys and list indices that lead to the entry `key`; `None` if they do not spell it.
fn read_path(pickle: &Pickle, id: Id, key: &str) -> Option<Vec<String>> {
    let steps = pickle.list(id).filter(|steps| !steps.is_empty() && NESTING.check(steps.len()).is_ok())?;
    let step =
        |id: &Id| name(pickle, *id).map(str::to_owned).or_else(|| Some(pickle.count(*id)?.to_string()));
    let path: Vec<String> = steps.iter().map(step).collect::<Option<_>>()?;
    (path.join(".") == key).then_some(path)
}

/// The state of a `TensorProperties` is a tuple that begins with the dtype, or else its attributes.
fn read_dtype<'a>(pickle: &'a Pickle, tensor: Instance<'a>) -> Option<&'a str> {
    let properties = Instance::read(pickle, tensor.get("properties")?)?;
    let dtype = properties.get("dtype").or_else(|| pickle.list(properties.state?)?.first().copied())?;
    pickle.global(dtype)
}

fn read_region(pickle: &Pickle, id: Id, rank: usize) -> Option<Region> {
    let chunk = Instance::read(pickle, id)?;
    let region = Region { start: chunk.sides("offsets")?, shape: chunk.sides("sizes")? };
    (region.start.len() == rank && region.shape.len() == rank).then_some(region)
}

fn read_place(info: Instance<'_>) -> Option<(&str, Range<u64>)> {
    let start = info.count("offset")?;
    Some((info.name("relative_path")?, start..start.checked_add(info.count("length")?)?))
}
