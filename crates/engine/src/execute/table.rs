//! The slots of one output file, and their order in it.
//!
//! Fixed-size tensors come first, widest dtype first, so that all are aligned; scanned ones follow.
//! They are not sorted in a file that keeps its source's order, or in a container that pads them.

use std::collections::BTreeSet;

use ckptforge_store::Dtype;

use super::listing::Listing;
use super::records::Records;
use super::slot::{Filling, Slot};
use crate::checksum::Checksum;
use crate::sharding::Shard;
use crate::spec::Spec;

pub(super) struct Table<'a> {
    /// The shard's tensors in the order of the work, then the fixed outputs of its packers, then scanned ones.
    pub listing: Listing<'a>,
    fillings: Vec<Filling>,
    /// The tensors' numbers, in the order of their offsets.
    order: Vec<u32>,
    /// The offset at which the last tensor ends.
    pub end: u64,
}

/// A tensor that follows the fixed-size ones.
pub(super) struct Scanned {
    pub name: String,
    pub spec: Spec,
    filling: Filling,
}

impl Scanned {
    /// Places a tensor at `end`, and moves `end` past it.
    pub fn place(name: String, spec: Spec, end: &mut u64) -> Scanned {
        Scanned { name, filling: Filling::place(&spec, end), spec }
    }

    pub fn slot(&self) -> Slot<'_> {
        Slot { name: self.name.as_str().into(), spec: &self.spec, filling: &self.filling }
    }
}

impl<'a> Table<'a> {
    /// Places the tensors whose size is known before any scan.
    pub fn of(shard: &'a Shard, alignment: u64) -> Table<'a> {
        let is_sorted = !shard.keeps_order && alignment == 1;
        // Work that follows the file's order fills each dtype's part of it from front to back.
        let mut listing =
            if is_sorted { Listing::by_name(&shard.units) } else { Listing::in_order(&shard.units) };
        for (name, spec) in shard.packers.iter().flat_map(|packer| packer.fixed_outputs()) {
            listing.push(name, spec);
        }
        let order = if is_sorted { by_dtype_and_name(&listing) } else { (0..listing.len() as u32).collect() };
        let mut fillings = Vec::from_iter((0..listing.len()).map(|_| Filling::at(0)));
        let mut end = 0;
        for number in &order {
            fillings[*number as usize] = Filling::place(listing.get(*number as usize).1, &mut end);
            end = end.next_multiple_of(alignment);
        }
        Table { listing, fillings, order, end }
    }

    /// Adds a tensor that was placed at the table's end.
    pub fn push(&mut self, Scanned { name, spec, filling }: Scanned) {
        self.end += spec.bytes();
        self.order.push(self.listing.len() as u32);
        self.listing.push(name, spec);
        self.fillings.push(filling);
    }

    pub fn slot(&self, number: usize) -> Slot<'_> {
        let (name, spec) = self.listing.get(number);
        Slot { name, spec, filling: &self.fillings[number] }
    }

    /// The slots, in the order of their offsets.
    pub fn slots(&self) -> impl Iterator<Item = Slot<'_>> + Clone {
        self.order.iter().map(|number| self.slot(*number as usize))
    }

    pub fn checksums(&self) -> Vec<Checksum> {
        self.fillings.iter().map(Filling::checksum).collect()
    }

    pub fn into_records(self) -> Records<'a> {
        Records { checksums: self.checksums(), listing: self.listing }
    }
}

fn by_dtype_and_name(listing: &Listing) -> Vec<u32> {
    let dtypes = Vec::from_iter((0..listing.len()).map(|number| listing.get(number).1.dtype));
    let mut present = BTreeSet::<&Dtype>::new();
    present.extend(&dtypes);
    let mut order = Vec::with_capacity(listing.len());
    for dtype in present.into_iter().rev() {
        let start = order.len();
        order.extend((0..).zip(&dtypes).filter(|(_, own)| *own == dtype).map(|(number, _)| number));
        // The listing is nearly sorted, which makes this about one comparison for each tensor.
        order[start..].sort_by_key(|number: &u32| listing.get(*number as usize).0);
    }
    order
}
