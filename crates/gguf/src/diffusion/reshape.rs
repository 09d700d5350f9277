//! Tensors that are stored as rows of 256 values, with their own shape in a key.

use ckptforge_engine::{Result, Spec, Tensor, clipped, limits};
use ckptforge_store::gguf::{Array, Keys, Value, ValueType};

use super::error::DenoiserError;

/// The name of the tensor follows this.
pub(super) const SHAPE_KEY: &str = "comfy.gguf.orig_shape.";

/// The values in a block of a K type.
const ROW: usize = 256;

/// Cuts the tensor into rows that fit every type, if its own do not and it fills at least two.
pub(super) fn cut_into_rows(name: &str, tensor: Tensor, keys: &mut Keys) -> Result<Tensor> {
    let values = tensor.spec.values() as usize;
    let shape = &tensor.spec.shape;
    let has_other_rows =
        (2..=4).contains(&shape.len()) && shape.last().is_some_and(|width| !width.is_multiple_of(ROW));
    if !has_other_rows || !values.is_multiple_of(ROW) || values < 2 * ROW {
        return Ok(tensor);
    }
    let sides: Result<Vec<i32>, _> = shape.iter().map(|side| i32::try_from(*side)).collect();
    let sides = sides.map_err(|_| DenoiserError::TooLong(clipped(name)))?;
    keys.insert(format!("{SHAPE_KEY}{name}"), Array::new(ValueType::I32, sides).into());
    let spec = Spec::new(tensor.spec.dtype, [values / ROW, ROW]);
    Ok(tensor.viewed_as(spec))
}

/// The tensor in the shape that its key records, or `None` if that is no shape of its values.
pub(super) fn restore(name: &str, tensor: &Tensor, recorded: &Value) -> Option<Tensor> {
    let sides = recorded.as_array().filter(|sides| limits::RANK.check(sides.len()).is_ok())?;
    let shape: Vec<usize> = sides.iter().map(|side| side.as_u64()?.try_into().ok()).collect::<Option<_>>()?;
    limits::check_tensor(name, &shape).ok()?;
    let spec = Spec::new(tensor.spec.dtype, shape);
    (spec.values() == tensor.spec.values()).then(|| tensor.clone().viewed_as(spec))
}
