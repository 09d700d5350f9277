//! The side files of an unfinished output, and the record by which a later run knows that they are sound.

use std::collections::BTreeMap;

use ckptforge_store::Staging;
use serde::{Deserialize, Serialize};

use crate::checksum::Checksum;
use crate::error::Result;
use crate::plan::Plan;

/// The key of their record in `DST.partial`.
pub(super) const KEY: &str = "side-files";

#[derive(Serialize, Deserialize)]
pub(super) struct SideFiles {
    /// Of what they were made from. It is empty while they are being written.
    fingerprint: String,
    pub checksums: BTreeMap<String, Checksum>,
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
    pub fn write(plan: &Plan, staging: &Staging) -> Result<()> {
        let names = || plan.texts.keys().chain(plan.copies.keys());
        let fingerprint = plan.side_files_fingerprint()?;
        let is_same = |found: SideFiles| {
            found.fingerprint == fingerprint
                && found.checksums.len() == names().count()
                && names().all(|name| found.checksums.contains_key(name))
        };
        if SideFiles::find(staging)?.is_some_and(is_same) {
            return Ok(());
        }
        // The source may have lost a file since, so the record names every file before that is written.
        let earlier = staging.record::<SideFiles>(KEY)?.map(|earlier| earlier.checksums).unwrap_or_default();
        for name in earlier.keys() {
            staging.remove(name)?;
        }
        let checksums = names().map(|name| (name.clone(), Checksum::default())).collect();
        let mut record = SideFiles { fingerprint: String::new(), checksums };
        staging.keep_record(KEY, &record)?;
        for (name, text) in &plan.texts {
            staging.write(name, text)?;
        }
        for (name, path) in &plan.copies {
            staging.copy(name, path)?;
        }
        for (name, checksum) in &mut record.checksums {
            *checksum = Checksum::of_file(&staging.path_of(name)?)?;
        }
        Ok(staging.keep_record(KEY, &SideFiles { fingerprint, ..record })?)
    }
}
