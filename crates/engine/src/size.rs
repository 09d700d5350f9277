//! A size in bytes, as a user writes it.

use std::str::FromStr;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A size such as `5GB` or `2GiB`. A GB is 10^9 bytes, and a GiB is 2^30.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Size(pub u64);

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a size above zero, such as 500MB, 5GB or 2GiB")]
pub struct BadSize(String);

impl FromStr for Size {
    type Err = BadSize;

    fn from_str(text: &str) -> Result<Size, BadSize> {
        text.trim()
            .parse::<ByteSize>()
            .ok()
            .filter(|size| size.0 > 0)
            .map(|size| Size(size.0))
            .ok_or_else(|| BadSize(text.into()))
    }
}

impl TryFrom<Value> for Size {
    type Error = BadSize;

    fn try_from(value: Value) -> Result<Size, BadSize> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}
