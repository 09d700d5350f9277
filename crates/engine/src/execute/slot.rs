//! A tensor's place in an output file.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use ckptforge_store::{HeaderEntry, OutputFile, TensorName};

use crate::checksum::Checksum;
use crate::error::{Error, Result};
use crate::spec::Spec;

#[derive(Debug, thiserror::Error)]
enum Mismatch {
    #[error(
        "tensor `{name}` has checksum {found}, but {expected} was recorded for it; the source is damaged"
    )]
    Checksum { name: String, expected: Checksum, found: Checksum },
    #[error("tensor `{name}` came to another size than the {size} bytes planned; did the source change?")]
    Size { name: String, size: u64 },
}

/// The data section of an output file.
pub(super) struct Body {
    pub file: OutputFile,
    pub start: u64,
    /// The ranges of the file that are reflinks, in order. They have their bytes already.
    pub cloned: Vec<Range<u64>>,
}

impl Body {
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let start = self.start + offset;
        let end = start + bytes.len() as u64;
        let first = self.cloned.partition_point(|range| range.end <= start);
        let skipped = self.cloned[first..].iter().take_while(|range| range.start < end).cloned();
        let mut at = start;
        for range in skipped.chain(std::iter::once(end..end)) {
            if at < range.start {
                self.file.write_at(at, &bytes[(at - start) as usize..(range.start - start) as usize])?;
            }
            at = range.end;
        }
        Ok(())
    }
}

/// Where a tensor lies, and what it has received. A file has one for each tensor, so it holds nothing else.
pub(super) struct Filling {
    /// The tensor's offset from the start of the data section.
    offset: u64,
    written: AtomicU64,
    sum: AtomicU32,
}

impl Filling {
    /// Places a tensor at `end`, and moves `end` past it.
    pub fn place(spec: &Spec, end: &mut u64) -> Filling {
        let filling = Filling::at(*end);
        *end += spec.bytes();
        filling
    }

    pub fn at(offset: u64) -> Filling {
        Filling { offset, written: AtomicU64::new(0), sum: AtomicU32::new(0) }
    }

    pub fn checksum(&self) -> Checksum {
        Checksum(self.sum.load(Relaxed))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Slot<'a> {
    pub name: TensorName<'a>,
    pub spec: &'a Spec,
    pub filling: &'a Filling,
}

impl<'a> Slot<'a> {
    /// The tensor's offset from the start of the data section.
    pub fn offset(self) -> u64 {
        self.filling.offset
    }

    pub fn write(self, body: &Body, offset: u64, bytes: &[u8]) -> Result<()> {
        self.count(offset, bytes)?;
        body.write_at(self.offset() + offset, bytes)
    }

    /// Adds `bytes` to the tensor's size and checksum. The caller writes them.
    pub fn count(self, offset: u64, bytes: &[u8]) -> Result<()> {
        let following =
            self.spec.bytes().checked_sub(offset + bytes.len() as u64).ok_or_else(|| self.wrong_size())?;
        self.filling.sum.fetch_xor(Checksum::share(bytes, following), Relaxed);
        self.filling.written.fetch_add(bytes.len() as u64, Relaxed);
        Ok(())
    }

    /// Fails if any byte is missing. A hole would read as zeros, and load without complaint.
    pub fn check_is_full(self) -> Result<()> {
        if self.filling.written.load(Relaxed) == self.spec.bytes() { Ok(()) } else { Err(self.wrong_size()) }
    }

    pub fn check_sums_to(self, expected: Checksum) -> Result<()> {
        match self.filling.checksum() {
            found if found == expected => Ok(()),
            found => {
                Err(Error::check_failed(Mismatch::Checksum { name: self.name.to_string(), expected, found }))
            }
        }
    }

    pub fn wrong_size(self) -> Error {
        Error::check_failed(Mismatch::Size { name: self.name.to_string(), size: self.spec.bytes() })
    }

    pub fn header_entry(self) -> (TensorName<'a>, HeaderEntry<'a>) {
        let data_offsets = [self.offset(), self.offset() + self.spec.bytes()];
        (self.name, HeaderEntry { dtype: self.spec.dtype, shape: &self.spec.shape, data_offsets })
    }
}
