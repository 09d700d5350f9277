//! Checks that the official kernel would decode a checkpoint's groups correctly.

use std::ops::Range;

use ckptforge_codec::Isa;
use ckptforge_codec::df11::{self, BLOCK_BITS, BLOCK_BYTES, BLOCK_GAP_BYTES, Checker, Damage};
use ckptforge_engine::{Checkpoint, Error, Result};
use rayon::prelude::*;

use crate::error::Df11Error;
use crate::reader::{StoredGroup, Tables, damaged};

const BLOCKS_AT_ONCE: usize = 32;

/// Checks the tables and the stream of the DF11 group `name`, on the current rayon pool. Damage in `sign_mantissa`
/// shows only against a checksum.
pub fn group_fault(name: &str, checkpoint: &Checkpoint) -> Option<Error> {
    match check_group(name, checkpoint).err()? {
        Error::Rejected(cause) => Some(Error::CheckFailed(cause)),
        other => Some(other),
    }
}

fn check_group(name: &str, checkpoint: &Checkpoint) -> Result<()> {
    let group = StoredGroup::find(name, &checkpoint.tensors)?;
    group.member_ranges(group.member_count())?;
    let tables = group.tables()?;
    let checker = Checker::new(&tables.decoder).map_err(|damage| damaged(name, damage))?;

    let blocks = tables.positions.len() - 1;
    let runs = (0..blocks).into_par_iter().step_by(BLOCKS_AT_ONCE);
    let check_run = |first: usize| check_blocks(&tables, &checker, first..blocks.min(first + BLOCKS_AT_ONCE));
    if let Some(error) = runs.find_map_first(|first| check_run(first).err()) {
        return Err(error);
    }

    let fullest = tables.positions.windows(2).map(|block| block[1] - block[0]).max().unwrap_or(0);
    let problem = if fullest > df11::MAX_BLOCK_VALUES {
        format!("a block of {fullest} values needs more than 48 KiB of shared memory")
    } else if group.count() > df11::MAX_VALUES || group.stream.spec().bytes() > df11::MAX_STREAM_BYTES {
        "it is too large for 32-bit counters".into()
    } else {
        return Ok(());
    };
    Err(Error::rejected(Df11Error::BeyondKernel { group: name.into(), problem }))
}

fn check_blocks(tables: &Tables, checker: &Checker, blocks: Range<usize>) -> Result<()> {
    let Tables { group, positions, .. } = tables;
    let stream = tables.read_stream(blocks.clone())?;
    // One more byte is read, which holds the first gap of the next block.
    let gaps_end = group.gaps.spec().bytes().min(blocks.end as u64 * BLOCK_GAP_BYTES + 1);
    let gaps = group.gaps.read(blocks.start as u64 * BLOCK_GAP_BYTES..gaps_end)?;
    for (index, block) in blocks.enumerate() {
        let stream = &stream[index * BLOCK_BYTES as usize..];
        let gaps = &gaps[index * BLOCK_GAP_BYTES as usize..];
        let values = (positions[block + 1] - positions[block]) as usize;
        let end = checker
            .check_block(Isa::current(), stream, gaps, values)
            .map_err(|damage| damaged(&group.name, damage))?;
        if u64::from(positions[block + 1]) < group.count() {
            if end != BLOCK_BITS + df11::first_gap(gaps[BLOCK_GAP_BYTES as usize]) {
                return Err(damaged(&group.name, Damage::Stream));
            }
        } else if values > 0 {
            tables.check_end(block as u64 * BLOCK_BITS + end)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
