//! Files that `torch.save` wrote. They are read as data: nothing that a pickle names is run.
//!
//! The crates for this job give whole tensors only, and one embedding can take gigabytes. This reader
//! finds where each tensor's bytes lie, so that they stream like those of a safetensors file.

mod container;
mod cursor;
mod dtypes;
mod embedded;
mod heap;
mod memo;
mod objects;
mod pickle;
mod read;
mod tensors;

pub(crate) use self::container::read_pickle;
pub(crate) use self::dtypes::dtype;
pub(crate) use self::embedded::read_embedded;
pub(crate) use self::heap::{Id, Object};
pub(crate) use self::objects::Pickle;
pub(crate) use self::read::{count_fp4_values, read};
