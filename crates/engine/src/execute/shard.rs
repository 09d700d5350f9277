//! Writes one weights file.
//!
//! Fixed-size tensors come first, widest dtype first, so that all are aligned; scanned ones follow.
//! The header's room is reserved from the largest sizes, and the header is written last.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;

use ckptforge_store::Staging;
use ckptforge_store::header::Header;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::jobs::jobs;
use super::slot::{Body, Slot};
use super::{Executor, packing};
use crate::checkpoint::GROUPS_KEY;
use crate::error::Result;
use crate::manifest::{Checksum, Manifest};
use crate::plan::{Plan, Shard};

/// What the index and the manifest need to know of a tensor that was written.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub name: String,
    pub bytes: u64,
    pub checksum: Checksum,
}

/// The bytes that writing `shard` adds to the progress.
pub(super) fn cost(shard: &Shard) -> u64 {
    let jobs = jobs(shard.tensors.iter().map(|(_, tensor)| (tensor, ())));
    let plain = jobs.iter().map(|job| job.units()).map(|units| units.count * units.cost);
    plain.chain(shard.packers.iter().map(|packer| packing::input_bytes(&**packer))).sum()
}

/// The bytes of data that the file is likely to have.
pub(super) fn likely_size(shard: &Shard) -> u64 {
    let scanned = shard.packers.iter().flat_map(|packer| packer.scanned_outputs()).map(|(.., likely)| likely);
    shard.fixed_specs().map(|(_, spec)| spec).chain(scanned).map(|spec| spec.bytes()).sum()
}

pub(super) fn write(
    executor: Executor,
    plan: &Plan,
    shard: &Shard,
    staging: &Staging,
) -> Result<Vec<Record>> {
    let mut shard = Cow::Borrowed(shard);
    loop {
        let declined = match attempt(executor, plan, &shard, staging)? {
            Attempt::Written(records) => return Ok(records),
            Attempt::Declined(declined) => declined,
        };
        let Shard { tensors, packers, .. } = shard.to_mut();
        tensors.extend(
            packers
                .extract_if(.., |packer| declined.iter().any(|name| name == packer.name()))
                .flat_map(|packer| packer.inputs()),
        );
        executor.progress.expect(cost(&shard));
    }
}

enum Attempt {
    Written(Vec<Record>),
    /// The groups to store plain in the next attempt.
    Declined(Vec<String>),
}

fn attempt(executor: Executor, plan: &Plan, shard: &Shard, staging: &Staging) -> Result<Attempt> {
    let mut specs: Vec<_> = shard.fixed_specs().collect();
    specs.sort_by(|a, b| (Reverse(a.1.dtype), &a.0).cmp(&(Reverse(b.1.dtype), &b.0)));
    let mut fixed_end = 0;
    let mut slots: Vec<Slot> =
        specs.into_iter().map(|(name, spec)| Slot::place(name, spec, &mut fixed_end)).collect();

    let file = staging.create(&shard.name)?;
    let header = |slots: &mut dyn Iterator<Item = &Slot>, groups, room| {
        header(plan, slots, groups).to_bytes(room).map_err(|fault| fault.at(shard.name.as_ref()))
    };
    let mut largest_end = fixed_end;
    let scanned = shard.packers.iter().flat_map(|packer| packer.scanned_outputs());
    let largest: Vec<Slot> =
        scanned.map(|(name, largest, _)| Slot::place(name, largest, &mut largest_end)).collect();
    let unscanned =
        shard.packers.iter().map(|packer| (packer.name().into(), packer.start(u64::MAX).record())).collect();
    let body = Body { start: header(&mut slots.iter().chain(&largest), unscanned, 0)?.len() as u64, file };
    body.file.set_size(body.start + largest_end)?;

    let by_name: HashMap<&str, &Slot> = slots.iter().map(|slot| (slot.name.as_str(), slot)).collect();
    let packed = packing::pack(executor, &body, &shard.packers, &by_name, fixed_end)?;
    if !packed.declined.is_empty() {
        return Ok(Attempt::Declined(packed.declined));
    }
    let targets = || shard.tensors.iter().map(|(name, tensor)| (tensor, by_name[name.as_str()]));
    jobs(targets()).par_iter().with_max_len(4).try_for_each(|job| job.run(executor, &body))?;
    targets().try_for_each(|(tensor, slot)| {
        tensor.checksum.map_or(Ok(()), |expected| slot.check_sums_to(expected))
    })?;

    slots.extend(packed.slots);
    slots.iter().try_for_each(Slot::check_is_full)?;
    body.file.set_size(body.start + slots.iter().map(|slot| slot.spec.bytes()).sum::<u64>())?;
    let header = header(&mut slots.iter(), packed.records, body.start)?;
    assert_eq!(header.len() as u64, body.start, "a packer outgrew its own largest shapes");
    body.file.write_at(0, &header)?;
    body.file.sync()?;
    let record = |slot: Slot| Record { bytes: slot.spec.bytes(), checksum: slot.checksum(), name: slot.name };
    Ok(Attempt::Written(slots.into_iter().map(record).collect()))
}

fn header(plan: &Plan, slots: &mut dyn Iterator<Item = &Slot>, groups: Map<String, Value>) -> Header {
    let slots: Vec<&Slot> = slots.collect();
    let mut metadata = plan.metadata.clone();
    if !groups.is_empty() {
        metadata.insert(GROUPS_KEY.into(), Value::Object(groups).to_string());
    }
    if plan.is_single_file {
        let crc32 = slots.iter().map(|slot| (slot.name.clone(), slot.checksum())).collect();
        metadata.insert(Manifest::KEY.into(), Manifest { crc32, ..plan.manifest.clone() }.render(false));
    }
    // Loaders accept a file with no metadata, but not one with metadata that names no format.
    if metadata.len() > plan.metadata.len() {
        metadata.entry("format".into()).or_insert("pt".into());
    }
    Header { metadata, tensors: slots.into_iter().map(Slot::header_entry).collect() }
}
