//! The output files, and what goes in each.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ckptforge_store::header::Metadata;
use ckptforge_store::{Config, Container, Destination, FileNumber, TensorName, rank_file};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::manifest::Manifest;
use crate::names;
use crate::packer::Packer;
use crate::sharding::{self, Shard, Sharding};
use crate::side_file::SideFile;
use crate::spec::Spec;
use crate::stored::{StoredWeights, Unit};

/// What is to be written: a checkpoint, and what the plan and the manifest must know about it.
#[derive(Clone, Default)]
pub struct Contents {
    /// Everything but the tensors of `weights`.
    pub checkpoint: Checkpoint,
    /// The weights that take several tensors.
    pub weights: StoredWeights,
    /// The shapes of the weights whose stored tensors do not reveal the shape, by module.
    pub shapes: BTreeMap<String, Vec<usize>>,
    pub sharding: Sharding,
    pub container: Container,
    /// For a single file, the texts that go beside it, by their file names.
    pub beside: BTreeMap<String, String>,
    /// Which loaders open the output.
    pub loaders: String,
}

/// Everything about an output that can be known without reading tensor data.
pub struct Plan {
    pub(crate) shards: Vec<Shard>,
    pub container: Container,
    pub(crate) metadata: Metadata,
    /// The index's name, if there is more than one shard.
    pub(crate) index: Option<String>,
    pub(crate) texts: BTreeMap<String, String>,
    pub(crate) binaries: BTreeMap<String, Vec<u8>>,
    pub(crate) copies: BTreeMap<String, PathBuf>,
    /// The manifest, without the files and checksums that the commit adds.
    pub(crate) manifest: Manifest,
    /// Whether the output is no folder. It is one file then, or the splits that stand for one.
    pub(crate) is_single_file: bool,
    /// The checkpoints in the output's subfolders. If there are any, `shards` has their files in this order, and no others.
    pub(crate) nested: Vec<Nested>,
    /// Which loaders open the output.
    pub loaders: String,
}

/// A checkpoint in a subfolder of the output, with an index and a manifest of its own.
pub(crate) struct Nested {
    /// The subfolder's name, and a slash.
    pub prefix: String,
    pub metadata: Metadata,
    pub outline: Outline,
}

/// What the commit needs from a plan. It is recorded, so that `finish` does not need the source.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Outline {
    pub shards: Vec<String>,
    pub index: Option<String>,
    /// A folder's manifest, without the checksums that the commit adds. `None` for a single file.
    pub manifest: Option<Manifest>,
    /// The outlines of the subfolders, each after its prefix. The names in one count from its subfolder.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nested: Vec<(String, Outline)>,
}

/// A tensor that a plan will write.
pub struct PlannedTensor {
    pub name: String,
    pub spec: Spec,
    /// Whether the shape is only likely, because a scan will decide it.
    pub is_estimate: bool,
}

impl Plan {
    /// Plans the writing of `contents`, which `recipe` made, in shards of `max_shard_bytes` of data.
    pub fn new(
        contents: Contents,
        destination: &Destination,
        max_shard_bytes: u64,
        recipe: Value,
    ) -> Result<Plan> {
        let Contents { mut checkpoint, weights, shapes, sharding, container, beside, loaders } = contents;
        let stem = destination.file_stem();
        let mut plan = Plan {
            shards: Vec::new(),
            container,
            metadata: std::mem::take(&mut checkpoint.metadata),
            index: None,
            texts: BTreeMap::new(),
            binaries: BTreeMap::new(),
            copies: BTreeMap::new(),
            manifest: Manifest {
                layouts: layouts(&weights, &checkpoint.packers),
                shapes,
                ..Manifest::new(recipe)
            },
            is_single_file: stem.is_some(),
            nested: Vec::new(),
            loaders,
        };
        for (name, text) in beside {
            if destination.needs_beside(&name, &text)? {
                plan.texts.insert(name, text);
            }
        }
        if stem.is_none() {
            plan.add_side_files(&mut checkpoint);
        }

        let Checkpoint { tensors, packers, naming, .. } = checkpoint;
        let units = sharding::units(tensors, weights);
        plan.shards = match sharding {
            Sharding::BySize => {
                let is_one_file = stem.is_some() && !plan.container.has_splits();
                sharding::by_size(units, packers, if is_one_file { u64::MAX } else { max_shard_bytes })
            }
            Sharding::AsSource(files) => sharding::as_source(units, &files, stem.is_some()),
            Sharding::Ranks(ranks) => {
                let count = ranks.len();
                let shard = |(rank, tensors)| Shard { name: rank_file(rank, count), ..Shard::of(tensors) };
                return Ok(Plan { shards: ranks.into_iter().enumerate().map(shard).collect(), ..plan });
            }
        };
        let count = plan.shards.len();
        for (index, shard) in plan.shards.iter_mut().enumerate() {
            shard.number = FileNumber { index, count };
            shard.name = plan.container.file_name(destination, &naming, shard.number);
        }
        plan.index = (count > 1 && stem.is_none()).then(|| naming.index());
        Ok(plan)
    }

    /// Plans one folder that has each of `plans` in the subfolder of its name, and `side_files` beside them. It is
    /// written, resumed and committed as one output.
    pub fn nest(plans: Vec<(String, Plan)>, side_files: BTreeMap<String, SideFile>, recipe: Value) -> Plan {
        let mut whole = Plan {
            shards: Vec::new(),
            container: Container::Safetensors,
            metadata: Metadata::new(),
            index: None,
            texts: BTreeMap::new(),
            binaries: BTreeMap::new(),
            copies: BTreeMap::new(),
            manifest: Manifest::new(recipe),
            is_single_file: false,
            nested: Vec::new(),
            loaders: String::new(),
        };
        whole.add_side_files(&mut Checkpoint { side_files, ..Checkpoint::default() });
        for (folder, plan) in plans {
            let prefix = format!("{folder}/");
            let outline = plan.outline();
            let within = |name: String| format!("{prefix}{name}");
            whole
                .shards
                .extend(plan.shards.into_iter().map(|shard| Shard { name: within(shard.name), ..shard }));
            whole.texts.extend(plan.texts.into_iter().map(|(name, text)| (within(name), text)));
            whole.binaries.extend(plan.binaries.into_iter().map(|(name, bytes)| (within(name), bytes)));
            whole.copies.extend(plan.copies.into_iter().map(|(name, path)| (within(name), path)));
            whole.nested.push(Nested { prefix, metadata: plan.metadata, outline });
        }
        whole
    }

    pub(crate) fn outline(&self) -> Outline {
        let files = self.files().into_iter().filter(|name| name != Manifest::FILE).collect();
        Outline {
            shards: self.shards.iter().map(|shard| shard.name.clone()).collect(),
            index: self.index.clone(),
            manifest: (!self.is_single_file).then(|| Manifest { files, ..self.manifest.clone() }),
            nested: self
                .nested
                .iter()
                .map(|nested| (nested.prefix.clone(), nested.outline.clone()))
                .collect(),
        }
    }

    /// The metadata for the header of `shard`.
    pub(crate) fn metadata_of(&self, shard: &Shard) -> &Metadata {
        let nested = self.nested.iter().find(|nested| shard.name.starts_with(&nested.prefix));
        nested.map_or(&self.metadata, |nested| &nested.metadata)
    }

    fn add_side_files(&mut self, checkpoint: &mut Checkpoint) {
        if let Some(text) = checkpoint.config.render() {
            self.texts.insert(Config::FILE.into(), text);
        }
        for (name, file) in std::mem::take(&mut checkpoint.side_files) {
            match file {
                SideFile::Copied(path) => {
                    self.copies.insert(name, path);
                }
                SideFile::Text(text) => {
                    self.texts.insert(name, text);
                }
                SideFile::Bytes(bytes) => {
                    self.binaries.insert(name, bytes);
                }
            }
        }
    }

    pub(crate) fn side_file_names(&self) -> impl Iterator<Item = &String> {
        self.texts.keys().chain(self.binaries.keys()).chain(self.copies.keys())
    }

    /// Every tensor that will be written. The name of one in a subfolder starts with that, as in `a/b.weight`.
    pub fn tensors(&self) -> impl Iterator<Item = PlannedTensor> {
        fn by_name(unit: &Unit) -> impl Iterator<Item = (TensorName<'_>, &Spec)> {
            let pieces = unit.pieces_by_name().iter().map(|piece| unit.piece(*piece));
            pieces.map(|(name, tensor)| (name, &tensor.spec))
        }
        self.shards.iter().flat_map(|shard| {
            let folder = &shard.name[..shard.name.rfind('/').map_or(0, |slash| slash + 1)];
            let planned = move |name: TensorName, spec: &Spec, is_estimate| PlannedTensor {
                name: [folder, name.stem, name.ending].concat(),
                spec: spec.clone(),
                is_estimate,
            };
            let plain = shard.units.iter().flat_map(by_name);
            let fixed = shard.packers.iter().flat_map(|packer| packer.fixed_outputs());
            let scanned = shard.packers.iter().flat_map(|packer| packer.scanned_outputs());
            plain
                .map(move |(name, spec)| planned(name, spec, false))
                .chain(fixed.map(move |(name, spec)| planned(name.as_str().into(), &spec, false)))
                .chain(scanned.map(move |output| planned(output.name.as_str().into(), &output.likely, true)))
        })
    }

    /// The names of all files that will be written.
    pub fn files(&self) -> Vec<String> {
        let weights = self.shards.iter().map(|shard| &shard.name).chain(&self.index);
        let manifest = (!self.is_single_file).then(|| Manifest::FILE.to_owned());
        let nested = self.nested.iter().flat_map(|nested| nested.outline.added_files(&nested.prefix));
        weights.chain(self.side_file_names()).cloned().chain(nested).chain(manifest).collect()
    }
}

impl Outline {
    /// The index and the manifest, which the commit adds, after `prefix`.
    pub fn added_files(&self, prefix: &str) -> Vec<String> {
        let manifest = self.manifest.as_ref().map(|_| Manifest::FILE);
        self.index.as_deref().into_iter().chain(manifest).map(|name| format!("{prefix}{name}")).collect()
    }
}

/// The modules and packed groups of each layout, folded.
fn layouts(weights: &StoredWeights, packers: &[Arc<dyn Packer>]) -> BTreeMap<String, Vec<String>> {
    let weights = weights.iter().map(|weight| (weight.layout(), names::module_of(&weight.name)));
    let groups = packers.iter().map(|packer| (packer.layout(), packer.name()));
    let mut layouts: BTreeMap<&str, names::Folding> = BTreeMap::new();
    for (layout, name) in weights.chain(groups) {
        layouts.entry(layout).or_default().add(name, 0);
    }
    layouts.into_iter().map(|(layout, names)| (layout.into(), names.names())).collect()
}
