//! A file on the Hub, read like one on disk.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use url::Url;

use super::chunks::CHUNK_BYTES;
use super::client::RemoteFile;
use super::failure::Failure;
use super::path::HubPath;
use crate::boundary::Boundary;
use crate::disk::DiskFile;
use crate::error::{Fault, Result};

/// The most that planning reads of a tensor. Such a read must not start the download of a file.
const PLANNING_READ_BYTES: usize = 4096;

pub(crate) struct HubFile {
    place: HubPath,
    path: PathBuf,
    pub size: u64,
    /// The copy in the local cache, which is read instead if there is one.
    pub cached: Option<DiskFile>,
    /// Tells this file's chunks from those of other open files.
    number: usize,
    redirected: Mutex<Option<Url>>,
    is_streaming: AtomicBool,
}

impl HubFile {
    pub fn open(place: HubPath, path: &Path) -> Result<HubFile> {
        static OPENED: AtomicUsize = AtomicUsize::new(0);
        place.is_folder(path)?;
        let size = place.size().ok_or_else(|| Fault::NotAFile.at(path))?;
        let cached =
            Boundary::file_in(&place.repository.snapshot, &place.name).and_then(|copy| DiskFile::open(&copy));
        Ok(HubFile {
            place,
            path: path.to_owned(),
            size,
            cached: cached.ok().filter(|cached| cached.size == size),
            number: OPENED.fetch_add(1, Relaxed),
            redirected: Mutex::default(),
            is_streaming: AtomicBool::new(false),
        })
    }

    /// The commit and the name. They are the same on every machine, whether or not the file is in its cache.
    pub fn stamp(&self) -> String {
        format!("{} {}", self.place.repository.commit, self.place.name)
    }

    /// Requests exactly these bytes.
    pub fn read_without_prefetch(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match &self.cached {
            Some(cached) => cached.read_at(offset, out),
            None => self.fetch(offset, out).map_err(|failure| failure.at(&self.path)),
        }
    }

    /// Reads whole chunks, and fetches the following ones while the caller works.
    pub fn read_at(self: &Arc<Self>, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        if self.cached.is_some() || (out.len() <= PLANNING_READ_BYTES && !self.is_streaming.load(Relaxed)) {
            return self.read_without_prefetch(offset, out);
        }
        self.is_streaming.store(true, Relaxed);
        while !out.is_empty() {
            let index = offset / CHUNK_BYTES;
            let within = (offset % CHUNK_BYTES) as usize;
            let chunks = &self.place.repository.chunks;
            let (chunk, ahead) = chunks.visit((self.number, index), self.size.div_ceil(CHUNK_BYTES));
            for (index, chunk) in ahead {
                let file = self.clone();
                // If this fails, the chunk stays empty and its reader fetches it again and gets the error.
                let _ = thread::Builder::new().spawn(move || {
                    let _ = file.fill(index, &mut chunk.lock().unwrap_or_else(PoisonError::into_inner));
                });
            }
            let mut bytes = chunk.lock().unwrap_or_else(PoisonError::into_inner);
            self.fill(index, &mut bytes).map_err(|failure| failure.at(&self.path))?;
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

    fn fill(&self, index: u64, bytes: &mut Vec<u8>) -> Result<(), Failure> {
        if !bytes.is_empty() {
            return Ok(());
        }
        let len = CHUNK_BYTES.min(self.size.saturating_sub(index * CHUNK_BYTES)) as usize;
        bytes.reserve_exact(len);
        bytes.resize(len, 0);
        self.fetch(index * CHUNK_BYTES, bytes).inspect_err(|_| bytes.clear())
    }

    fn fetch(&self, offset: u64, out: &mut [u8]) -> Result<(), Failure> {
        let HubPath { repository, name } = &self.place;
        let file = RemoteFile { url: repository.url(name)?, size: self.size, redirected: &self.redirected };
        repository.client.range(&file, offset, out)
    }
}
