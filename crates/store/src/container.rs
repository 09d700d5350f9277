//! The kinds of weights file that ckptforge writes. The executor knows them only through [`Container`].

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;

use crate::destination::Destination;
use crate::error::{Fault, Result};
use crate::file::{InputFile, StoredTensor};
use crate::gguf::splits::SplitName;
use crate::gguf::{Description, GgufFile};
use crate::naming::{Naming, gguf_stem};
use crate::new_header::{FileNumber, HeaderEntry, NewHeader};
use crate::output::OutputFile;
use crate::source::Source;
use crate::tensor_name::TensorName;

/// The key in a single file's metadata for the record of how it was made.
pub const MANIFEST_KEY: &str = "ckptforge";

#[derive(Clone, Default)]
pub enum Container {
    #[default]
    Safetensors,
    Gguf(Arc<Description>),
}

impl Container {
    /// Each tensor is padded to a multiple of this.
    pub fn alignment(&self) -> u64 {
        match self {
            Container::Safetensors => 1,
            Container::Gguf(_) => Description::ALIGNMENT,
        }
    }

    /// Whether a destination that is no folder can have several weights files, side by side.
    pub fn has_splits(&self) -> bool {
        matches!(self, Container::Gguf(_))
    }

    /// A digest of whatever the headers say that follows from neither the tensors nor the recipe.
    pub fn fingerprint(&self) -> Option<u32> {
        match self {
            Container::Safetensors => None,
            Container::Gguf(description) => Some(description.fingerprint()),
        }
    }

    pub fn file_name(&self, destination: &Destination, naming: &Naming, file: FileNumber) -> String {
        let FileNumber { index, count } = file;
        match destination.file_stem() {
            Some(stem) if count > 1 => SplitName { stem, number: index + 1, count }.render(),
            _ => destination.file_name().unwrap_or_else(|| naming.shard(index, count)),
        }
    }

    /// The type and the shape that the header states for a tensor that is held in this `dtype` and `shape`.
    pub fn stated(&self, name: &str, dtype: Dtype, shape: &[usize]) -> (String, Vec<usize>) {
        match self {
            Container::Safetensors => (dtype.to_string(), shape.into()),
            Container::Gguf(description) => {
                (description.types[name].to_string(), description.types[name].shape_of(shape))
            }
        }
    }

    /// The bytes that `header` takes, with its padding.
    pub fn room<'a>(
        &self,
        header: NewHeader<impl Iterator<Item = (TensorName<'a>, HeaderEntry<'a>)> + Clone>,
    ) -> Result<u64, Fault> {
        match self {
            Container::Safetensors => header.room(),
            Container::Gguf(description) => Ok(gguf_header(description, header)?.len() as u64),
        }
    }

    /// Fills the first `room` bytes of `file` with `header`.
    pub fn write_header<'a>(
        &self,
        header: NewHeader<impl Iterator<Item = (TensorName<'a>, HeaderEntry<'a>)> + Clone>,
        file: &OutputFile,
        room: u64,
    ) -> Result<()> {
        let Container::Gguf(description) = self else { return header.write(file, room) };
        let bytes = gguf_header(description, header).map_err(|fault| fault.at(file.path()))?;
        assert_eq!(bytes.len() as u64, room, "only checksums have changed, and those have one length");
        file.write_at(0, &bytes)
    }

    /// The tensors of the one weights file at `path`, as they are stored.
    pub fn tensors_in(path: &Path) -> Result<BTreeMap<String, StoredTensor>> {
        if gguf_stem(&path.to_string_lossy()).is_none() {
            return Ok(Source::open(path)?.tensors);
        }
        let tensors =
            GgufFile::read(&Arc::new(InputFile::open(path)?))?.into_iter().flat_map(|file| file.tensors);
        Ok(tensors.map(|(name, tensor)| (name, tensor.stored)).collect())
    }
}

fn gguf_header<'a>(
    description: &Description,
    header: NewHeader<impl Iterator<Item = (TensorName<'a>, HeaderEntry<'a>)>>,
) -> Result<Vec<u8>, Fault> {
    let tensors = Vec::from_iter(header.tensors.map(|(name, entry)| (name.whole(), entry)));
    let tensors = tensors.iter().map(|(name, entry)| (&**name, *entry));
    description.header(header.file, &header.metadata[MANIFEST_KEY], tensors)
}
