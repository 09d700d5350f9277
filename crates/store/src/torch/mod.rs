//! Files that `torch.save` wrote. They are read as data: nothing that a pickle names is run.
//!
//! The crates for this job give whole tensors only, and one embedding can take gigabytes. This reader
//! finds where each tensor's bytes lie, so that they stream like those of a safetensors file.

mod container;
mod cursor;
mod objects;
mod pickle;
mod read;
mod tensors;

pub(crate) use self::read::read;
