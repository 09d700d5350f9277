//! The header of a GGUF file that is being written.

use std::collections::BTreeMap;

use super::read::{DEFAULT_ALIGNMENT, MAGIC};
use super::record::{self, Listed};
use super::splits::{COUNT_KEY, NUMBER_KEY, TENSORS_KEY};
use super::tensor_type::TensorType;
use super::value::{Keys, encode_text};
use crate::error::Fault;
use crate::limits;
use crate::new_header::{FileNumber, HeaderEntry};

const VERSION: u32 = 3;

/// What the headers of a GGUF say besides its tensors' names and places.
pub struct Description {
    pub keys: Keys,
    /// The type of each tensor in all splits.
    pub types: BTreeMap<String, TensorType>,
}

impl Description {
    pub(crate) const ALIGNMENT: u64 = DEFAULT_ALIGNMENT;

    /// A checksum of the keys. They come from files that are no tensor's input, such as the tokenizer's.
    pub(crate) fn fingerprint(&self) -> u32 {
        record::checksum(&self.keys, &[])
    }

    /// The header of one file with its padding. `tensors` are in the order of their data.
    pub(crate) fn header<'a>(
        &self,
        file: FileNumber,
        manifest: &str,
        tensors: impl Iterator<Item = (&'a str, HeaderEntry<'a>)>,
    ) -> Result<Vec<u8>, Fault> {
        let entry = |(name, entry): (&'a str, HeaderEntry<'a>)| {
            (Listed { name, kind: self.types[name], shape: entry.shape }, entry.data_offsets[0])
        };
        let (tensors, offsets): (Vec<Listed>, Vec<u64>) = tensors.map(entry).unzip();
        let mut keys = if file.index == 0 { self.keys.clone() } else { Keys::new() };
        let record = record::make(manifest, file.count, &keys, &tensors);
        keys.extend(record);
        if file.count > 1 {
            limits::GGUF_SPLITS.check(file.count)?;
            keys.insert(NUMBER_KEY.into(), (file.index as u16).into());
            keys.insert(COUNT_KEY.into(), (file.count as u16).into());
            keys.insert(TENSORS_KEY.into(), (self.types.len() as i32).into());
        }

        let mut bytes = MAGIC.to_vec();
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend((tensors.len() as u64).to_le_bytes());
        bytes.extend((keys.len() as u64).to_le_bytes());
        for (name, value) in &keys {
            encode_text(name, &mut bytes);
            value.encode_with_type(&mut bytes);
        }
        for (Listed { name, kind, shape }, offset) in tensors.into_iter().zip(offsets) {
            encode_text(name, &mut bytes);
            bytes.extend((shape.len() as u32).to_le_bytes());
            bytes.extend(kind.shape_of(shape).into_iter().rev().flat_map(|side| (side as u64).to_le_bytes()));
            bytes.extend(kind.id.to_le_bytes());
            bytes.extend(offset.to_le_bytes());
        }
        limits::HEADER_BYTES.check(bytes.len())?;
        bytes.resize(bytes.len().next_multiple_of(DEFAULT_ALIGNMENT as usize), 0);
        Ok(bytes)
    }
}
