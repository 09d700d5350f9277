//! Which tensors go into which weights file.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use ckptforge_store::{FileNumber, InputFile, TensorName};

use crate::names;
use crate::packer::Packer;
use crate::stored::{StoredWeights, Unit};
use crate::tensor::{Data, Tensor};

/// How a checkpoint is divided among files.
#[derive(Clone, Default)]
pub enum Sharding {
    /// In the order of their names, up to a size.
    #[default]
    BySize,
    /// As in the source, whose files these are, so that the data can be cloned.
    AsSource(Vec<PathBuf>),
    /// A file for each tensor-parallel rank, with these tensors in place of the checkpoint's.
    Ranks(Vec<Vec<(String, Tensor)>>),
}

/// The contents of one weights file.
#[derive(Clone, Default)]
pub(crate) struct Shard {
    pub name: String,
    pub number: FileNumber,
    pub units: Vec<Unit>,
    pub packers: Vec<Arc<dyn Packer>>,
    /// Whether the tensors are written in this order, and cloned from the source where they can be.
    pub keeps_order: bool,
}

impl Shard {
    pub fn of(tensors: Vec<(String, Tensor)>) -> Shard {
        Shard { units: tensors.into_iter().map(Unit::from).collect(), ..Shard::default() }
    }

    pub fn tensors(&self) -> impl Iterator<Item = (TensorName<'_>, &Tensor)> + Clone {
        self.units.iter().flat_map(Unit::tensors)
    }

    pub fn retain(&mut self, mut keeps: impl FnMut(&String, &Tensor) -> bool) {
        let tensors = std::mem::take(&mut self.units).into_iter().flat_map(Unit::split);
        self.units = tensors.filter(|(name, tensor)| keeps(name, tensor)).map(Unit::from).collect();
    }

    /// The bytes of the tensors whose size is known.
    pub fn fixed_bytes(&self) -> u64 {
        let packed = self.packers.iter().flat_map(|packer| packer.fixed_outputs());
        self.tensors()
            .map(|(_, tensor)| tensor.spec.bytes())
            .chain(packed.map(|(_, spec)| spec.bytes()))
            .sum()
    }
}

fn largest_size(packer: &dyn Packer) -> u64 {
    let fixed = packer.fixed_outputs().into_iter().map(|(_, spec)| spec);
    let scanned = packer.scanned_outputs().into_iter().map(|output| output.largest);
    fixed.chain(scanned).map(|spec| spec.bytes()).sum()
}

/// Each lone tensor and weight, in the order of their names.
pub(crate) fn units(tensors: BTreeMap<String, Tensor>, weights: StoredWeights) -> Vec<Unit> {
    let mut units = Vec::with_capacity(weights.iter().len() + tensors.len());
    units.extend(weights.into_vec().into_iter().map(Unit::Weight));
    units.extend(tensors.into_iter().map(Unit::from));
    let is_lone = |unit: &Unit| matches!(unit, Unit::Tensor(..));
    units.sort_unstable_by(|a, b| {
        names::natural_order(a.name(), b.name()).then_with(|| is_lone(a).cmp(&is_lone(b)))
    });
    units
}

/// Fills shards with `units` and `packers`, in the order of their names. One that is larger than the limit gets a
/// shard of its own.
pub(crate) fn by_size(mut units: Vec<Unit>, mut packers: Vec<Arc<dyn Packer>>, limit: u64) -> Vec<Shard> {
    packers.sort_by(|a, b| names::natural_order(a.name(), b.name()));
    // The first unit and the first packer of each shard.
    let mut starts = vec![(0, 0)];
    let mut next_unit = 0;
    let mut next_packer = 0;
    let mut filled = 0;
    loop {
        let start = (next_unit, next_packer);
        let packer = packers.get(next_packer);
        let is_next = |unit: &&Unit| {
            packer.is_none_or(|packer| names::natural_order(unit.name(), packer.name()).is_le())
        };
        let size = if let Some(unit) = units.get(next_unit).filter(is_next) {
            next_unit += 1;
            unit.tensors().map(|(_, tensor)| tensor.spec.bytes()).sum()
        } else if let Some(packer) = packer {
            next_packer += 1;
            largest_size(&**packer)
        } else {
            break;
        };
        if filled > 0 && size > limit.saturating_sub(filled) {
            starts.push(start);
            filled = 0;
        }
        filled += size;
    }
    // The shards are cut off from the end, so that no second copy of the whole list is ever held.
    let cut_off = |(unit, packer)| {
        let own = if unit == 0 { std::mem::take(&mut units) } else { units.split_off(unit) };
        units.shrink_to_fit();
        Shard { units: own, packers: packers.split_off(packer), ..Shard::default() }
    };
    let mut shards: Vec<Shard> = starts.into_iter().rev().map(cut_off).collect();
    shards.reverse();
    shards
}

/// A shard for each of `files` that has tensors left, or a single one for all. Each keeps its source's order.
pub(crate) fn as_source(units: Vec<Unit>, files: &[PathBuf], is_single: bool) -> Vec<Shard> {
    let numbers: HashMap<_, usize> = files.iter().map(PathBuf::as_path).zip(0..).collect();
    let place = |tensor: &Tensor| {
        first_source(tensor)
            .and_then(|(file, offset)| Some((*numbers.get(file.path())?, offset)))
            .unwrap_or_default()
    };
    let mut tensors: Vec<(String, Tensor)> = units.into_iter().flat_map(Unit::split).collect();
    // An empty tensor has the offset of the one after it.
    tensors.sort_by_cached_key(|(_, tensor)| (place(tensor), tensor.spec.bytes() > 0));
    let mut by_file: BTreeMap<usize, Vec<(String, Tensor)>> = BTreeMap::new();
    for (name, tensor) in tensors {
        let number = if is_single { 0 } else { place(&tensor).0 };
        by_file.entry(number).or_default().push((name, tensor));
    }
    let shard = |tensors: Vec<_>| Shard { keeps_order: is_aligned(&tensors), ..Shard::of(tensors) };
    by_file.into_values().map(shard).collect()
}

/// The file and the offset from which `tensor` takes its first bytes.
fn first_source(tensor: &Tensor) -> Option<(&InputFile, u64)> {
    match &tensor.data {
        Data::Stored { file, offset } => Some((file, *offset)),
        Data::Inline(_) => None,
        Data::Slice { whole, .. } => first_source(whole),
        Data::Joined(pieces) => first_source(&pieces.first()?.1),
        Data::Computed { computation, .. } => first_source(computation.inputs.first()?.tensor()),
    }
}

/// Whether each tensor would start at a multiple of its element's size, which loaders that map a file need.
fn is_aligned(tensors: &[(String, Tensor)]) -> bool {
    let mut offset = 0u64;
    tensors.iter().all(|(_, Tensor { spec, .. })| {
        let is_aligned = spec.bytes() == 0 || offset.is_multiple_of(spec.dtype.bitsize().div_ceil(8) as u64);
        offset += spec.bytes();
        is_aligned
    })
}
