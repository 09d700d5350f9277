//! A GGUF with all its splits, opened as far as their headers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::read::{GgufFile, GgufTensor};
use super::record::{self, Listed, Record};
use super::splits::{COUNT_KEY, NUMBER_KEY, SplitName, TENSORS_KEY, first_splits_of};
use super::value::Keys;
use crate::error::{Fault, Result};
use crate::file::InputFile;
use crate::header::LFS_SIGNATURE;
use crate::limits;
use crate::location::{Pin, file_size, is_file, is_folder};
use crate::naming::{DCP_METADATA, gguf_stem, weights_stem};
use crate::remote::in_parallel;

#[derive(Default)]
pub struct StoredGguf {
    /// The files in order, each with ckptforge's record in it.
    pub files: Vec<(Arc<InputFile>, Record)>,
    /// Without the keys that only describe the files: alignment, splits and the record.
    pub keys: Keys,
    pub tensors: BTreeMap<String, GgufTensor>,
}

/// What a file says of its place among the splits.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    index: u64,
    count: u64,
    /// The tensors in all splits.
    tensors: Option<u64>,
}

impl StoredGguf {
    /// Opens the GGUF at `path`, which may be any of its splits or the name that they stand for. Returns `None` for
    /// anything else. A file is also known by its first bytes, since Ollama stores its models under their hashes.
    pub fn open(path: &Path) -> Result<Option<StoredGguf>> {
        let _pin = Pin::new(path)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut named = if gguf_stem(&name).is_some() {
            if is_folder(path).unwrap_or(false) {
                return Ok(None);
            }
            read(&locate(path)?)?
        } else {
            let is_known = weights_stem(&name).is_some() || name.ends_with(".json") || name == DCP_METADATA;
            if is_known || file_size(path)?.is_none_or(|size| size == 0) {
                return Ok(None);
            }
            let Some(file) = GgufFile::read(&Arc::new(InputFile::open(path)?))? else { return Ok(None) };
            file
        };
        let place = Place::take(&mut named.keys);
        let mut model = StoredGguf::default();
        let path = named.file.path().to_owned();
        if place.count == 1 {
            model.add(named, 1)?;
        } else {
            drop(named);
            model.add_splits(&path, place)?;
        }
        if place.tensors.is_some_and(|count| count != model.tensors.len() as u64) {
            return Err(Fault::Gguf("its splits have another number of tensors than they state").at(&path));
        }
        Ok(Some(model))
    }

    fn add_splits(&mut self, path: &Path, place: Place) -> Result<()> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let agrees =
            |split: &SplitName| split.count as u64 == place.count && split.number as u64 - 1 == place.index;
        let named = SplitName::parse(&name).filter(|split| split.number > 0).filter(agrees);
        let named = named.ok_or_else(|| Fault::RenamedSplit { count: place.count }.at(path))?;
        let names: Vec<String> =
            (1..=named.count).map(|number| SplitName { number, ..named }.render()).collect();
        let missing =
            Vec::from_iter(names.iter().filter(|name| !is_file(&path.with_file_name(name))).cloned());
        if !missing.is_empty() {
            return Err(Fault::MissingShards(missing).at(path));
        }
        for names in names.chunks(8) {
            for mut file in in_parallel(names, |name| read(&path.with_file_name(name)))? {
                if Place::take(&mut file.keys) != (Place { index: self.files.len() as u64, ..place }) {
                    return Err(
                        Fault::Gguf("it is no split of the same model as the others").at(file.file.path())
                    );
                }
                self.add(file, named.count)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, GgufFile { file, mut keys, tensors }: GgufFile, files: usize) -> Result<()> {
        let listed = tensors.iter().map(|(name, tensor)| Listed {
            name,
            kind: tensor.kind,
            shape: &tensor.stored.shape,
        });
        let record = record::take(&mut keys, files, &Vec::from_iter(listed));
        if self.files.is_empty() {
            self.keys = keys;
        }
        for (name, tensor) in tensors {
            if let Some(first) = self.tensors.insert(name.clone(), tensor) {
                let other = first.stored.file.path().display().to_string();
                return Err(Fault::InTwoFiles { tensor: name, other }.at(file.path()));
            }
        }
        limits::TENSORS.check(self.tensors.len()).map_err(|limit| Fault::from(limit).at(file.path()))?;
        self.files.push((file, record));
        Ok(())
    }
}

impl Place {
    /// llama-gguf-split leaves a count of 0 in a file that it has merged.
    fn take(keys: &mut Keys) -> Place {
        let mut take = |key| keys.shift_remove(key).and_then(|value| value.as_u64());
        Place {
            index: take(NUMBER_KEY).unwrap_or(0),
            count: take(COUNT_KEY).unwrap_or(1).max(1),
            tensors: take(TENSORS_KEY),
        }
    }
}

/// The file at `path` if there is one, and otherwise its first split.
fn locate(path: &Path) -> Result<PathBuf> {
    if file_size(path)?.is_some() {
        return Ok(path.into());
    }
    match &first_splits_of(path)?[..] {
        [] => Ok(path.into()),
        [first] => Ok(first.clone()),
        several => {
            let names =
                several.iter().map(|path| path.file_name().unwrap_or_default().to_string_lossy().into());
            Err(Fault::SeveralCandidates(names.collect()).at(path))
        }
    }
}

fn read(path: &Path) -> Result<GgufFile> {
    let file = Arc::new(InputFile::open(path)?);
    if let Some(gguf) = GgufFile::read(&file)? {
        return Ok(gguf);
    }
    let mut start = vec![0; file.size().min(LFS_SIGNATURE.len() as u64) as usize];
    file.read_without_prefetch(0, &mut start)?;
    Err(if start == LFS_SIGNATURE { Fault::LfsPointer } else { Fault::Gguf("it does not begin with `GGUF`") }
        .at(path))
}
