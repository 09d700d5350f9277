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
use crate::quanto_map::Listing;
use crate::stage::PlanContext;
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
    /// The bytes of the tensors whose size is known.
    pub fn fixed_bytes(&self) -> u64 {
        let packed = self.packers.iter().flat_map(|packer| packer.fixed_outputs());
        self.tensors
            .iter()
            .map(|(_, tensor)| tensor.spec.bytes())
            .chain(packed.map(|(_, spec)| spec.bytes()))
            .sum()
    }

    fn largest_size(&self) -> u64 {
        let scanned = self.packers.iter().flat_map(|packer| packer.scanned_outputs());
        self.fixed_bytes() + scanned.map(|(_, largest, _)| largest.bytes()).sum::<u64>()
    }
}

impl Plan {
    /// Plans the writing of `checkpoint`, which `recipe` made, in shards of `max_shard_bytes` of data.
    pub fn new(
        mut checkpoint: Checkpoint,
        destination: &Destination,
        max_shard_bytes: u64,
        recipe: Value,
        context: &mut PlanContext,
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
            loaders: loaders::loaders(&checkpoint, &weights, stem.is_some(), context),
        };
        let map = Listing::of(&checkpoint, &weights);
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
        quanto_map: Option<Listing>,
    ) -> Result<()> {
        let Some(map) = quanto_map else { return Ok(()) };
        let (name, text) = (quanto_map::file_beside(stem), map.to_text());
        if destination.needs_beside(&name, &text)? {
            self.texts.insert(name, text);
        }
        self.metadata.insert(quanto_map::KEY.into(), map.to_base64());
        Ok(())
    }

    fn add_side_files(&mut self, checkpoint: &Checkpoint, quanto_map: Option<Listing>) {
        let texts = [
            (Config::FILE, checkpoint.config.render()),
            (quanto_map::FILE, quanto_map.map(|map| map.to_text())),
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
            let plain = shard.tensors.iter().map(|(name, tensor)| (name.clone(), tensor.spec.clone()));
            plain
                .chain(shard.packers.iter().flat_map(|packer| packer.fixed_outputs()))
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

/// What is never split between files.
enum Unit {
    Plain(String),
    Weight(Quantised),
    Group(Arc<dyn Packer>),
}

impl Unit {
    fn name(&self) -> &str {
        match self {
            Unit::Plain(name) => name,
            Unit::Weight(weight) => &weight.name,
            Unit::Group(packer) => packer.name(),
        }
    }

    fn take_from(self, tensors: &mut BTreeMap<String, Tensor>) -> Shard {
        let names = match self {
            Unit::Plain(name) => vec![name],
            Unit::Weight(weight) => weight.tensor_names().collect(),
            Unit::Group(packer) => return Shard { packers: vec![packer], ..Shard::default() },
        };
        Shard {
            tensors: names.iter().filter_map(|name| tensors.remove_entry(name)).collect(),
            ..Shard::default()
        }
    }
}

/// Each plain tensor, quantised weight and packed group, in the order of their names.
fn units(checkpoint: Checkpoint, weights: Vec<Quantised>) -> impl Iterator<Item = Shard> {
    let Checkpoint { mut tensors, packers, .. } = checkpoint;
    let plain: Vec<String> =
        layout::plain(&tensors, &weights).into_iter().map(|(name, _)| name.clone()).collect();
    let mut units: Vec<Unit> = weights.into_iter().map(Unit::Weight).collect();
    units.extend(plain.into_iter().map(Unit::Plain).chain(packers.into_iter().map(Unit::Group)));
    units.sort_by(|a, b| names::natural_order(a.name(), b.name()));
    units.into_iter().map(move |unit| unit.take_from(&mut tensors))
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
