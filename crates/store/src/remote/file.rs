//! A remote file, read in chunks that are fetched ahead.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock, PoisonError};
use std::thread;

use super::chunks::{CHUNK_BYTES, Chunks};
use crate::bucket::{Object, ObjectInfo};
use crate::error::{Fault, Result};
use crate::hub::HubPath;

/// The most that planning reads of a tensor. Such a read must not start the download of a file.
const PLANNING_READ_BYTES: usize = 4096;

/// One store for all files, so that memory does not grow with their number.
static CHUNKS: LazyLock<Chunks> = LazyLock::new(Chunks::default);

pub(crate) struct RemoteFile {
    place: Place,
    path: PathBuf,
    pub size: u64,
    /// Tells this file's chunks from those of other open files.
    number: usize,
    is_streaming: AtomicBool,
}

enum Place {
    Hub(HubPath),
    Bucket(Object, ObjectInfo),
}

impl RemoteFile {
    pub fn on_hub(place: HubPath, size: u64, path: &Path) -> RemoteFile {
        RemoteFile::new(Place::Hub(place), size, path)
    }

    pub fn in_bucket(object: Object, path: &Path) -> Result<RemoteFile> {
        let info = object.info()?.ok_or_else(|| Fault::NotFound.at(path))?;
        let size = info.size;
        Ok(RemoteFile::new(Place::Bucket(object, info), size, path))
    }

    fn new(place: Place, size: u64, path: &Path) -> RemoteFile {
        static OPENED: AtomicUsize = AtomicUsize::new(0);
        let number = OPENED.fetch_add(1, Relaxed);
        RemoteFile { place, path: path.to_owned(), size, number, is_streaming: AtomicBool::new(false) }
    }

    /// Text that changes with the contents, and is the same on every machine.
    pub fn stamp(&self) -> String {
        match &self.place {
            Place::Hub(place) => place.stamp(),
            Place::Bucket(_, info) => format!("{} {}", info.stamp, self.path.display()),
        }
    }

    /// Requests exactly these bytes.
    pub fn read_without_prefetch(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match &self.place {
            _ if out.is_empty() => Ok(()),
            Place::Hub(place) => place.read(offset, out, &self.path),
            Place::Bucket(object, info) => object.read(info, offset, out),
        }
    }

    /// Reads whole chunks, and fetches the following ones while the caller works.
    pub fn read_at(self: &Arc<Self>, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        if out.len() <= PLANNING_READ_BYTES && !self.is_streaming.load(Relaxed) {
            return self.read_without_prefetch(offset, out);
        }
        self.is_streaming.store(true, Relaxed);
        while !out.is_empty() {
            let index = offset / CHUNK_BYTES;
            let within = (offset % CHUNK_BYTES) as usize;
            let (chunk, ahead) = CHUNKS.visit((self.number, index), self.size.div_ceil(CHUNK_BYTES));
            for (index, chunk) in ahead {
                let file = self.clone();
                // If this fails, the chunk stays empty and its reader fetches it again and gets the error.
                let _ = thread::Builder::new().spawn(move || {
                    let _ = file.fill(index, &mut chunk.lock().unwrap_or_else(PoisonError::into_inner));
                });
            }
            let mut bytes = chunk.lock().unwrap_or_else(PoisonError::into_inner);
            self.fill(index, &mut bytes)?;
            let len = out.len().min(bytes.len().saturating_sub(within));
            if len == 0 {
                let expected = offset + out.len() as u64;
                return Err(Fault::Truncated { expected, found: self.size }.at(&self.path));
            }
            out[..len].copy_from_slice(&bytes[within..][..len]);
            offset += len as u64;
            out = &mut out[len..];
        }
        Ok(())
    }

    fn fill(&self, index: u64, bytes: &mut Vec<u8>) -> Result<()> {
        if !bytes.is_empty() {
            return Ok(());
        }
        let len = CHUNK_BYTES.min(self.size.saturating_sub(index * CHUNK_BYTES)) as usize;
        bytes.reserve_exact(len);
        bytes.resize(len, 0);
        self.read_without_prefetch(index * CHUNK_BYTES, bytes).inspect_err(|_| bytes.clear())
    }
}
