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
    /// The first of the texts that the statistics come from, if the file names any.
    pub dataset: Option<String>,
    /// How many chunks of text the model has read, or 0 if the file does not say.
    pub chunks: u32,
}

pub struct ImatrixEntry {
    /// For each expert and each column, the sum of squares of its input. The older format has a multiple of their
    /// means, as one flat list.
    pub sums: StoredTensor,
    /// The tokens that each expert has had. The older format lacks them.
    pub counts: Option<StoredTensor>,
    /// The multiple of the means that the older format holds. It is 0 in a GGUF.
    pub calls: u32,
}

impl ImatrixFile {
    /// Reads only the names and sizes.
    pub fn open(path: &Path) -> Result<ImatrixFile> {
        let file = Arc::new(InputFile::open(path)?);
        let Some(gguf) = GgufFile::read(&file)? else { return read_older(&file) };
        let datasets = gguf.keys.get("imatrix.datasets").and_then(Value::as_array);
        let dataset = datasets.and_then(|datasets| Some(datasets.iter().next()?.as_str()?.to_owned()));
        let chunks = gguf.keys.get("imatrix.chunk_count").and_then(Value::as_u64);
        let chunks = chunks.and_then(|chunks| chunks.try_into().ok()).unwrap_or(0);
        Ok(ImatrixFile { file, entries: gguf_entries(gguf, path)?, dataset, chunks })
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
            Some(counts) => Ok((name, ImatrixEntry { sums, counts: Some(counts), calls: 0 })),
            None => Err(Fault::Gguf("an entry has sums and no counts").at(path)),
        }
    };
    all_sums.into_iter().map(entry).collect()
}

/// The format is the number of entries, and for each: its name's length, its name, the number of calls, the number of
/// values, and the values in F32. The number of chunks and the dataset's name may follow. It has no magic number, so a
/// file is known by its first name.
fn read_older(file: &Arc<InputFile>) -> Result<ImatrixFile> {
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
        let calls = reader.u32()?;
        let values = reader.u32()?;
        let shape = vec![values as usize];
        let sums = StoredTensor { dtype: Dtype::F32, shape, file: file.clone(), offset: reader.position };
        reader.skip_data(4 * u64::from(values))?;
        if entries.insert(name, ImatrixEntry { sums, counts: None, calls }).is_some() {
            return Err(Fault::Unsuitable("damaged imatrix: two entries have one name").at(file.path()));
        }
    }
    let has_trailer = reader.require(reader.position + 8).is_ok();
    let chunks = if has_trailer { reader.u32()? } else { 0 };
    let len = if has_trailer { reader.u32()?.into() } else { 0 };
    let is_named =
        len > 0 && limits::NAME_BYTES.check(len).is_ok() && reader.require(reader.position + len).is_ok();
    let dataset = if is_named { Some(String::from_utf8_lossy(reader.take(len)?).into_owned()) } else { None };
    Ok(ImatrixFile { file: file.clone(), entries, dataset, chunks })
}
