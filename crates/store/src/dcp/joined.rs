//! The model's tensors end to end, read from their shards.

use std::sync::Arc;

use super::tiling::Tiling;
use crate::error::Result;
use crate::file::{Derived, InputFile};

pub(super) struct Joined {
    pub tiling: Tiling,
    /// By the numbers that the tiling uses.
    pub shards: Vec<Values>,
}

/// Where one shard's values lie, in row order.
pub(super) struct Values {
    pub file: Arc<InputFile>,
    pub offset: u64,
    /// Whether fetching ahead from a server pays. Small shards, and shards that are read side by side, would have
    /// most of what was fetched thrown away.
    pub is_long_run: bool,
}

impl Derived for Joined {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.tiling.read_at(offset, out, &|number, within, out| {
            let Values { file, offset, is_long_run } = &self.shards[number];
            if *is_long_run {
                file.read_at(offset + within, out)
            } else {
                file.read_without_prefetch(offset + within, out)
            }
        })
    }
}
