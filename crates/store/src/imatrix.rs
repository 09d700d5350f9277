//! Finds the entries of a llama.cpp imatrix file, which is GGUF or in llama.cpp's older format.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;

use crate::error::{Fault, Result};
use crate::file::{InputFile, StoredTensor};
use crate::gguf::{GgufFile, TensorType, Value};
use crate::header_reader::HeaderReader;
use crate::limits;

const SUMS: &str = ".in_sum2";
const COUNTS: &str = ".counts";
const NOT_AN_IMATRIX: &str =
    "this is no imatrix; `llama-imatrix` and `python -m ckptforge.calibrate` write one";

pub struct ImatrixFile {
    pub file: Arc<InputFile>,
    /// By the name of their weight.
    pub entries: BTreeMap<String, ImatrixEntry>,
}

pub struct ImatrixEntry {
    /// For each expert and each column, the sum of squares of its input. The older format has a multiple of their
    /// means, as one flat list.
    pub sums: StoredTensor,
    /// The tokens that each expert has had. The older format lacks them.
    pub counts: Option<StoredTensor>,
}

impl ImatrixFile {
    /// Reads only the names and sizes.
    pub fn open(path: &Path) -> Result<ImatrixFile> {
        let file = Arc::new(InputFile::open(path)?);
        let entries = match GgufFile::read(&file)? {
            Some(gguf) => gguf_entries(gguf, path)?,
            None => older_entries(&file)?,
        };
        Ok(ImatrixFile { file, entries })
    }
}

fn gguf_entries(gguf: GgufFile, path: &Path) -> Result<BTreeMap<String, ImatrixEntry>> {
    if gguf.keys.get("general.type").and_then(Value::as_str) != Some("imatrix") {
        return Err(Fault::Unsuitable(NOT_AN_IMATRIX).at(path));
    }
    let floats = gguf.tensors.into_iter().filter(|(_, tensor)| tensor.kind == TensorType::F32);
    let mut tensors: BTreeMap<_, _> = floats.map(|(name, tensor)| (name, tensor.stored)).collect();
    let all_sums: Vec<_> = tensors.extract_if(.., |name, _| name.ends_with(SUMS)).collect();
    let entry = |(mut name, sums): (String, StoredTensor)| {
        name.truncate(name.len() - SUMS.len());
        match tensors.remove(&format!("{name}{COUNTS}")) {
            Some(counts) => Ok((name, ImatrixEntry { sums, counts: Some(counts) })),
            None => Err(Fault::Gguf("an entry has sums and no counts").at(path)),
        }
    };
    all_sums.into_iter().map(entry).collect()
}

/// The format is the number of entries, and for each: its name's length, its name, the number of calls, the number of
/// values, and the values in F32. It has no magic number, so a file is known by its first name.
fn older_entries(file: &Arc<InputFile>) -> Result<BTreeMap<String, ImatrixEntry>> {
    let unknown = || Fault::Unsuitable(NOT_AN_IMATRIX).at(file.path());
    let mut reader = HeaderReader::new(file);
    let count = if file.size() < 8 { 0 } else { reader.u32()? };
    if count == 0 || limits::TENSORS.check(count).is_err() {
        return Err(unknown());
    }
    let mut entries = BTreeMap::new();
    for _ in 0..count {
        let len = reader.u32()?;
        if len == 0 || limits::NAME_BYTES.check(len).is_err() {
            return Err(unknown());
        }
        let name = String::from_utf8(reader.take(len.into())?.into()).map_err(|_| unknown())?;
        let _calls = reader.u32()?;
        let values = reader.u32()?;
        let shape = vec![values as usize];
        let sums = StoredTensor { dtype: Dtype::F32, shape, file: file.clone(), offset: reader.position };
        reader.skip_data(4 * u64::from(values))?;
        if entries.insert(name, ImatrixEntry { sums, counts: None }).is_some() {
            return Err(Fault::Unsuitable("damaged imatrix: two entries have one name").at(file.path()));
        }
    }
    Ok(entries)
}
