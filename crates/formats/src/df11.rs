//! What other crates must know of DFloat11. A group holds many weights, so it is no layout: the `df11`
//! crate unpacks groups before a model is lifted, and packs them after it is lowered.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{Prepared, Tensor};

/// The name of the format in reports and manifests.
pub const NAME: &str = "df11";

/// The key of the groups' description in a config or a header.
pub const CONFIG_KEY: &str = "dfloat11_config";

/// The names of the groups among `tensors`, sorted.
pub fn groups(tensors: &BTreeMap<String, Tensor>) -> Vec<&str> {
    let marks = [".encoded_exponent", ".sign_mantissa"];
    let groups = tensors.keys().filter_map(|name| marks.iter().find_map(|mark| name.strip_suffix(mark)));
    groups.collect::<BTreeSet<_>>().into_iter().collect()
}

/// A stored group, in the form that a decoder on a device takes.
pub struct Df11Group {
    pub luts: Vec<u8>,
    pub positions: Vec<u32>,
    pub stream: Prepared,
    pub gaps: Prepared,
    pub sign_mantissa: Prepared,
    /// What the group should decode to: its members end to end.
    pub values: Prepared,
}
