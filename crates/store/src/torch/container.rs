//! The two layouts of a PyTorch file: a zip archive since PyTorch 1.6, and bare pickles before.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};

use zip::{CompressionMethod, ZipArchive};

use super::cursor::{Cursor, missing_directory};
use super::objects::Pickle;
use super::tensors::Storage;
use super::{TorchFault, damaged, pickle};
use crate::error::{Error, Fault, Result};
use crate::file::InputFile;
use crate::header::LFS_SIGNATURE;
use crate::limits::Exceeded;

/// The number that an old file's first pickle holds.
const MAGIC: &[u8] = b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub(super) struct Container<'a> {
    pub pickle: Pickle,
    file: &'a InputFile,
    storages: Storages<'a>,
}

enum Storages<'a> {
    /// The archive, and the folder in it that holds everything.
    Zip(ZipArchive<Cursor<'a>>, String),
    /// The start and the length of each.
    Listed(HashMap<String, (u64, u64)>),
}

pub(super) fn open(file: &InputFile) -> Result<Container<'_>> {
    let mut cursor = Cursor::new(file);
    let start = cursor.fill_buf().map_err(|error| explain(file, error))?;
    let opened = if start.starts_with(b"PK\x03\x04") {
        open_zip(cursor)
    } else if start.windows(MAGIC.len()).take(16).any(|bytes| bytes == MAGIC) {
        open_pickles(cursor)
    } else if start.starts_with(LFS_SIGNATURE) {
        return Err(Fault::LfsPointer.at(file.path()));
    } else {
        Err(io::Error::other("it is neither a zip archive nor PyTorch's older format"))
    };
    let (pickle, storages) = opened.map_err(|error| explain(file, error))?;
    Ok(Container { pickle, file, storages })
}

impl Container<'_> {
    /// Where the storage `key` starts in the file, and its length.
    pub fn storage(&mut self, key: &str) -> Result<(u64, u64)> {
        let found = match &mut self.storages {
            Storages::Zip(archive, folder) => locate(archive, &format!("{folder}data/{key}")),
            Storages::Listed(listed) => listed.get(key).copied().ok_or_else(|| missing(key)),
        };
        match found.map_err(|error| explain(self.file, error))? {
            (start, len) if start.saturating_add(len) > self.file.size() => {
                let expected = start.saturating_add(len);
                Err(Fault::Truncated { expected, found: self.file.size() }.at(self.file.path()))
            }
            found => Ok(found),
        }
    }
}

fn open_zip(cursor: Cursor<'_>) -> io::Result<(Pickle, Storages<'_>)> {
    let directory_bytes = cursor.directory_bytes.clone();
    directory_bytes.set(Some(0));
    let mut archive = ZipArchive::new(cursor).map_err(|error| match error {
        zip::result::ZipError::Io(error) => error,
        _ => missing_directory(),
    })?;
    directory_bytes.set(None);
    let names = archive.file_names().filter_map(Result::ok);
    let folder = names.filter_map(|name| Some(name.strip_suffix("/data.pkl")?.to_owned() + "/")).next();
    let folder = folder.ok_or_else(|| missing("data.pkl"))?;
    let name = format!("{folder}data.pkl");
    locate(&mut archive, &name)?;

    if let Ok(entry) = archive.by_name(&format!("{folder}byteorder"))
        && io::read_to_string(entry.take(16))? != "little"
    {
        return Err(unsupported("it is big-endian"));
    }
    let mut entry = BufReader::new(archive.by_name(&name)?);
    let pickle = pickle::read(&mut entry)?;
    drop(entry);
    Ok((pickle, Storages::Zip(archive, folder)))
}

fn locate(archive: &mut ZipArchive<Cursor>, name: &str) -> io::Result<(u64, u64)> {
    let index = archive.index_for_name(name).ok_or_else(|| missing(name))?;
    if archive.by_index_data(index)?.compression() != CompressionMethod::Stored {
        return Err(unsupported("it was compressed after PyTorch saved it"));
    }
    let entry = archive.by_index(index)?;
    Ok((entry.data_start().ok_or_else(|| missing(name))?, entry.size()))
}

/// Five pickles: the magic number, a version, facts about the machine, the object, and the keys of its
/// storages. Those follow in that order, each after a count of its values.
fn open_pickles(mut cursor: Cursor<'_>) -> io::Result<(Pickle, Storages<'_>)> {
    (0..3).try_for_each(|_| pickle::read(&mut cursor).map(drop))?;
    let (pickle, keys) = (pickle::read(&mut cursor)?, pickle::read(&mut cursor)?);
    let storages = (0..pickle.objects.len()).filter_map(|id| Storage::read(&pickle, id));
    let sizes: HashMap<&str, Option<u64>> = storages.map(|storage| (storage.key, storage.bytes())).collect();

    let (mut listed, mut end) = (HashMap::new(), cursor.position);
    for key in keys.list(keys.root).ok_or_else(|| missing("its list of storages"))? {
        let key = keys.text(*key).unwrap_or_default();
        let len = sizes
            .get(key)
            .copied()
            .flatten()
            .ok_or_else(|| unsupported("a storage is of an unknown type"))?;
        listed.insert(key.to_owned(), (end.saturating_add(8), len));
        end = end.saturating_add(8).saturating_add(len);
    }
    Ok((pickle, Storages::Listed(listed)))
}

fn missing(name: &str) -> io::Error {
    io::Error::other(format!("`{name}` is missing"))
}

fn unsupported(what: &str) -> io::Error {
    io::Error::other(TorchFault::Unsupported(what.into()))
}

/// Unwraps our own errors, which pass through the readers as I/O errors. Any other is about the contents.
fn explain(file: &InputFile, error: io::Error) -> Error {
    if let Some(limit) = error.get_ref().and_then(|cause| cause.downcast_ref::<Exceeded>()) {
        return Fault::from(*limit).at(file.path());
    }
    error.downcast::<Error>().unwrap_or_else(|error| {
        let fault = error.downcast::<TorchFault>().unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => damaged("it ends too early"),
            _ => damaged(error),
        });
        Fault::Torch(fault).at(file.path())
    })
}
