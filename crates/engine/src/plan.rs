//! The output files, and what goes in each.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ckptforge_store::header::Metadata;
use ckptforge_store::{Config, Destination};
use serde_json::Value;

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::layout::{self, Quantised};
use crate::manifest::Manifest;
use crate::packer::Packer;
use crate::stage::Notes;
use crate::tensor::{Spec, Tensor};
use crate::{describe, loaders, names, quanto_map, tier};

/// Everything about an output that can be known without reading tensor data.
pub struct Plan {
    pub(crate) shards: Vec<Shard>,
    pub(crate) metadata: Metadata,
    /// The index's name, if there is more than one shard.
    pub(crate) index: Option<String>,
    pub(crate) texts: BTreeMap<String, String>,
    pub(crate) copies: BTreeMap<String, PathBuf>,
    /// Still without files and checksums.
    pub(crate) manifest: Manifest,
    pub(crate) is_single_file: bool,
    /// Which loaders open the output.
    pub loaders: String,
}

/// One weights file, or a part of one that must not be split.
#[derive(Clone, Default)]
pub(crate) struct Shard {
    pub name: String,
    pub tensors: Vec<(String, Tensor)>,
    pub packers: Vec<Arc<dyn Packer>>,
}

impl Shard {
    /// Every tensor, at the largest size that it can have.
    pub fn largest_specs(&self) -> impl Iterator<Item = (String, Spec)> {
        let scanned = self.packers.iter().flat_map(|packer| packer.scanned_outputs());
        self.fixed_specs().chain(scanned.map(|(name, largest, _)| (name, largest)))
    }

    pub fn fixed_specs(&self) -> impl Iterator<Item = (String, Spec)> {
        let plain = self.tensors.iter().map(|(name, tensor)| (name.clone(), tensor.spec.clone()));
        plain.chain(self.packers.iter().flat_map(|packer| packer.fixed_outputs()))
    }

    fn largest_size(&self) -> u64 {
        self.largest_specs().map(|(_, spec)| spec.bytes()).sum()
    }
}

impl Plan {
    /// Plans the writing of `checkpoint`, which `recipe` made, in shards of `max_shard_bytes` of data.
    pub fn new(
        mut checkpoint: Checkpoint,
        destination: &Destination,
        max_shard_bytes: u64,
        recipe: Value,
        notes: &mut Notes,
    ) -> Result<Plan> {
        let stem = destination.file_stem();
        let weights = layout::recognise(&checkpoint.tensors);
        describe::update_config(&mut checkpoint, &weights);
        let mut plan = Plan {
            shards: Vec::new(),
            metadata: std::mem::take(&mut checkpoint.metadata),
            index: None,
            texts: BTreeMap::new(),
            copies: BTreeMap::new(),
            manifest: Manifest {
                layouts: describe::layouts(&checkpoint, &weights),
                shapes: quanto_map::shapes(&checkpoint, &weights),
                ..Manifest::new(recipe)
            },
            is_single_file: stem.is_some(),
            loaders: loaders::loaders(&checkpoint, &weights, stem.is_some(), notes),
        };
        let map = quanto_map::render(&checkpoint, &weights);
        match stem {
            Some(stem) => plan.add_beside_single_file(destination, stem, map)?,
            None => plan.add_side_files(&checkpoint, map),
        }

        let naming = checkpoint.naming.clone();
        plan.shards =
            pack(units(checkpoint, weights), if stem.is_some() { u64::MAX } else { max_shard_bytes });
        let count = plan.shards.len();
        for (index, shard) in plan.shards.iter_mut().enumerate() {
            shard.name =
                stem.map_or_else(|| naming.shard(index, count), |stem| format!("{stem}.safetensors"));
        }
        plan.index = (count > 1).then(|| naming.index());
        Ok(plan)
    }

    fn add_beside_single_file(
        &mut self,
        destination: &Destination,
        stem: &str,
        quanto_map: Option<Value>,
    ) -> Result<()> {
        let Some(map) = quanto_map else { return Ok(()) };
        let (name, text) = (quanto_map::file_beside(stem), format!("{map:#}\n"));
        if destination.needs_beside(&name, &text)? {
            self.texts.insert(name, text);
        }
        self.metadata.insert(quanto_map::KEY.into(), quanto_map::to_base64(&map));
        Ok(())
    }

    fn add_side_files(&mut self, checkpoint: &Checkpoint, quanto_map: Option<Value>) {
        let texts = [
            (Config::FILE, checkpoint.config.render()),
            (quanto_map::FILE, quanto_map.map(|map| format!("{map:#}\n"))),
            (
                tier::FILE,
                checkpoint.tier.as_ref().map(|modules| tier::render_entries(&tier::entries(modules))),
            ),
        ];
        self.texts = texts.into_iter().filter_map(|(name, text)| Some((name.into(), text?))).collect();
        self.texts.extend(checkpoint.rewritten.clone());
        self.copies = checkpoint.side_files.clone();
        self.copies.retain(|name, _| !self.texts.contains_key(name));
    }

    /// Every tensor, and whether its shape is only an estimate.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Spec, bool)> {
        self.shards.iter().flat_map(|shard| {
            let scanned = shard.packers.iter().flat_map(|packer| packer.scanned_outputs());
            shard
                .fixed_specs()
                .map(|(name, spec)| (name, spec, false))
                .chain(scanned.map(|(name, _, likely)| (name, likely, true)))
        })
    }

    /// The names of all files that will be written.
    pub fn files(&self) -> Vec<String> {
        let weights = self.shards.iter().map(|shard| &shard.name).chain(&self.index);
        let manifest = (!self.is_single_file).then(|| Manifest::FILE.to_owned());
        weights.chain(self.texts.keys()).chain(self.copies.keys()).cloned().chain(manifest).collect()
    }
}

/// Each plain tensor, quantised weight and packed group, in the order of their names.
fn units(checkpoint: Checkpoint, weights: Vec<Quantised>) -> impl Iterator<Item = Shard> {
    let Checkpoint { mut tensors, packers, .. } = checkpoint;
    let mut units = Vec::with_capacity(tensors.len());
    for weight in weights {
        let parts = weight.tensor_names().filter_map(|name| tensors.remove_entry(name)).collect();
        units.push(Shard { name: weight.name, tensors: parts, ..Shard::default() });
    }
    units.extend(tensors.into_iter().map(|entry| Shard {
        name: entry.0.clone(),
        tensors: vec![entry],
        ..Shard::default()
    }));
    units.extend(packers.into_iter().map(|packer| Shard {
        name: packer.name().into(),
        packers: vec![packer],
        ..Shard::default()
    }));
    units.sort_by(|a, b| names::natural_order(&a.name, &b.name));
    units.into_iter()
}

/// Fills shards in order. A unit larger than the limit gets a shard of its own.
fn pack(units: impl Iterator<Item = Shard>, limit: u64) -> Vec<Shard> {
    let (mut full, mut open, mut filled) = (Vec::new(), Shard::default(), 0);
    for unit in units {
        let size = unit.largest_size();
        if filled > 0 && size > limit.saturating_sub(filled) {
            full.push(std::mem::take(&mut open));
            filled = 0;
        }
        filled += size;
        open.tensors.extend(unit.tensors);
        open.packers.extend(unit.packers);
    }
    full.push(open);
    full
}
