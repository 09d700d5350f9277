//! Integer codes with a float scale, and maybe a zero point, for each group of a row.

mod decode;
mod encode;
mod rule;
mod search;

pub use self::decode::{Rows, Storage};
pub use self::rule::{GroupScales, Int4Rule};
