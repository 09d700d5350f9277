//! The side files of an unfinished output, and the record by which a later run knows that they are sound.

use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use ckptforge_store::{InputFile, Staging};
use serde::{Deserialize, Serialize};

use super::Executor;
use super::ledger::Checksums;
use crate::buffer::Buffer;
use crate::checksum::Checksum;
use crate::error::Result;
use crate::plan::Plan;

/// The key of their record in `DST.partial`.
pub(super) const KEY: &str = "side-files";

#[derive(Serialize, Deserialize)]
pub(super) struct SideFiles {
    /// Of what they were made from. It is empty while they are being written.
    fingerprint: String,
    pub checksums: Checksums,
}

impl SideFiles {
    /// Their record, if they are all there as they were written.
    pub fn find(staging: &Staging) -> Result<Option<SideFiles>> {
        let found = staging.record::<SideFiles>(KEY)?.filter(|found| !found.fingerprint.is_empty());
        let Some(found) = found else { return Ok(None) };
        for (name, checksum) in &found.checksums {
            if staging.stamp_of(name).is_none() || Checksum::of_file(&staging.path_of(name)?)? != *checksum {
                return Ok(None);
            }
        }
        Ok(Some(found))
    }

    /// Writes those of `plan`, unless they are there already.
    pub fn write(plan: &Plan, staging: &Staging, executor: Executor) -> Result<SideFiles> {
        let names = || plan.side_file_names();
        let fingerprint = plan.side_files_fingerprint()?;
        let is_same = |found: &SideFiles| {
            found.fingerprint == fingerprint
                && found.checksums.len() == names().count()
                && names().all(|name| found.checksums.contains_key(name))
        };
        if let Some(found) = SideFiles::find(staging)?.filter(is_same) {
            return Ok(found);
        }
        // The source may have lost a file since, so the record names every file before that is written.
        let earlier = staging.record::<SideFiles>(KEY)?.map(|earlier| earlier.checksums).unwrap_or_default();
        for name in earlier.keys() {
            staging.remove(name)?;
        }
        let checksums = names().map(|name| (name.clone(), Checksum::default())).collect();
        let mut record = SideFiles { fingerprint: String::new(), checksums };
        staging.keep_record(KEY, &record)?;
        let texts = plan.texts.iter().map(|(name, text)| (name, text.as_bytes()));
        for (name, bytes) in texts.chain(plan.binaries.iter().map(|(name, bytes)| (name, &bytes[..]))) {
            staging.write(name, bytes)?;
            record.checksums.insert(name.clone(), Checksum(Checksum::share(bytes, 0)));
        }
        for (name, path) in &plan.copies {
            record.checksums.insert(name.clone(), copy(path, name, staging, executor)?);
        }
        record.fingerprint = fingerprint;
        staging.keep_record(KEY, &record)?;
        Ok(record)
    }
}

/// Clones or copies the contents of `from`, and not its mode, since the files of a cache are read-only. A copied file
/// may be a whole model, so its blocks are copied and summed in parallel, as a tensor's are.
fn copy(from: &Path, name: &str, staging: &Staging, executor: Executor) -> Result<Checksum> {
    let input = InputFile::open(from)?;
    let size = input.size();
    let output = staging.create(name)?;
    let is_cloned = output.clone_from(&input, 0, 0, size);
    output.set_size(size)?;
    let sum = AtomicU32::new(0);
    executor.progress.expect(size);
    executor.in_blocks(size, executor.block_bytes, 1, |range| {
        let mut bytes = Buffer::new((range.end - range.start) as usize);
        input.read_at(range.start, &mut bytes)?;
        sum.fetch_xor(Checksum::share(&bytes, size - range.end), Relaxed);
        if !is_cloned {
            output.write_at(range.start, &bytes)?;
        }
        Ok(())
    })?;
    input.check_unchanged()?;
    output.sync()?;
    staging.publish(name)?;
    Ok(Checksum(sum.into_inner()))
}
