//! A tensor's place in an output file.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use ckptforge_store::{HeaderEntry, OutputFile};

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
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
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

pub(super) struct Slot<'a> {
    pub name: Cow<'a, str>,
    pub spec: Cow<'a, Spec>,
    /// The tensor's offset from the start of the data section.
    offset: u64,
    size: u64,
    written: AtomicU64,
    sum: AtomicU32,
}

impl<'a> Slot<'a> {
    /// Places a tensor at `end`, and moves `end` past it.
    pub fn place(name: Cow<'a, str>, spec: Cow<'a, Spec>, end: &mut u64) -> Slot<'a> {
        let size = spec.bytes();
        let offset = *end;
        *end += size;
        Slot { name, spec, offset, size, written: AtomicU64::new(0), sum: AtomicU32::new(0) }
    }

    pub fn write(&self, body: &Body, offset: u64, bytes: &[u8]) -> Result<()> {
        let following =
            self.size.checked_sub(offset + bytes.len() as u64).ok_or_else(|| self.wrong_size())?;
        self.sum.fetch_xor(Checksum::share(bytes, following), Relaxed);
        self.written.fetch_add(bytes.len() as u64, Relaxed);
        body.write_at(self.offset + offset, bytes)
    }

    pub fn checksum(&self) -> Checksum {
        Checksum(self.sum.load(Relaxed))
    }

    /// Fails if any byte is missing. A hole would read as zeros, and load without complaint.
    pub fn check_is_full(&self) -> Result<()> {
        if self.written.load(Relaxed) == self.size { Ok(()) } else { Err(self.wrong_size()) }
    }

    pub fn check_sums_to(&self, expected: Checksum) -> Result<()> {
        match self.checksum() {
            found if found == expected => Ok(()),
            found => {
                Err(Error::check_failed(Mismatch::Checksum { name: self.name.to_string(), expected, found }))
            }
        }
    }

    fn wrong_size(&self) -> Error {
        Error::check_failed(Mismatch::Size { name: self.name.to_string(), size: self.size })
    }

    pub fn header_entry(&self) -> (&str, HeaderEntry<'_>) {
        let data_offsets = [self.offset, self.offset + self.size];
        (&self.name, HeaderEntry { dtype: self.spec.dtype, shape: &self.spec.shape, data_offsets })
    }
}
