//! The two layouts of a PyTorch file: a zip archive since PyTorch 1.6, and bare pickles before.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};

use zip::{CompressionMethod, ZipArchive};

use super::cursor::{Cursor, LEAST_WINDOW_BYTES, WINDOW_BYTES, missing_directory};
use super::objects::Pickle;
use super::pickle;
use super::tensors::Storage;
use crate::error::{Error, Fault, Result, TorchFault};
use crate::file::InputFile;
use crate::header::LFS_SIGNATURE;
use crate::limits::{Exceeded, Limit};
use crate::remote::in_parallel;

pub(super) const ZIP_ENTRY: &[u8] = b"PK\x03\x04";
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

/// Reads a file that is one pickle and nothing else. `limit` bounds the memory that its objects take.
pub(crate) fn read_pickle(file: &InputFile, limit: Limit) -> Result<Pickle> {
    /// The whole file is wanted, so a server is asked for it in large pieces.
    const READ_BYTES: u64 = 1 << 20;
    let mut cursor = Cursor::new(file, READ_BYTES);
    if cursor.fill_buf().map_err(|error| explain(file, error))?.starts_with(LFS_SIGNATURE) {
        return Err(Fault::LfsPointer.at(file.path()));
    }
    pickle::read_within(&mut cursor, limit).map_err(|error| explain(file, error))
}

/// Opens `file`, reading `window_bytes` of it at a time.
pub(super) fn open(file: &InputFile, window_bytes: u64) -> Result<Container<'_>> {
    let mut cursor = Cursor::new(file, window_bytes);
    let start = cursor.fill_buf().map_err(|error| explain(file, error))?;
    let opened = if start.starts_with(ZIP_ENTRY) {
        open_zip(file, cursor)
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
    /// Where the storage of each of `keys` lies.
    pub fn storages<'k>(&self, keys: impl Iterator<Item = &'k str>) -> Result<Vec<Extent>> {
        let file = self.file;
        let extents = match &self.storages {
            Storages::Zip(archive, folder) => {
                let entries = keys.map(|key| entry(archive, &format!("{folder}data/{key}")));
                let entries: Vec<Entry> =
                    entries.collect::<io::Result<_>>().map_err(|error| explain(file, error))?;
                // Each entry's own header says where its data starts, so on a server each takes a request.
                if file.is_remote() {
                    in_parallel(&entries, |entry| entry.extent(file))?
                } else {
                    entries.iter().map(|entry| entry.extent(file)).collect::<Result<_>>()?
                }
            }
            Storages::Listed(listed) => {
                let extents =
                    keys.map(|key| listed.get(key).copied().ok_or_else(|| explain(file, missing(key))));
                extents.collect::<Result<_>>()?
            }
        };
        extents.iter().try_for_each(|extent| require(file, extent.start.saturating_add(extent.len)))?;
        Ok(extents)
    }
}

fn require(file: &InputFile, end: u64) -> Result<()> {
    if end <= file.size() {
        Ok(())
    } else {
        Err(Fault::Truncated { expected: end, found: file.size() }.at(file.path()))
    }
}

/// What a zip directory says of one file in the archive.
struct Entry {
    header_start: u64,
    len: u64,
    /// PyTorch writes zero if it is told not to compute them.
    crc32: u32,
}

impl Entry {
    /// The header has 30 bytes, which end in the lengths of the name and the extra field that follow them.
    fn extent(&self, file: &InputFile) -> Result<Extent> {
        let mut header = [0; 30];
        let end = self.header_start.saturating_add(header.len() as u64);
        require(file, end)?;
        file.read_without_prefetch(self.header_start, &mut header)?;
        if !header.starts_with(ZIP_ENTRY) {
            return Err(explain(file, io::Error::other("its zip directory points at no entry")));
        }
        let lengths = header[26..].as_chunks().0.iter().map(|bytes| u64::from(u16::from_le_bytes(*bytes)));
        Ok(Extent { start: end + lengths.sum::<u64>(), len: self.len })
    }
}

fn open_zip<'a>(file: &'a InputFile, cursor: Cursor<'a>) -> io::Result<(Pickle, Storages<'a>)> {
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
    let pickled = entry(&archive, &name)?;

    if let Ok(order) = entry(&archive, &format!("{folder}byteorder"))
        && io::read_to_string(contents(file, &order)?.take(16))? != "little"
    {
        return Err(io::Error::other(TorchFault::BigEndian));
    }
    // The zip crate checks an entry's CRC, and takes a missing one for a wrong one.
    let pickle = if pickled.crc32 == 0 {
        pickle::read(&mut contents(file, &pickled)?)?
    } else {
        pickle::read(&mut BufReader::new(archive.by_name(&name)?))?
    };
    Ok((pickle, Storages::Zip(archive, folder)))
}

fn entry(archive: &ZipArchive<Cursor>, name: &str) -> io::Result<Entry> {
    let entry = archive.by_index_data(archive.index_for_name(name).ok_or_else(|| missing(name))?)?;
    if entry.compression() != CompressionMethod::Stored || entry.encrypted() {
        return Err(io::Error::other(TorchFault::Recompressed));
    }
    Ok(Entry { header_start: entry.header_start(), len: entry.size(), crc32: entry.crc32() })
}

fn contents<'a>(file: &'a InputFile, entry: &Entry) -> io::Result<impl BufRead + use<'a>> {
    let Extent { start, len } = entry.extent(file).map_err(io::Error::other)?;
    let mut cursor = Cursor::new(file, len.clamp(LEAST_WINDOW_BYTES, WINDOW_BYTES));
    cursor.position = start;
    Ok(cursor.take(len))
}

/// The older layout has five pickles: the magic number, a version, facts about the machine, the object, and
/// the keys of its storages. The storages follow in the order of those keys, each after a count of its values.
fn open_pickles(mut cursor: Cursor<'_>) -> io::Result<(Pickle, Storages<'_>)> {
    for _ in 0..3 {
        pickle::read(&mut cursor)?;
    }
    let pickle = pickle::read(&mut cursor)?;
    let keys = pickle::read(&mut cursor)?;
    let storages = pickle.objects.ids().filter_map(|id| Storage::read(&pickle, id));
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
