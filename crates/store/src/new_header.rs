//! The header of a file that is being written, and its safetensors form. That is streamed, since it can be too large to hold.

use std::io::{self, Write};

use safetensors::Dtype;
use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::error::{Fault, Result};
use crate::header::{MAX_BYTES, METADATA_KEY, Metadata};
use crate::output::OutputFile;
use crate::tensor_name::TensorName;

const LENGTH_BYTES: u64 = 8;

#[derive(Clone, Copy, serde::Serialize)]
pub struct HeaderEntry<'a> {
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub data_offsets: [u64; 2],
}

/// Which of an output's weights files one is.
#[derive(Clone, Copy, Default)]
pub struct FileNumber {
    /// Counted from 0.
    pub index: usize,
    pub count: usize,
}

pub struct NewHeader<I> {
    pub file: FileNumber,
    pub metadata: Metadata,
    /// The tensors, in the order of their data.
    pub tensors: I,
}

impl<'a, I: Iterator<Item = (TensorName<'a>, HeaderEntry<'a>)> + Clone> NewHeader<I> {
    /// The bytes that the header takes, with its length field and its padding to a multiple of eight.
    pub(crate) fn room(&self) -> Result<u64, Fault> {
        let mut counted = Counted { writer: io::sink(), bytes: 0 };
        serde_json::to_writer(&mut counted, self).map_err(|error| Fault::Header(error.to_string()))?;
        match counted.bytes.next_multiple_of(8) {
            length if length > MAX_BYTES => Err(Fault::HeaderTooLarge(length)),
            length => Ok(LENGTH_BYTES + length),
        }
    }

    /// Fills the first `room` bytes of `file`: length, JSON, and spaces.
    pub(crate) fn write(&self, file: &OutputFile, room: u64) -> Result<()> {
        file.stream(|stream| {
            let mut counted = Counted { writer: stream, bytes: 0 };
            counted.write_all(&(room - LENGTH_BYTES).to_le_bytes())?;
            serde_json::to_writer(&mut counted, self)?;
            let spare = room.checked_sub(counted.bytes).expect("a header is no longer than its largest form");
            io::copy(&mut io::Read::take(io::repeat(b' '), spare), &mut counted)?;
            Ok(())
        })
    }
}

impl<'a, I: Iterator<Item = (TensorName<'a>, HeaderEntry<'a>)> + Clone> Serialize for NewHeader<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        if !self.metadata.is_empty() {
            map.serialize_entry(METADATA_KEY, &self.metadata)?;
        }
        self.tensors.clone().try_for_each(|(name, entry)| map.serialize_entry(&name, &entry))?;
        map.end()
    }
}

/// A writer that counts the bytes written to it.
struct Counted<W> {
    writer: W,
    bytes: u64,
}

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes).inspect(|written| self.bytes += *written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
