//! The tensors of a group, and what our files record about it.

use std::collections::BTreeSet;

use ckptforge_engine::{Checksum, names};
use serde::{Deserialize, Serialize};

pub const SIGN_MANTISSA: &str = "sign_mantissa";
pub const SPLIT_POSITIONS: &str = "split_positions";
pub const OUTPUT_POSITIONS: &str = "output_positions";
pub const LUTS: &str = "luts";
pub const GAPS: &str = "gaps";
pub const ENCODED_EXPONENT: &str = "encoded_exponent";

/// The last segments of the names of a group's six tensors.
pub const SUFFIXES: [&str; 6] =
    [SIGN_MANTISSA, SPLIT_POSITIONS, OUTPUT_POSITIONS, LUTS, GAPS, ENCODED_EXPONENT];

/// The full name of the tensor or module `child` beneath `module`.
pub fn child_name(module: &str, child: &str) -> String {
    format!("{module}.{child}")
}

/// The tensor that a member stands for. The empty member is the group's own module.
pub fn weight_name(group: &str, member: &str) -> String {
    if member.is_empty() { names::weight_of(group) } else { names::weight_of(&child_name(group, member)) }
}

/// Every module that one of `tensors` lies beneath.
pub fn modules_of<'a>(tensors: impl IntoIterator<Item = &'a str>) -> BTreeSet<&'a str> {
    tensors.into_iter().flat_map(names::ancestors).collect()
}

/// What ckptforge records about a group beyond its six tensors. It is in the header's metadata, which
/// no loader reads.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    /// The members, in the order in which the group holds their values.
    pub members: Vec<Member>,
    /// A tied head that was stored only for the loader's sake, and that decompressing removes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tied_copy: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    /// Whether `name` is a tensor's own, and not that of a module beneath the group.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_whole_name: bool,
    pub shape: Vec<usize>,
    /// The checksum of the member's BF16 bytes. DF11 has no checksum of its own.
    pub crc32: Option<Checksum>,
}

impl Member {
    pub fn new(name: &str, shape: Vec<usize>) -> Member {
        Member { name: name.into(), is_whole_name: false, shape, crc32: None }
    }

    pub fn tensor_name(&self, group: &str) -> String {
        if self.is_whole_name { self.name.clone() } else { weight_name(group, &self.name) }
    }
}
