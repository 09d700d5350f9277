//! Reads and validates the header of one GGUF file.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::tensor_type::TensorType;
use super::value::{ARRAY, Array, Keys, Value, ValueType};
use crate::error::{Error, Fault, Result, TensorFault, clipped};
use crate::file::{InputFile, StoredTensor};
use crate::header::data_size;
use crate::header_reader::HeaderReader;
use crate::limits;

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
const ALIGNMENT_KEY: &str = "general.alignment";
pub(super) const DEFAULT_ALIGNMENT: u64 = 32;

pub struct GgufFile {
    pub file: Arc<InputFile>,
    pub keys: Keys,
    pub tensors: BTreeMap<String, GgufTensor>,
}

pub struct GgufTensor {
    pub kind: TensorType,
    /// As [`TensorType::stored`] says, with its sides in PyTorch's order.
    pub stored: StoredTensor,
}

impl GgufFile {
    /// Returns `None` for a file that is not GGUF.
    pub fn read(file: &Arc<InputFile>) -> Result<Option<GgufFile>> {
        let mut reader = HeaderReader::new(file);
        if file.size() < MAGIC.len() as u64 || reader.take(MAGIC.len() as u64)? != MAGIC {
            return Ok(None);
        }
        if ![2, 3].contains(&reader.u32()?) {
            return Err(reader.damaged("its version is neither 2 nor 3, or it is big-endian"));
        }
        let tensor_count = reader.u64()?;
        let key_count = reader.u64()?;
        reader.check(limits::TENSORS, tensor_count)?;
        reader.check(limits::GGUF_KEYS, key_count)?;

        let mut keys = Keys::new();
        for _ in 0..key_count {
            if keys.insert(reader.name()?, reader.value()?).is_some() {
                return Err(reader.damaged("two keys have one name"));
            }
        }
        let alignment = match keys.shift_remove(ALIGNMENT_KEY) {
            None => DEFAULT_ALIGNMENT,
            Some(Value::U32(alignment)) if alignment.is_power_of_two() => alignment.into(),
            Some(_) => return Err(reader.damaged("its alignment is no power of two")),
        };
        let mut tensors = BTreeMap::new();
        // As llama.cpp demands, each tensor follows the one before it, so no two share bytes.
        let mut end = 0u64;
        for _ in 0..tensor_count {
            let (name, tensor) = reader.tensor(file)?;
            let StoredTensor { dtype, shape, offset: start, .. } = &tensor.stored;
            let previous_end = end.next_multiple_of(alignment);
            if *start != previous_end {
                let fault = Fault::tensor(&name, TensorFault::Misplaced { start: *start, previous_end });
                return Err(fault.at(file.path()));
            }
            end = start + data_size(*dtype, shape).unwrap_or_default();
            reader.require(end)?;
            if tensors.insert(name, tensor).is_some() {
                return Err(reader.damaged("two tensors have one name"));
            }
        }
        let data_start = reader.position.next_multiple_of(alignment);
        if !tensors.is_empty() {
            reader.require(data_start + end)?;
        }
        let extra = file.size().saturating_sub(data_start + end.next_multiple_of(alignment));
        if extra > 0 {
            return Err(Fault::TooLong { extra }.at(file.path()));
        }
        for tensor in tensors.values_mut() {
            tensor.stored.offset += data_start;
        }
        Ok(Some(GgufFile { file: file.clone(), keys, tensors }))
    }
}

impl HeaderReader<'_> {
    fn damaged(&self, problem: &'static str) -> Error {
        Fault::Gguf(problem).at(self.file.path())
    }

    fn name(&mut self) -> Result<String> {
        let len = self.u64()?;
        self.check(limits::NAME_BYTES, len)?;
        String::from_utf8(self.take(len)?.into()).map_err(|_| self.damaged("a name is not UTF-8"))
    }

    fn value_type(&self, id: u32) -> Result<ValueType> {
        ValueType::of_id(id)
            .ok_or_else(|| self.damaged("a key has a nested array, or a type that is not known"))
    }

    fn value(&mut self) -> Result<Value> {
        let id = self.u32()?;
        if id != ARRAY {
            let kind = self.value_type(id)?;
            let size = kind.size().map_or_else(|| self.u64(), |size| Ok(size as u64))?;
            return Ok(kind.decode(self.take(size)?));
        }
        let id = self.u32()?;
        let kind = self.value_type(id)?;
        let len = self.u64()?;
        self.check(limits::DOCUMENT_ITEMS, len)?;
        let mut bytes = Vec::new();
        match kind.size() {
            Some(size) => bytes.extend(self.take(size as u64 * len)?),
            None => {
                for _ in 0..len {
                    let size = self.u64()?;
                    bytes.extend(size.to_le_bytes());
                    bytes.extend(self.take(size)?);
                }
            }
        }
        Ok(Value::Array(Array { kind, len: len as usize, bytes: bytes.into() }))
    }

    /// Its offset counts from the start of the data.
    fn tensor(&mut self, file: &Arc<InputFile>) -> Result<(String, GgufTensor)> {
        let name = self.name()?;
        let rank = self.u32()?;
        self.check(limits::RANK, rank.into())?;
        let sides = (0..rank).map(|_| self.u64().map(|side| side.try_into().unwrap_or(usize::MAX)));
        let mut shape: Vec<usize> = sides.collect::<Result<_>>()?;
        shape.reverse();
        let refuse = |problem| Fault::tensor(&name, problem).at(file.path());
        limits::check_tensor(&name, &shape).map_err(|limit| refuse(TensorFault::Limit(limit)))?;
        let id = self.u32()?;
        let kind = TensorType::of_id(id)
            .ok_or_else(|| Fault::GgufType { tensor: clipped(&name), id }.at(file.path()))?;
        let (dtype, shape) =
            kind.stored(&shape).ok_or_else(|| refuse(TensorFault::ImpossibleShape(shape)))?;
        let stored = StoredTensor { dtype, shape, file: file.clone(), offset: self.u64()? };
        Ok((name, GgufTensor { kind, stored }))
    }
}
