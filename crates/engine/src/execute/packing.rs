//! The work of writing groups whose size is known only after a scan.
//!
//! A group's place follows from the sizes of those before it. So groups go in small batches: one is
//! scanned while the one before is written, and what a scan read is still cached when it is encoded.

use std::collections::HashMap;
use std::sync::Arc;

use rayon::prelude::*;
use serde_json::Value;

use super::Executor;
use super::slot::{Body, Slot};
use super::table::Scanned;
use crate::error::Result;
use crate::packer::{Outcome, Packer, Packing};

/// The input that a batch should have for each thread, so that little time is lost waiting at its end.
const BATCH_BYTES_PER_THREAD: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct Packed {
    /// The scanned outputs, in the order of their places.
    pub scanned: Vec<Scanned>,
    pub records: GroupRecords,
    /// The groups that cannot be packed. If there are any, the file is unfinished.
    pub declined: Vec<String>,
}

/// A JSON object of the groups' records, by name. It is kept as text, which takes a tenth of the memory of a tree.
#[derive(Default)]
pub(super) struct GroupRecords(String);

impl GroupRecords {
    pub fn push(&mut self, group: &str, record: &str) {
        let before = if self.0.is_empty() { '{' } else { ',' };
        self.0 += &format!("{before}{}:{record}", Value::from(group));
    }

    /// `None` if there is no group.
    pub fn into_json(self) -> Option<String> {
        (!self.0.is_empty()).then(|| self.0 + "}")
    }
}

struct Group<'a> {
    packer: &'a dyn Packer,
    packing: Box<dyn Packing + 'a>,
    fixed: Vec<Slot<'a>>,
    scanned: Vec<Scanned>,
}

/// Packs every group, and places their scanned outputs from `end` on.
pub(super) fn pack(
    executor: Executor,
    body: &Body,
    packers: &[Arc<dyn Packer>],
    slots: &HashMap<&str, Slot>,
    mut end: u64,
) -> Result<Packed> {
    let mut packed = Packed::default();
    // The groups of the previous batch, which are scanned and placed but not yet written.
    let mut ready: Vec<Group> = Vec::new();
    let mut rest = packers;
    while !(rest.is_empty() && ready.is_empty()) {
        let (batch, later) = rest.split_at(batch_len(rest));
        rest = later;
        let (written, scanned) = rayon::join(
            || ready.par_iter().try_for_each(|group| group.each_piece(executor, body, Packing::write)),
            || {
                batch
                    .par_iter()
                    .map(|packer| scan(executor, body, &**packer, slots))
                    .collect::<Result<Vec<_>>>()
            },
        );
        written?;
        for group in ready.drain(..) {
            packed.records.push(group.packer.name(), &group.packing.record());
            packed.scanned.extend(group.scanned);
        }
        for (mut group, outcome) in scanned? {
            match outcome {
                Outcome::Declined => packed.declined.push(group.packer.name().into()),
                // The file will be planned again, so from here on only the scans are of use.
                Outcome::Shapes(_) if !packed.declined.is_empty() => {
                    executor.progress.advance(group.packer.input_bytes() / 2)?
                }
                Outcome::Shapes(specs) => {
                    let outputs = group.packer.scanned_outputs().into_iter().zip(specs);
                    group.scanned =
                        outputs.map(|(output, spec)| Scanned::place(output.name, spec, &mut end)).collect();
                    ready.push(group);
                }
            }
        }
    }
    Ok(packed)
}

fn batch_len(packers: &[Arc<dyn Packer>]) -> usize {
    let mut wanted = BATCH_BYTES_PER_THREAD * rayon::current_num_threads() as u64;
    let mut len = 0;
    while wanted > 0 && len < packers.len() {
        // A small group counts for more than it holds, since each group has tables of its own.
        wanted = wanted.saturating_sub(packers[len].input_bytes().max(1 << 18));
        len += 1;
    }
    len
}

fn scan<'a>(
    executor: Executor,
    body: &Body,
    packer: &'a dyn Packer,
    slots: &HashMap<&str, Slot<'a>>,
) -> Result<(Group<'a>, Outcome)> {
    let fixed = packer.fixed_outputs().iter().map(|(name, _)| slots[name.as_str()]).collect();
    let mut group = Group { packer, packing: packer.start(executor)?, fixed, scanned: Vec::new() };
    group.each_piece(executor, body, Packing::scan)?;
    let outcome = group.packing.conclude()?;
    Ok((group, outcome))
}

impl<'a> Group<'a> {
    /// Runs the scan or the write over every piece. Each pass adds half the group's input to the progress.
    fn each_piece(
        &self,
        executor: Executor,
        body: &Body,
        pass: fn(&(dyn Packing + 'a), usize, crate::Sink) -> Result<()>,
    ) -> Result<()> {
        let sink = |output: usize, offset: u64, bytes: &[u8]| {
            let slot = self
                .fixed
                .get(output)
                .copied()
                .unwrap_or_else(|| self.scanned[output - self.fixed.len()].slot());
            slot.write(body, offset, bytes)
        };
        let pieces = self.packing.pieces() as u64;
        let cost = self.packer.input_bytes() / 2 / pieces.max(1);
        executor.in_blocks(pieces, 1, cost, |piece| pass(&*self.packing, piece.start as usize, &sink))
    }
}
