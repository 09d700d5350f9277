//! Reads a binary header of unknown length from front to back, with few reads.

use crate::error::{Fault, Result};
use crate::file::InputFile;
use crate::limits;

/// The least that is read at a time. Over a network, each read is a request.
const WINDOW_BYTES: u64 = 64 << 10;

pub(crate) struct HeaderReader<'a> {
    pub file: &'a InputFile,
    pub position: u64,
    /// The bytes of the header so far, without the data that lies between its parts.
    header_bytes: u64,
    window: Vec<u8>,
    window_start: u64,
}

impl HeaderReader<'_> {
    pub fn new(file: &InputFile) -> HeaderReader<'_> {
        HeaderReader { file, position: 0, header_bytes: 0, window: Vec::new(), window_start: 0 }
    }

    pub fn check(&self, limit: limits::Limit, found: u64) -> Result<()> {
        limit.check(found).map_err(|limit| Fault::from(limit).at(self.file.path()))
    }

    /// Fails if the file is shorter than `end`.
    pub fn require(&self, end: u64) -> Result<()> {
        let found = self.file.size();
        if end <= found {
            Ok(())
        } else {
            Err(Fault::Truncated { expected: end, found }.at(self.file.path()))
        }
    }

    /// Moves past `len` bytes that are no part of the header.
    pub fn skip_data(&mut self, len: u64) -> Result<()> {
        self.position = self.position.saturating_add(len);
        self.require(self.position)
    }

    /// Moves past `len` bytes of the header.
    pub fn skip(&mut self, len: u64) -> Result<()> {
        self.skip_data(len)?;
        self.header_bytes += len;
        self.check(limits::HEADER_BYTES, self.header_bytes)
    }

    pub fn take(&mut self, len: u64) -> Result<&[u8]> {
        let start = self.position;
        self.skip(len)?;
        if self.position > self.window_start + self.window.len() as u64 {
            self.window = vec![0; len.max(WINDOW_BYTES).min(self.file.size() - start) as usize];
            self.window_start = start;
            self.file.read_without_prefetch(start, &mut self.window)?;
        }
        Ok(&self.window[(start - self.window_start) as usize..][..len as usize])
    }

    pub fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.take(4)?.as_chunks().0[0]))
    }

    pub fn u64(&mut self) -> Result<u64> {
        Ok(u64::from_le_bytes(self.take(8)?.as_chunks().0[0]))
    }
}
