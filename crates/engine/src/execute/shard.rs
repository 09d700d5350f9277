//! Writes one weights file.
//!
//! The header's room is reserved from the largest sizes, and the header is written last.

use std::collections::HashMap;

use ckptforge_store::{HeaderEntry, NewHeader, Staging, TensorName};

use super::cloning::Clones;
use super::ledger::{self, Finished};
use super::listing::Listing;
use super::records::Sorted;
use super::slot::{Body, Slot};
use super::table::{Scanned, Table};
use super::{Executor, jobs, packing};
use crate::checkpoint::GROUPS_KEY;
use crate::error::Result;
use crate::manifest::Manifest;
use crate::plan::Plan;
use crate::sharding::Shard;
use crate::stored::Unit;

/// The bytes that writing `shard` adds to the progress.
pub(super) fn cost(shard: &Shard) -> u64 {
    jobs::cost(&shard.units) + shard.packers.iter().map(|packer| packer.input_bytes()).sum::<u64>()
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
    Ok(likely_size(shard) - Clones::of(shard).saving(&staging.create(&shard.name)?))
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
    shard.units.extend(plain.flat_map(|packer| packer.inputs()).map(Unit::from));
    executor.progress.expect(cost(&shard));
    let Finished { size, cloned, stamp, tensors } = write(executor, plan, &shard, staging)?;
    Ok(Finished { size, cloned, stamp, tensors: tensors.into_owned() })
}

enum Attempt<'a> {
    Written(Finished<'a>),
    /// The groups to store plain in the next attempt.
    Declined(Vec<String>),
}

fn attempt<'a>(executor: Executor, plan: &Plan, shard: &'a Shard, staging: &Staging) -> Result<Attempt<'a>> {
    let mut table = Table::of(shard, plan.container.alignment());
    let mut largest_end = table.end;
    let scanned = shard.packers.iter().flat_map(|packer| packer.scanned_outputs());
    let largest: Vec<Scanned> =
        scanned.map(|output| Scanned::place(output.name, output.largest, &mut largest_end)).collect();
    let mut unscanned = packing::GroupRecords::default();
    for packer in &shard.packers {
        unscanned.push(packer.name(), &packer.longest_record());
    }
    let room = plan.container.room(header(plan, shard, &table, &largest, unscanned));
    let start = room.map_err(|fault| fault.at(shard.name.as_ref()))?;
    let clones = shard.keeps_order.then(|| Clones::of(shard));
    let start = clones.as_ref().map_or(start, |clones| clones.data_start(start));
    let file = staging.create(&shard.name)?;
    file.set_size(start + largest_end)?;
    let cloned = clones.map(|clones| clones.make(&file, start)).unwrap_or_default();
    let body = Body { file, start, cloned };

    let packed = (shard.units.iter().map(Unit::pieces).sum()..table.listing.len()).map(|at| table.slot(at));
    let by_name: HashMap<&str, Slot> = packed.map(|slot| (slot.name.stem, slot)).collect();
    let packed = packing::pack(executor, &body, &shard.packers, &by_name, table.end)?;
    if !packed.declined.is_empty() {
        return Ok(Attempt::Declined(packed.declined));
    }
    jobs::write(executor, &table, &body)?;

    for scanned in packed.scanned {
        table.push(scanned);
    }
    let size = body.start + table.end;
    table.slots().try_for_each(Slot::check_is_full)?;
    body.file.set_size(size)?;
    plan.container.write_header(header(plan, shard, &table, &[], packed.records), &body.file, body.start)?;
    body.file.sync()?;
    let cloned = body.cloned.iter().map(|range| range.end - range.start).sum();
    Ok(Attempt::Written(Finished { size, cloned, stamp: None, tensors: table.into_records() }))
}

/// The header for the tensors of `table`, and then for `unscanned`.
fn header<'a>(
    plan: &Plan,
    shard: &Shard,
    table: &'a Table,
    unscanned: &'a [Scanned],
    groups: packing::GroupRecords,
) -> NewHeader<impl Iterator<Item = (TensorName<'a>, HeaderEntry<'a>)> + Clone> {
    let mut metadata = plan.metadata_of(shard).clone();
    if let Some(groups) = groups.into_json() {
        metadata.insert(GROUPS_KEY.into(), groups);
    }
    if plan.is_single_file {
        let mut later = Listing::default();
        for scanned in unscanned {
            later.push(scanned.name.clone(), scanned.spec.clone());
        }
        let checksums = table.checksums();
        let unknown = vec![Default::default(); later.len()];
        let sorted = Sorted::of(vec![(&table.listing, &checksums), (&later, &unknown)]);
        metadata.insert(Manifest::KEY.into(), ledger::to_text(&plan.manifest.with_checksums(sorted)));
    }
    // Loaders accept a file with no metadata, but not one with metadata that names no format.
    if metadata.len() > plan.metadata_of(shard).len() {
        metadata.entry("format".into()).or_insert("pt".into());
    }
    let slots = table.slots().chain(unscanned.iter().map(Scanned::slot));
    NewHeader { file: shard.number, metadata, tensors: slots.map(Slot::header_entry) }
}
