//! The header of a safetensors file that is being written. With many tensors it is too large to hold.

use std::io::{self, Write};

use safetensors::Dtype;
use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::error::{Fault, Result};
use crate::header::{MAX_BYTES, METADATA_KEY, Metadata};
use crate::output::OutputFile;

const LENGTH_BYTES: u64 = 8;

#[derive(serde::Serialize)]
pub struct HeaderEntry<'a> {
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub data_offsets: [u64; 2],
}

pub struct NewHeader<I> {
    pub metadata: Metadata,
    /// In the order of their data.
    pub tensors: I,
}

impl<'a, I: Iterator<Item = (&'a str, HeaderEntry<'a>)> + Clone> NewHeader<I> {
    /// The bytes that it takes with its length before it, as a multiple of eight.
    pub fn room(&self) -> Result<u64, Fault> {
        let mut counted = Counted(io::sink(), 0);
        serde_json::to_writer(&mut counted, self).map_err(|error| Fault::Header(error.to_string()))?;
        match counted.1.next_multiple_of(8) {
            length if length > MAX_BYTES => Err(Fault::HeaderTooLarge(length)),
            length => Ok(LENGTH_BYTES + length),
        }
    }

    /// Fills the first `room` bytes of `file`: length, JSON, and spaces.
    pub fn write(&self, file: &OutputFile, room: u64) -> Result<()> {
        file.stream(|stream| {
            let mut counted = Counted(stream, 0);
            counted.write_all(&(room - LENGTH_BYTES).to_le_bytes())?;
            serde_json::to_writer(&mut counted, self)?;
            let spare = room.checked_sub(counted.1).expect("a header is no longer than its largest form");
            io::copy(&mut io::Read::take(io::repeat(b' '), spare), &mut counted).map(drop)
        })
    }
}

impl<'a, I: Iterator<Item = (&'a str, HeaderEntry<'a>)> + Clone> Serialize for NewHeader<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        if !self.metadata.is_empty() {
            map.serialize_entry(METADATA_KEY, &self.metadata)?;
        }
        self.tensors.clone().try_for_each(|(name, entry)| map.serialize_entry(name, &entry))?;
        map.end()
    }
}

/// A writer, and the bytes that it has taken.
struct Counted<W>(W, u64);

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|written| self.1 += *written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
