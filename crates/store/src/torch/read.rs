//! Finds where the bytes of each tensor lie in a PyTorch file.

use std::sync::Arc;

use safetensors::Dtype;

use super::container::{self, Extent};
use super::cursor::WINDOW_BYTES;
use super::tensors::{self, View};
use crate::error::{Error, Fault, Result, TensorFault, some_of};
use crate::file::{InputFile, StoredTensor};
use crate::header::{METADATA_KEY, data_size};
use crate::limits;
use crate::strided::{Axis, Strided};

/// The largest strided tensor that is read from a server. Reordering reads all over a tensor, so the
/// chunks that are kept in memory must be able to hold all of it.
const REMOTE_REORDER_BYTES: u64 = 16 << 20;

/// Every tensor in `file`. What else it holds is named in `warnings`.
pub(crate) fn read(
    file: &Arc<InputFile>,
    unreadable: &mut Vec<(String, Error)>,
    warnings: &mut Vec<String>,
) -> Result<Vec<(String, StoredTensor)>> {
    let container = container::open(file, WINDOW_BYTES)?;
    let found = tensors::collect(&container.pickle).map_err(|fault| Fault::Torch(fault).at(file.path()))?;
    unreadable.extend(
        found.unreadable.into_iter().map(|(name, fault)| (name, Fault::Torch(fault).at(file.path()))),
    );
    let shown = file.path().display();
    if !found.others.is_empty() {
        warnings.push(format!("{shown}: left out, not being tensors: {}", some_of(&found.others)));
    }
    if let Some(key) = found.beside_others {
        let advice = format!("take them alone with `rename --drop` and `--strip-prefix {key}.`");
        warnings
            .push(format!("{shown}: the weights seem to be under `{key}`, beside other tensors; {advice}"));
    }
    let storages = container.storages(found.tensors.iter().map(|(_, view)| view.storage.as_str()))?;
    let place = |((name, view), storage): ((String, View), Extent)| {
        let refuse = |problem| Fault::tensor(&name, problem).at(file.path());
        limits::check_tensor(&name, &view.shape).map_err(|limit| refuse(TensorFault::Limit(limit)))?;
        if name == METADATA_KEY {
            return Err(refuse(TensorFault::ReservedName));
        }
        let tensor = place(file, view, storage).and_then(count_fp4_values).map_err(refuse)?;
        Ok((name, tensor))
    };
    let tensors: Vec<_> = found.tensors.into_iter().zip(storages).map(place).collect::<Result<_>>()?;
    let sizes = tensors.iter().filter_map(|(_, tensor)| data_size(tensor.dtype, &tensor.shape));
    limits::check_expansion(sizes, file.size()).map_err(|limit| Fault::from(limit).at(file.path()))?;
    Ok(tensors)
}

/// PyTorch's shapes count the pairs of FP4 values that fill a byte, and those of safetensors count the values.
pub(crate) fn count_fp4_values(mut tensor: StoredTensor) -> Result<StoredTensor, TensorFault> {
    if tensor.dtype == Dtype::F4 {
        *tensor.shape.last_mut().ok_or(TensorFault::ImpossibleShape(Vec::new()))? *= 2;
    }
    Ok(tensor)
}

/// Locates `view` in `storage`, and keeps PyTorch's shape. A view that is not in row order gets a file that reorders it.
pub(super) fn place(file: &Arc<InputFile>, view: View, storage: Extent) -> Result<StoredTensor, TensorFault> {
    if view.dtype == Dtype::F4 {
        let tensor = place(file, View { dtype: Dtype::U8, ..view }, storage)?;
        return Ok(StoredTensor { dtype: Dtype::F4, ..tensor });
    }
    let View { dtype, shape, strides, offset, .. } = view;
    let size = data_size(dtype, &shape).ok_or_else(|| TensorFault::ImpossibleShape(shape.clone()))?;
    if size == 0 {
        return Ok(StoredTensor { dtype, shape, file: file.clone(), offset: 0 });
    }
    let width = dtype.bitsize() as u64 / 8;
    let axes = shape.iter().zip(strides).map(|(size, stride)| Axis { size: *size as u64, stride });
    let axes: Vec<Axis> = axes.filter(|axis| axis.size > 1).collect();
    let last =
        axes.iter().try_fold(offset, |at, axis| at.checked_add((axis.size - 1).checked_mul(axis.stride)?));
    let end = last.and_then(|last| last.checked_add(1)?.checked_mul(width)).filter(|end| *end <= storage.len);
    let span = end.ok_or(TensorFault::BeyondStorage)? - offset * width;

    let start = storage.start + offset * width;
    let in_order = axes.iter().rev().try_fold(1, |run, axis| (axis.stride == run).then(|| run * axis.size));
    if in_order.is_some() {
        return Ok(StoredTensor { dtype, shape, file: file.clone(), offset: start });
    }
    if file.is_remote() && span > REMOTE_REORDER_BYTES {
        return Err(TensorFault::NotStreamable);
    }
    let file = InputFile::reordered(file.clone(), Strided { start, width, axes }, size);
    Ok(StoredTensor { dtype, shape, file: Arc::new(file), offset: 0 })
}
