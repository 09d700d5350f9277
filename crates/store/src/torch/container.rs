//! The two layouts of a PyTorch file: a zip archive since PyTorch 1.6, and bare pickles before.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};

use zip::{CompressionMethod, ZipArchive};

use super::cursor::{Cursor, missing_directory};
use super::objects::Pickle;
use super::pickle;
use super::tensors::Storage;
use crate::error::{Error, Fault, Result, TorchFault};
use crate::file::InputFile;
use crate::header::LFS_SIGNATURE;
use crate::limits::Exceeded;

/// The number that an old file's first pickle holds.
const MAGIC: &[u8] = b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// Where a storage's bytes lie in the file.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub start: u64,
    pub len: u64,
}

pub(super) struct Container<'a> {
    pub pickle: Pickle,
    file: &'a InputFile,
    storages: Storages<'a>,
}

enum Storages<'a> {
    /// The archive, and the folder in it that holds everything.
    Zip(ZipArchive<Cursor<'a>>, String),
    /// The older layout: each storage by its key.
    Listed(HashMap<String, Extent>),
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
    pub fn storage(&mut self, key: &str) -> Result<Extent> {
        let found = match &mut self.storages {
            Storages::Zip(archive, folder) => locate(archive, &format!("{folder}data/{key}")),
            Storages::Listed(listed) => listed.get(key).copied().ok_or_else(|| missing(key)),
        };
        match found.map_err(|error| explain(self.file, error))? {
            Extent { start, len } if start.saturating_add(len) > self.file.size() => {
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
        return Err(io::Error::other(TorchFault::BigEndian));
    }
    let pickle = pickle::read(&mut BufReader::new(archive.by_name(&name)?))?;
    Ok((pickle, Storages::Zip(archive, folder)))
}

fn locate(archive: &mut ZipArchive<Cursor>, name: &str) -> io::Result<Extent> {
    let index = archive.index_for_name(name).ok_or_else(|| missing(name))?;
    if archive.by_index_data(index)?.compression() != CompressionMethod::Stored {
        return Err(io::Error::other(TorchFault::Recompressed));
    }
    let entry = archive.by_index(index)?;
    Ok(Extent { start: entry.data_start().ok_or_else(|| missing(name))?, len: entry.size() })
}

/// The older layout has five pickles: the magic number, a version, facts about the machine, the object, and
/// the keys of its storages. The storages follow in the order of those keys, each after a count of its values.
fn open_pickles(mut cursor: Cursor<'_>) -> io::Result<(Pickle, Storages<'_>)> {
    for _ in 0..3 {
        pickle::read(&mut cursor)?;
    }
    let pickle = pickle::read(&mut cursor)?;
    let keys = pickle::read(&mut cursor)?;
    let storages = (0..pickle.objects.len()).filter_map(|id| Storage::read(&pickle, id));
    let sizes: HashMap<&str, Option<u64>> = storages.map(|storage| (storage.key, storage.bytes())).collect();

    let mut listed = HashMap::new();
    let mut end = cursor.position;
    for key in keys.list(keys.root).ok_or_else(|| missing("its list of storages"))? {
        let key = keys.text(*key).unwrap_or_default();
        let len =
            sizes.get(key).copied().flatten().ok_or_else(|| io::Error::other(TorchFault::UnknownStorage))?;
        listed.insert(key.to_owned(), Extent { start: end.saturating_add(8), len });
        end = end.saturating_add(8).saturating_add(len);
    }
    Ok((pickle, Storages::Listed(listed)))
}

fn missing(name: &str) -> io::Error {
    io::Error::other(format!("`{name}` is missing"))
}

/// Unwraps our own errors, which pass through the readers as I/O errors. Any other means damage.
fn explain(file: &InputFile, error: io::Error) -> Error {
    if let Some(limit) = error.get_ref().and_then(|cause| cause.downcast_ref::<Exceeded>()) {
        return Fault::from(*limit).at(file.path());
    }
    error.downcast::<Error>().unwrap_or_else(|error| {
        let fault = error.downcast::<TorchFault>().unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => TorchFault::Damaged("it ends too early".into()),
            _ => TorchFault::Damaged(error.to_string()),
        });
        Fault::Torch(fault).at(file.path())
    })
}
