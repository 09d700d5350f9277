//! From a GGUF's files to a [`Gguf`], and from that to what the engine writes.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use ckptforge_engine::{ChecksumTable, Contents, Manifest, Origin, Result, check_tensor_count};
use ckptforge_store::Container;
use ckptforge_store::gguf::{Description, Record, StoredGguf};

use crate::model::{Entry, Gguf};

/// What to tell the user if [`Opened::has_stale_record`].
pub const STALE_RECORD: &str =
    "another tool has quantised, split or merged the file, so ckptforge's record in it is ignored";

/// A GGUF on disk or on a server, of which only the headers have been read.
pub struct Opened {
    pub gguf: Gguf,
    /// Its manifest has the checksums from all splits.
    pub origin: Origin,
    /// Whether it has a record that is ignored, since another tool has quantised, split or merged it since.
    pub has_stale_record: bool,
    /// The names of the files whose headers differ from what their records say.
    pub changed_headers: Vec<String>,
}

/// Returns `None` if `path` names no GGUF.
pub fn open(path: &Path) -> Result<Option<Opened>> {
    let Some(StoredGguf { files, keys, tensors }) = StoredGguf::open(path)? else { return Ok(None) };
    let mut gguf = Gguf { keys, tensors: BTreeMap::new() };
    for (name, tensor) in tensors {
        let entry =
            Entry { kind: tensor.kind, data: tensor.stored.into(), sources: Vec::new(), keeps_type: false };
        gguf.tensors.insert(name, entry);
    }
    let has_stale_record = files.iter().any(|(_, record)| matches!(record, Record::Stale));
    let mut origin = Origin { path: path.into(), ..Origin::default() };
    let mut changed_headers = Vec::new();
    let mut checksums = Vec::new();
    for (file, record) in files {
        if let Record::Current { manifest, is_header_intact } = record
            && !has_stale_record
        {
            let own = Manifest::parse(&manifest, file.path())?;
            let is_same_run = origin.manifest.as_ref().is_none_or(|first| first.recipe == own.recipe);
            if !(is_header_intact && is_same_run) {
                changed_headers.push(file.path().file_name().unwrap_or_default().to_string_lossy().into());
            }
            checksums.push(own.crc32.clone());
            origin.manifest.get_or_insert(own);
        }
        origin.files.push(file);
    }
    if let Some(manifest) = &mut origin.manifest {
        manifest.crc32 = checksums.iter().flat_map(ChecksumTable::iter).collect();
    }
    Ok(Some(Opened { gguf, origin, has_stale_record, changed_headers }))
}

impl Gguf {
    /// The manifest lists the tensors in blocks under their type, as it lists weights under their layout.
    pub fn into_contents(self) -> Result<Contents> {
        check_tensor_count(self.tensors.len())?;
        let mut contents = Contents::default();
        let mut types = BTreeMap::new();
        for (name, entry) in self.tensors {
            entry.data.check_limits(&name)?;
            types.insert(name.clone(), entry.kind);
            if entry.is_in_blocks() {
                let tensors = vec![(name.clone(), entry.data)];
                contents.weights.push(name, entry.kind.name, tensors);
            } else {
                contents.checkpoint.tensors.insert(name, entry.data);
            }
        }
        contents.container = Container::Gguf(Arc::new(Description { keys: self.keys, types }));
        Ok(contents)
    }
}
