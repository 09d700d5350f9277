//! Which tensors go into which weights file.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use ckptforge_store::{FileNumber, InputFile};

use crate::names;
use crate::packer::Packer;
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

/// The contents of one weights file, or of a [`Unit`] on its way into one.
#[derive(Clone, Default)]
pub(crate) struct Shard {
    pub name: String,
    pub number: FileNumber,
    pub tensors: Vec<(String, Tensor)>,
    pub packers: Vec<Arc<dyn Packer>>,
    /// Whether the tensors are written in this order, and cloned from the source where they can be.
    pub keeps_order: bool,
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
        self.fixed_bytes() + scanned.map(|output| output.largest.bytes()).sum::<u64>()
    }
}

/// The tensors of one weight, which a loader expects in one file.
#[derive(Clone)]
pub struct StoredWeight {
    pub name: String,
    /// The name under which the manifest lists the weight.
    pub layout: &'static str,
    pub tensors: Vec<(String, Tensor)>,
}

/// Tensors that must go into the same file.
enum Unit {
    Tensor(String, Tensor),
    Weight(String, Vec<(String, Tensor)>),
    Group(Arc<dyn Packer>),
}

impl Unit {
    fn name(&self) -> &str {
        match self {
            Unit::Tensor(name, _) | Unit::Weight(name, _) => name,
            Unit::Group(packer) => packer.name(),
        }
    }

    fn into_shard(self) -> Shard {
        match self {
            Unit::Tensor(name, tensor) => Shard { tensors: vec![(name, tensor)], ..Shard::default() },
            Unit::Weight(_, tensors) => Shard { tensors, ..Shard::default() },
            Unit::Group(packer) => Shard { packers: vec![packer], ..Shard::default() },
        }
    }
}

/// Each lone tensor, weight and packed group, in the order of their names.
pub(crate) fn units(
    tensors: BTreeMap<String, Tensor>,
    weights: Vec<StoredWeight>,
    packers: Vec<Arc<dyn Packer>>,
) -> impl Iterator<Item = Shard> {
    let mut units = Vec::with_capacity(weights.len() + tensors.len() + packers.len());
    units.extend(weights.into_iter().map(|weight| Unit::Weight(weight.name, weight.tensors)));
    units.extend(tensors.into_iter().map(|(name, tensor)| Unit::Tensor(name, tensor)));
    units.extend(packers.into_iter().map(Unit::Group));
    units.sort_by(|a, b| names::natural_order(a.name(), b.name()));
    units.into_iter().map(Unit::into_shard)
}

/// Fills shards in order. A unit larger than the limit gets a shard of its own.
pub(crate) fn by_size(units: impl Iterator<Item = Shard>, limit: u64) -> Vec<Shard> {
    let mut full = Vec::new();
    let mut open = Shard::default();
    let mut filled = 0;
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

/// A shard for each of `files` that has tensors left, or a single one for all. Each keeps its source's order.
pub(crate) fn as_source(
    units: impl Iterator<Item = Shard>,
    files: &[PathBuf],
    is_single: bool,
) -> Vec<Shard> {
    let numbers: HashMap<_, usize> = files.iter().map(PathBuf::as_path).zip(0..).collect();
    let place = |tensor: &Tensor| {
        first_source(tensor)
            .and_then(|(file, offset)| Some((*numbers.get(file.path())?, offset)))
            .unwrap_or_default()
    };
    let mut tensors: Vec<(String, Tensor)> = units.flat_map(|unit| unit.tensors).collect();
    // An empty tensor has the offset of the one after it.
    tensors.sort_by_cached_key(|(_, tensor)| (place(tensor), tensor.spec.bytes() > 0));
    let mut by_file: BTreeMap<usize, Vec<(String, Tensor)>> = BTreeMap::new();
    for (name, tensor) in tensors {
        let number = if is_single { 0 } else { place(&tensor).0 };
        by_file.entry(number).or_default().push((name, tensor));
    }
    let shard = |tensors: Vec<_>| Shard { keeps_order: is_aligned(&tensors), tensors, ..Shard::default() };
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
