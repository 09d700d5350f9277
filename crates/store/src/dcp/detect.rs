//! Whether a folder is to be read as a distributed checkpoint.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::error::{DcpFault, Fault, Result};
use crate::location::file_size;
use crate::naming::{
    DCP_METADATA, is_dcp_file, is_index, is_safetensors_file, is_torch_file, is_torch_index,
};

/// How the PyTorch files that hold a model begin. Trainers put others beside the shards, such as `common.pt`.
const MODEL_FILES: [&str; 4] = ["pytorch_model", "diffusion_pytorch_model", "model", "consolidated"];

/// `present` is the folder's listing, and `named` is the file in it that the user named, if any.
/// A model in another form beside the shards is preferred, with a warning.
pub(crate) fn is_meant(
    folder: &Path,
    present: &BTreeMap<String, PathBuf>,
    named: Option<&str>,
    warnings: &mut Vec<String>,
) -> Result<bool> {
    if let Some(named) = named {
        return Ok(named == DCP_METADATA);
    }
    let has = |wanted: fn(&str) -> bool| present.keys().any(|name| !name.contains('/') && wanted(name));
    let has_shards = has(is_dcp_file);
    if has(is_other_model) {
        if has_shards {
            warnings.push(format!(
                "the folder also holds a distributed checkpoint, which is left behind; to convert it, name its {DCP_METADATA}"
            ));
        }
        return Ok(false);
    }
    if !has_shards && has(is_torch_file) {
        return Ok(false);
    }
    if file_size(&folder.join(DCP_METADATA))?.is_some() {
        Ok(true)
    } else if !has_shards {
        Ok(false)
    } else if has(|name| name.starts_with("__") && name.ends_with(DCP_METADATA)) {
        Err(Fault::from(DcpFault::MetadataByRank).at(folder))
    } else {
        Err(Fault::from(DcpFault::NoMetadata).at(folder))
    }
}

fn is_other_model(name: &str) -> bool {
    let is_torch_model = is_torch_file(name) && MODEL_FILES.iter().any(|start| name.starts_with(start));
    is_safetensors_file(name) || is_index(name) || is_torch_index(name) || is_torch_model
}
