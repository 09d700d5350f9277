//! CRC-32 checksums that can be summed from pieces in any order.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The CRC-32 of a tensor's or a file's bytes, as zlib computes it. Written as eight hex digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Checksum(pub u32);

impl Checksum {
    /// The contribution of `bytes` to the checksum of a whole that has `following` bytes after them.
    /// XOR of all contributions gives that checksum, so threads can sum their pieces in any order.
    pub fn share(bytes: &[u8], following: u64) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(bytes);
        hasher.combine(&crc32fast::Hasher::new_with_initial_len(0, following));
        hasher.finalize()
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:08x}", self.0)
    }
}

impl From<Checksum> for String {
    fn from(checksum: Checksum) -> String {
        checksum.to_string()
    }
}

impl TryFrom<String> for Checksum {
    type Error = std::num::ParseIntError;

    fn try_from(digits: String) -> Result<Checksum, Self::Error> {
        u32::from_str_radix(&digits, 16).map(Checksum)
    }
}
