//! Safetensors files in which each process of a distributed save put its own shards.
//!
//! PyTorch's `HuggingFaceStorageWriter` makes them. They are valid files, whose tensors have the model's names and only
//! a part of its values.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::error::{DcpFault, Fault, Result, clipped};
use crate::header::Metadata;

const HEADER_KEY: &str = "DCP_SHARDING_INFO";

/// The writer starts the file's name with this, and the process's number, when it does not gather the tensors.
const NAME_START: &str = "shard-";

#[derive(Deserialize)]
struct Placement {
    saved_offsets: Vec<u64>,
}

/// Refuses a file that is known to hold parts of tensors, and warns of one that may.
pub(crate) fn check_whole(path: &Path, metadata: &Metadata, warnings: &mut Vec<String>) -> Result<()> {
    let Some(record) = metadata.get(HEADER_KEY) else { return Ok(()) };
    let placements: BTreeMap<String, Placement> = serde_json::from_str(record)
        .map_err(|error| Fault::Header(format!("`{HEADER_KEY}`: {error}")).at(path))?;
    let starts_within = |placement: &Placement| placement.saved_offsets.iter().any(|offset| *offset > 0);
    if let Some((name, _)) = placements.iter().find(|(_, placement)| starts_within(placement)) {
        return Err(Fault::from(DcpFault::Pieces(clipped(name))).at(path));
    }
    // The header has no whole shapes, so the first process's shards look like whole tensors.
    if path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(NAME_START)) {
        warnings.push(format!(
            "{}: one process of a distributed save wrote it; if there were others, its tensors are not whole",
            path.display()
        ));
    }
    Ok(())
}
