//! ckptforge's record in a GGUF. Each split has its own, since each may be written by another process.
//!
//! llama-quantize and llama-gguf-split copy keys along, so the record says which tensors it was written for.

use std::collections::BTreeMap;

use super::tensor_type::TensorType;
use super::value::{Keys, Value};

const MANIFEST_KEY: &str = "ckptforge.manifest";
const TYPES_KEY: &str = "ckptforge.types";
const CHECKSUM_KEY: &str = "ckptforge.header_crc32";

/// What a file's record is worth.
pub enum Record {
    Absent,
    /// Another tool has quantised, split or merged the file since.
    Stale,
    Current {
        /// The manifest, as JSON.
        manifest: String,
        /// Whether the other keys, and the tensors' names and shapes, are as they were written.
        is_header_intact: bool,
    },
}

/// What the record knows of a tensor. The shape is the stored one.
pub(super) struct Listed<'a> {
    pub name: &'a str,
    pub kind: TensorType,
    pub shape: &'a [usize],
}

/// The keys of the record for one of so many `files`, which has these `keys` and `tensors`.
pub(super) fn make(manifest: &str, files: usize, keys: &Keys, tensors: &[Listed]) -> Keys {
    Keys::from([
        (MANIFEST_KEY.into(), manifest.into()),
        (TYPES_KEY.into(), census(files, tensors).into()),
        (CHECKSUM_KEY.into(), checksum(keys, tensors).into()),
    ])
}

/// Takes the record out of `keys`.
pub(super) fn take(keys: &mut Keys, files: usize, tensors: &[Listed]) -> Record {
    let manifest = keys.shift_remove(MANIFEST_KEY);
    let types = keys.shift_remove(TYPES_KEY);
    let recorded = keys.shift_remove(CHECKSUM_KEY);
    match manifest {
        Some(Value::String(manifest)) if types == Some(census(files, tensors).into()) => {
            Record::Current { manifest, is_header_intact: recorded == Some(checksum(keys, tensors).into()) }
        }
        Some(_) => Record::Stale,
        None => Record::Absent,
    }
}

/// Such as `files 1, F32 61, Q8_0 211`. It leaves the names out, so that a damaged name counts as damage.
fn census(files: usize, tensors: &[Listed]) -> String {
    let mut counts: BTreeMap<TensorType, usize> = BTreeMap::new();
    for tensor in tensors {
        *counts.entry(tensor.kind).or_default() += 1;
    }
    counts.iter().fold(format!("files {files}"), |text, (kind, count)| format!("{text}, {kind} {count}"))
}

/// The order of keys and tensors does not count, since it means nothing to a loader.
pub(super) fn checksum(keys: &Keys, tensors: &[Listed]) -> u32 {
    let of_key = |(name, value): (&String, &Value)| {
        let mut bytes = name.as_bytes().to_vec();
        value.encode_with_type(&mut bytes);
        crc32fast::hash(&bytes)
    };
    let of_tensor = |Listed { name, kind, shape }: &Listed| {
        crc32fast::hash(format!("{name} {kind} {shape:?}").as_bytes())
    };
    keys.iter().map(of_key).chain(tensors.iter().map(of_tensor)).fold(0, u32::wrapping_add)
}
