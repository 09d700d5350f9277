//! The sums of a merge, as lazy tensors. Each is computed in F32, a block at a time.

mod dense;
mod factor;
mod magnitude;
mod product;
mod values;

pub(crate) use self::dense::add_dense;
pub(crate) use self::factor::Factor;
pub(crate) use self::magnitude::{Axis, Magnitude};
pub(crate) use self::product::Product;
pub(crate) use self::values::Named;
