//! One file of weights, in either container, opened as far as its header.

use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::file::{InputFile, StoredTensor};
use crate::header::{Header, Metadata};
use crate::naming::is_torch_file;
use crate::torch;

pub(crate) struct WeightsFile {
    pub file: Arc<InputFile>,
    pub tensors: Vec<(String, StoredTensor)>,
    pub metadata: Metadata,
    /// The tensors whose values cannot be had, each with the reason.
    pub unreadable: Vec<(String, Error)>,
    pub warnings: Vec<String>,
}

impl WeightsFile {
    pub fn open(path: &Path) -> Result<WeightsFile> {
        let file = Arc::new(InputFile::open(path)?);
        let mut unreadable = Vec::new();
        let mut warnings = Vec::new();
        let (tensors, metadata) = if is_torch_file(&path.to_string_lossy()) {
            (torch::read(&file, &mut unreadable, &mut warnings)?, [("format".into(), "pt".into())].into())
        } else {
            read_safetensors(&file)?
        };
        Ok(WeightsFile { file, tensors, metadata, unreadable, warnings })
    }
}

fn read_safetensors(file: &Arc<InputFile>) -> Result<(Vec<(String, StoredTensor)>, Metadata)> {
    let (header, data_start) = Header::read(file)?;
    let tensors = header.tensors.into_iter().map(|(name, info)| {
        let offset = data_start + info.data_offsets.0 as u64;
        (name, StoredTensor { dtype: info.dtype, shape: info.shape, file: file.clone(), offset })
    });
    Ok((tensors.collect(), header.metadata))
}
