//! Files that `torch.save` wrote. They are read as data: nothing that a pickle names is run.
//!
//! The crates for this job give whole tensors only, and one embedding can take gigabytes. This reader
//! finds where each tensor's bytes lie, so that they stream like those of a safetensors file.

mod container;
mod cursor;
mod objects;
mod pickle;
mod strided;
mod tensors;

use std::sync::Arc;

pub(crate) use self::strided::Strided;
use self::tensors::View;
use crate::error::{Fault, Result, some_of};
use crate::file::InputFile;
use crate::header::{METADATA_KEY, data_size};
use crate::limits;
use crate::source::StoredTensor;

pub(crate) const EXTENSIONS: [&str; 4] = [".bin", ".pt", ".pth", ".ckpt"];

/// Reordering reads all over a tensor, which the chunks in memory must then be able to hold.
const REMOTE_REORDER_BYTES: u64 = 16 << 20;

pub(crate) fn has_extension(name: &str) -> bool {
    EXTENSIONS.iter().any(|extension| name.ends_with(extension))
}

/// Why a PyTorch file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TorchFault {
    #[error("not a PyTorch file, or a damaged one: {0}; download or copy it again")]
    Damaged(String),
    #[error("{0}, which is not supported; load it in PyTorch and save it as safetensors")]
    Unsupported(String),
    #[error("holds no dictionary of tensors; for a whole model or TorchScript, save its state_dict()")]
    NoTensors,
}

fn damaged(why: impl ToString) -> TorchFault {
    TorchFault::Damaged(why.to_string())
}

/// Every tensor in `file`. What else it holds is named in `warnings`.
pub(crate) fn read(file: &Arc<InputFile>, warnings: &mut Vec<String>) -> Result<Vec<(String, StoredTensor)>> {
    let mut container = container::open(file)?;
    let found = tensors::collect(&container.pickle).map_err(|fault| Fault::Torch(fault).at(file.path()))?;
    let shown = file.path().display();
    if !found.others.is_empty() {
        warnings.push(format!("{shown}: left out, not being tensors: {}", some_of(&found.others)));
    }
    if let Some(key) = found.beside_others {
        let advice = format!("take them alone with `rename --drop` and `--strip-prefix {key}.`");
        warnings
            .push(format!("{shown}: the weights seem to be under `{key}`, beside other tensors; {advice}"));
    }
    let place = |(name, view): (String, View)| {
        limits::check_tensor(&name, &view.shape)
            .map_err(|limit| Fault::beyond(&name, limit).at(file.path()))?;
        let storage = container.storage(&view.storage)?;
        let placed = if name == METADATA_KEY {
            Err("has a name that safetensors reserves")
        } else {
            place(file, view, storage)
        };
        match placed {
            Ok(tensor) => Ok((name, tensor)),
            Err(problem) => Err(Fault::Tensor { tensor: name, problem: problem.into() }.at(file.path())),
        }
    };
    let tensors: Vec<_> = found.tensors.into_iter().map(place).collect::<Result<_>>()?;
    let sizes = tensors.iter().filter_map(|(_, tensor)| data_size(tensor.dtype, &tensor.shape));
    limits::check_expansion(sizes, file.size()).map_err(|limit| Fault::from(limit).at(file.path()))?;
    Ok(tensors)
}

/// Finds `view` in the storage that takes `len` bytes from `start`.
fn place(file: &Arc<InputFile>, view: View, (start, len): (u64, u64)) -> Result<StoredTensor, &'static str> {
    let View { dtype, shape, strides, offset, .. } = view;
    let size = data_size(dtype, &shape).ok_or("has an impossible shape")?;
    if size == 0 {
        return Ok(StoredTensor { dtype, shape, file: file.clone(), offset: 0 });
    }
    let width = dtype.bitsize() as u64 / 8;
    let axes: Vec<(u64, u64)> =
        shape.iter().map(|size| *size as u64).zip(strides).filter(|(size, _)| *size > 1).collect();
    let last =
        axes.iter().try_fold(offset, |at, (size, stride)| at.checked_add((size - 1).checked_mul(*stride)?));
    let end = last.and_then(|last| last.checked_add(1)?.checked_mul(width)).filter(|end| *end <= len);
    let span = end.ok_or("reaches beyond its storage, so the file is damaged")? - offset * width;

    let start = start + offset * width;
    let in_order = axes.iter().rev().try_fold(1, |run, (size, stride)| (*stride == run).then(|| run * size));
    if in_order.is_some() {
        return Ok(StoredTensor { dtype, shape, file: file.clone(), offset: start });
    }
    if file.is_remote() && span > REMOTE_REORDER_BYTES {
        return Err("is large and stored out of order, so it cannot be streamed; download the file");
    }
    let file = InputFile::reordered(Strided { file: file.clone(), start, width, axes }, size);
    Ok(StoredTensor { dtype, shape, file: Arc::new(file), offset: 0 })
}
