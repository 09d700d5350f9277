//! Reads a file in order, for the zip and pickle readers.

use std::cell::Cell;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::rc::Rc;

use crate::file::InputFile;
use crate::limits::{HEADER_BYTES, TENSORS};

/// The least that is read of a whole file at a time. Over a network, each read is a request.
pub(super) const WINDOW_BYTES: u64 = 16 << 10;
/// Enough for the pickle of one tensor, or for the directory of its archive.
pub(super) const LEAST_WINDOW_BYTES: u64 = 1 << 10;

/// The record that ends a large zip directory. Its first 40 bytes end in two counts of the entries.
const ZIP64_END: &[u8] = b"PK\x06\x06";
const ZIP64_END_BYTES: usize = 40;

/// A buffered reader. Unlike a `BufReader`, it keeps its buffer across a seek.
pub(super) struct Cursor<'a> {
    file: &'a InputFile,
    pub position: u64,
    window: Vec<u8>,
    window_start: u64,
    /// How much is read at a time.
    window_bytes: u64,
    /// While a zip directory is being read, how many bytes that has taken. Without a bound, the zip crate
    /// would search the whole file for the directory, and reserve memory for every entry that it claims.
    pub directory_bytes: Rc<Cell<Option<u64>>>,
}

impl<'a> Cursor<'a> {
    pub fn new(file: &'a InputFile, window_bytes: u64) -> Cursor<'a> {
        Cursor {
            file,
            position: 0,
            window: Vec::new(),
            window_start: 0,
            window_bytes,
            directory_bytes: Rc::default(),
        }
    }

    fn refill(&mut self) -> io::Result<()> {
        let len = self.window_bytes.min(self.file.size().saturating_sub(self.position));
        self.directory_bytes.update(|read| read.map(|read| read + len));
        HEADER_BYTES.check(self.directory_bytes.get().unwrap_or(0)).map_err(|_| missing_directory())?;
        let mut window = vec![0; len as usize];
        self.file
            .read_without_prefetch(self.position.min(self.file.size()), &mut window)
            .map_err(io::Error::other)?;
        self.window = window;
        self.window_start = self.position;
        Ok(())
    }
}

pub(super) fn missing_directory() -> io::Error {
    io::Error::other("its zip directory is missing, as in a file that was cut short")
}

impl BufRead for Cursor<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let end = self.window_start + self.window.len() as u64;
        let wanted = self.position.saturating_add(ZIP64_END_BYTES as u64).min(self.file.size());
        if self.position < self.window_start || wanted.max(self.position) > end {
            self.refill()?;
        }
        Ok(&self.window[(self.position - self.window_start) as usize..])
    }

    fn consume(&mut self, len: usize) {
        self.position += len as u64;
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let is_in_directory = self.directory_bytes.get().is_some();
        let mut bytes = self.fill_buf()?;
        if is_in_directory && bytes.starts_with(ZIP64_END) {
            let counts = bytes.get(24..ZIP64_END_BYTES).unwrap_or_default().as_chunks().0;
            let most = counts.iter().map(|count| u64::from_le_bytes(*count)).max();
            TENSORS.check(most.unwrap_or(0)).map_err(io::Error::other)?;
        }
        let len = bytes.read(out)?;
        self.consume(len);
        Ok(len)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(delta) => self.file.size().checked_add_signed(delta),
            SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
        };
        self.position = position.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(self.position)
    }
}
