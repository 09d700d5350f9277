//! The header of a safetensors file.
//!
//! The safetensors crate's own reader lets a repeated name win silently and cannot tell a truncated
//! file from a long one, and its writer orders metadata at random, so only its types are used.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use safetensors::Dtype;
pub use safetensors::tensor::TensorInfo;
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};

use crate::error::{Fault, Result, TensorFault, clipped};
use crate::file::InputFile;
use crate::limits;

pub const MAX_BYTES: u64 = limits::HEADER_BYTES.most;

pub const METADATA_KEY: &str = "__metadata__";

pub(crate) const LFS_SIGNATURE: &[u8] = b"version https://git-lfs";

/// What other kinds of file begin with, and what to say about them.
const OTHER_FORMATS: [(&[u8], &str); 5] = [
    (b"PK\x03\x04", "it is a zip archive, such as a PyTorch file; if it is one, end its name in .pth"),
    (b"\x80\x02\x8a", "it is a PyTorch pickle; end its name in .pth"),
    (b"GGUF", "it is a GGUF file; end its name in .gguf, and `ckptforge dequantize` makes safetensors of it"),
    (b"<!DOCTYPE", "it is a web page; download the file itself"),
    (b"<!doctype", "it is a web page; download the file itself"),
];

pub type Metadata = BTreeMap<String, String>;

#[derive(Debug, Default)]
pub struct Header {
    pub metadata: Metadata,
    /// The tensors, in the order of their data.
    pub tensors: Vec<(String, TensorInfo)>,
}

/// Whether a tensor can be stored under `name`.
pub fn is_usable_name(name: &str) -> bool {
    !name.is_empty() && name != METADATA_KEY
}

/// The bytes that a tensor takes; `None` if that overflows or is not a whole number.
pub fn data_size(dtype: Dtype, shape: &[usize]) -> Option<u64> {
    let bits = shape.iter().try_fold(dtype.bitsize() as u64, |bits, size| bits.checked_mul(*size as u64))?;
    bits.is_multiple_of(8).then_some(bits / 8)
}

impl Header {
    /// Reads and validates the header. Also returns where the data starts.
    pub fn read(file: &InputFile) -> Result<(Header, u64)> {
        let mut start = [0; 32];
        file.read_without_prefetch(0, &mut start[..file.size().min(32) as usize])?;
        let length = announced_length(&start, file.size()).map_err(|fault| fault.at(file.path()))?;
        let parsed = file.view(8, length as usize, |json| serde_json::from_slice::<Header>(json))?;
        let mut header = parsed.map_err(|error| Fault::Header(error.to_string()).at(file.path()))?;
        header.tensors.sort_by_key(|(_, info)| info.data_offsets);
        header.validate(8 + length, file.size()).map_err(|fault| fault.at(file.path()))?;
        Ok((header, 8 + length))
    }

    /// Checks that names are unique, sizes match shapes, and the tensors fill the rest of the file exactly.
    fn validate(&self, data_start: u64, file_size: u64) -> Result<(), Fault> {
        let mut names = HashSet::with_capacity(self.tensors.len());
        let mut previous_end = 0;
        self.metadata.values().try_for_each(|value| limits::check_json_items(value))?;
        for (name, info) in &self.tensors {
            let refuse = |problem| Fault::tensor(name, problem);
            let start = info.data_offsets.0 as u64;
            let end = info.data_offsets.1 as u64;
            limits::check_tensor(name, &info.shape).map_err(|limit| refuse(TensorFault::Limit(limit)))?;
            if !names.insert(name) {
                return Err(refuse(TensorFault::ListedTwice));
            }
            if start != previous_end {
                return Err(refuse(TensorFault::Misplaced { start, previous_end }));
            }
            match data_size(info.dtype, &info.shape) {
                Some(size) if Some(size) == end.checked_sub(start) => previous_end = end,
                Some(size) => return Err(refuse(TensorFault::WrongSize { size, start, end })),
                None => return Err(refuse(TensorFault::ImpossibleShape(info.shape.clone()))),
            }
        }
        match data_start.saturating_add(previous_end) {
            expected if expected > file_size => Err(Fault::Truncated { expected, found: file_size }),
            expected if expected < file_size => Err(Fault::TooLong { extra: file_size - expected }),
            _ => Ok(()),
        }
    }
}

/// The length of the JSON, from a file's first bytes.
fn announced_length(start: &[u8; 32], file_size: u64) -> Result<u64, Fault> {
    let length = u64::from_le_bytes(std::array::from_fn(|at| start[at]));
    if start.starts_with(LFS_SIGNATURE) {
        Err(Fault::LfsPointer)
    } else if file_size < 8 {
        Err(Fault::Truncated { expected: 8, found: file_size })
    } else if start[8] == b'{' && (MAX_BYTES + 1..file_size).contains(&length) {
        Err(limits::Exceeded(limits::HEADER_BYTES).into())
    } else if !(2..=MAX_BYTES).contains(&length) || (file_size > 8 && !b"{ \t\r\n".contains(&start[8])) {
        let known = OTHER_FORMATS.iter().find(|(signature, _)| start.starts_with(signature));
        Err(Fault::NotSafetensors(known.map_or("it does not begin with a header", |(_, advice)| advice)))
    } else if 8 + length > file_size {
        Err(Fault::Truncated { expected: 8 + length, found: file_size })
    } else {
        Ok(length)
    }
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Header, D::Error> {
        deserializer.deserialize_map(Header::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Header;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Header, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            let named = |error| de::Error::custom(format_args!("`{}`: {error}", clipped(&name)));
            if name == METADATA_KEY {
                self.metadata
                    .extend(map.next_value::<Option<Metadata>>().map_err(named)?.unwrap_or_default());
            } else {
                let info = map.next_value().map_err(named)?;
                self.tensors.push((name, info));
            }
        }
        Ok(self)
    }
}
