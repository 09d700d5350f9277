//! Reads the header of a GGUF file: its text keys, and where its F32 tensors lie.

use std::collections::BTreeMap;
use std::sync::Arc;

use safetensors::Dtype;

use crate::error::{Fault, Result};
use crate::file::{InputFile, StoredTensor};
use crate::header_reader::HeaderReader;
use crate::limits;

const MAGIC: &[u8; 4] = b"GGUF";
const ALIGNMENT_KEY: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;

// The types of values and of tensors, by their numbers in the file.
const U32: u32 = 4;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
const F32_TENSOR: u32 = 0;

pub(crate) struct Gguf {
    /// The keys whose values are strings.
    pub texts: BTreeMap<String, String>,
    /// The F32 tensors, with their sides in PyTorch's order. Those of other types are passed over.
    pub tensors: BTreeMap<String, StoredTensor>,
}

impl Gguf {
    /// Returns `None` for a file that is not GGUF.
    pub fn read(file: &Arc<InputFile>) -> Result<Option<Gguf>> {
        let mut reader = HeaderReader::new(file);
        if file.size() < MAGIC.len() as u64 || reader.take(MAGIC.len() as u64)? != MAGIC {
            return Ok(None);
        }
        if ![2, 3].contains(&reader.u32()?) {
            return Err(reader.damaged("its version is neither 2 nor 3, or it is big-endian"));
        }
        let tensor_count = reader.u64()?;
        let key_count = reader.u64()?;
        reader.check(limits::TENSORS, tensor_count.max(key_count))?;

        let mut texts = BTreeMap::new();
        let mut alignment = DEFAULT_ALIGNMENT;
        for _ in 0..key_count {
            let key = reader.string()?;
            match reader.u32()? {
                STRING => drop(texts.insert(key, reader.string()?)),
                U32 if key == ALIGNMENT_KEY => alignment = reader.u32()?.into(),
                kind => reader.skip_value(kind)?,
            }
        }
        let mut tensors = BTreeMap::new();
        for _ in 0..tensor_count {
            let (name, shape) = reader.name_and_shape()?;
            let kind = reader.u32()?;
            let tensor = StoredTensor { dtype: Dtype::F32, shape, file: file.clone(), offset: reader.u64()? };
            if kind == F32_TENSOR && tensors.insert(name, tensor).is_some() {
                return Err(reader.damaged("two tensors have one name"));
            }
        }
        let data_start = reader
            .position
            .checked_next_multiple_of(alignment)
            .ok_or_else(|| reader.damaged("its alignment is 0"))?;
        for tensor in tensors.values_mut() {
            tensor.offset = tensor.offset.saturating_add(data_start);
            let bytes = 4 * tensor.shape.iter().product::<usize>() as u64;
            reader.require(tensor.offset.saturating_add(bytes))?;
        }
        Ok(Some(Gguf { texts, tensors }))
    }
}

impl HeaderReader<'_> {
    fn damaged(&self, problem: &'static str) -> crate::error::Error {
        Fault::Gguf(problem).at(self.file.path())
    }

    fn string(&mut self) -> Result<String> {
        let len = self.u64()?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    fn skip_value(&mut self, kind: u32) -> Result<()> {
        let (kind, count) = if kind == ARRAY { (self.u32()?, self.u64()?) } else { (kind, 1) };
        let size: u64 = match kind {
            STRING => return (0..count).try_for_each(|_| self.u64().and_then(|len| self.skip(len))),
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            10..=12 => 8,
            _ => return Err(self.damaged("a key has a nested array, or a type that is not known")),
        };
        self.skip(size.saturating_mul(count))
    }

    fn name_and_shape(&mut self) -> Result<(String, Vec<usize>)> {
        let name = self.string()?;
        let rank = self.u32()?;
        self.check(limits::RANK, rank.into())?;
        let sides = (0..rank).map(|_| self.u64().map(|side| side.try_into().unwrap_or(usize::MAX)));
        let mut shape: Vec<usize> = sides.collect::<Result<_>>()?;
        shape.reverse();
        limits::check_tensor(&name, &shape).map_err(|limit| Fault::from(limit).at(self.file.path()))?;
        Ok((name, shape))
    }
}
