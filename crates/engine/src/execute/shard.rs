//! Writes one weights file.
//!
//! Fixed-size tensors come first, widest dtype first, so that all are aligned; scanned ones follow.
//! They are not sorted in a file that keeps its source's order, or in a container that pads them.
//! The header's room is reserved from the largest sizes, and the header is written last.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;

use ckptforge_store::{HeaderEntry, NewHeader, Staging};
use rayon::prelude::*;
use serde_json::{Map, Value};

use super::cloning::Clones;
use super::jobs::{deliveries, jobs};
use super::ledger::{self, Finished, Record};
use super::slot::{Body, Slot};
use super::{Executor, packing};
use crate::checkpoint::GROUPS_KEY;
use crate::error::Result;
use crate::manifest::Manifest;
use crate::plan::Plan;
use crate::sharding::Shard;

/// The bytes that writing `shard` adds to the progress.
pub(super) fn cost(shard: &Shard) -> u64 {
    let deliveries = deliveries(shard.tensors.iter().map(|(_, tensor)| (tensor, ())));
    let plain = jobs(&deliveries).into_iter().map(|job| job.units()).map(|units| units.count * units.cost);
    plain.chain(shard.packers.iter().map(|packer| packing::input_bytes(&**packer))).sum()
}

/// The bytes of data that the file is likely to have.
pub(super) fn likely_size(shard: &Shard) -> u64 {
    let scanned =
        shard.packers.iter().flat_map(|packer| packer.scanned_outputs()).map(|output| output.likely);
    shard.fixed_bytes() + scanned.map(|spec| spec.bytes()).sum::<u64>()
}

/// The room that the file needs in `staging`.
pub(super) fn room_needed(shard: &Shard, staging: &Staging) -> Result<u64> {
    if !shard.keeps_order || staging.uploads() {
        return Ok(likely_size(shard));
    }
    Ok(likely_size(shard) - Clones::of(&shard.tensors).saving(&staging.create(&shard.name)?))
}

pub(super) fn write<'a>(
    executor: Executor,
    plan: &Plan,
    shard: &'a Shard,
    staging: &Staging,
) -> Result<Finished<'a>> {
    let declined = match attempt(executor, plan, shard, staging)? {
        Attempt::Written(finished) => return Ok(finished),
        Attempt::Declined(declined) => declined,
    };
    let mut shard = shard.clone();
    let plain = shard.packers.extract_if(.., |packer| declined.iter().any(|name| name == packer.name()));
    shard.tensors.extend(plain.flat_map(|packer| packer.inputs()));
    executor.progress.expect(cost(&shard));
    let own = |Record { name, bytes, checksum }| Record { name: name.into_owned().into(), bytes, checksum };
    let Finished { size, cloned, stamp, tensors } = write(executor, plan, &shard, staging)?;
    Ok(Finished { size, cloned, stamp, tensors: tensors.into_iter().map(own).collect() })
}

enum Attempt<'a> {
    Written(Finished<'a>),
    /// The groups to store plain in the next attempt.
    Declined(Vec<String>),
}

fn attempt<'a>(executor: Executor, plan: &Plan, shard: &'a Shard, staging: &Staging) -> Result<Attempt<'a>> {
    let FixedSlots { mut slots, places, end: fixed_end } = place_fixed(shard, plan.container.alignment());
    let mut largest_end = fixed_end;
    let scanned = shard.packers.iter().flat_map(|packer| packer.scanned_outputs());
    let largest: Vec<Slot> = scanned
        .map(|output| Slot::place(output.name.into(), Cow::Owned(output.largest), &mut largest_end))
        .collect();
    let unscanned =
        shard.packers.iter().map(|packer| (packer.name().into(), packer.longest_record())).collect();
    let room = plan.container.room(header(plan, shard, slots.iter().chain(&largest), unscanned));
    let start = room.map_err(|fault| fault.at(shard.name.as_ref()))?;
    let clones = shard.keeps_order.then(|| Clones::of(&shard.tensors));
    let start = clones.as_ref().map_or(start, |clones| clones.data_start(start));
    let file = staging.create(&shard.name)?;
    file.set_size(start + largest_end)?;
    let cloned = clones.map(|clones| clones.make(&file, start)).unwrap_or_default();
    let body = Body { file, start, cloned };

    let (plain, packed) = places.split_at(shard.tensors.len());
    let by_name: HashMap<&str, &Slot> = packed.iter().map(|at| (&*slots[*at].name, &slots[*at])).collect();
    let packed = packing::pack(executor, &body, &shard.packers, &by_name, fixed_end)?;
    if !packed.declined.is_empty() {
        return Ok(Attempt::Declined(packed.declined));
    }
    let targets = shard.tensors.iter().zip(plain).map(|((_, tensor), at)| (tensor, &slots[*at]));
    jobs(&deliveries(targets.clone()))
        .par_iter()
        .with_max_len(4)
        .try_for_each(|job| job.run(executor, &body))?;
    for (tensor, slot) in targets {
        if let Some(expected) = tensor.checksum {
            slot.check_sums_to(expected)?;
        }
    }

    let size = body.start + fixed_end + packed.slots.iter().map(|slot| slot.spec.bytes()).sum::<u64>();
    slots.extend(packed.slots);
    slots.iter().try_for_each(Slot::check_is_full)?;
    body.file.set_size(size)?;
    plan.container.write_header(header(plan, shard, slots.iter(), packed.records), &body.file, body.start)?;
    body.file.sync()?;
    let record =
        |slot: Slot<'a>| Record { bytes: slot.spec.bytes(), checksum: slot.checksum(), name: slot.name };
    let cloned = body.cloned.iter().map(|range| range.end - range.start).sum();
    Ok(Attempt::Written(Finished {
        size,
        cloned,
        stamp: None,
        tensors: slots.into_iter().map(record).collect(),
    }))
}

/// The slots of the tensors whose size is known before any scan.
struct FixedSlots<'a> {
    /// The slots, in the order of their offsets.
    slots: Vec<Slot<'a>>,
    /// The index in `slots` of each of the shard's tensors, and then of each fixed output of its packers.
    places: Vec<usize>,
    /// The offset at which the last slot ends.
    end: u64,
}

fn place_fixed(shard: &Shard, alignment: u64) -> FixedSlots<'_> {
    let packed: Vec<_> = shard.packers.iter().flat_map(|packer| packer.fixed_outputs()).collect();
    let fixed = |index: usize| match shard.tensors.get(index) {
        Some((name, tensor)) => (Cow::Borrowed(name.as_str()), Cow::Borrowed(&tensor.spec)),
        None => {
            let (name, spec) = packed[index - shard.tensors.len()].clone();
            (name.into(), Cow::Owned(spec))
        }
    };
    let key = |index: &usize| match shard.tensors.get(*index) {
        Some((name, tensor)) => (Reverse(tensor.spec.dtype), name),
        None => {
            let (name, spec) = &packed[index - shard.tensors.len()];
            (Reverse(spec.dtype), name)
        }
    };
    let mut order = Vec::from_iter(0..shard.tensors.len() + packed.len());
    if !shard.keeps_order && alignment == 1 {
        order.sort_by_key(key);
    }
    let mut slots = Vec::with_capacity(order.len());
    let mut places = vec![0; order.len()];
    let mut end = 0;
    for index in order {
        places[index] = slots.len();
        let (name, spec) = fixed(index);
        slots.push(Slot::place(name, spec, &mut end));
        end = end.next_multiple_of(alignment);
    }
    FixedSlots { slots, places, end }
}

fn header<'a>(
    plan: &'a Plan,
    shard: &Shard,
    slots: impl Iterator<Item = &'a Slot<'a>> + Clone,
    groups: Map<String, Value>,
) -> NewHeader<impl Iterator<Item = (&'a str, HeaderEntry<'a>)> + Clone> {
    let mut metadata = plan.metadata_of(shard).clone();
    if !groups.is_empty() {
        metadata.insert(GROUPS_KEY.into(), Value::Object(groups).to_string());
    }
    if plan.is_single_file {
        let sums = slots.clone().map(|slot| (&*slot.name, slot.checksum()));
        metadata.insert(Manifest::KEY.into(), ledger::to_text(&plan.manifest.with_checksums([sums])));
    }
    // Loaders accept a file with no metadata, but not one with metadata that names no format.
    if metadata.len() > plan.metadata_of(shard).len() {
        metadata.entry("format".into()).or_insert("pt".into());
    }
    NewHeader { file: shard.number, metadata, tensors: slots.map(Slot::header_entry) }
}
