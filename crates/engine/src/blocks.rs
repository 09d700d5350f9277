//! How work is cut into blocks that fit a cache.

use std::sync::LazyLock;

/// The input that a thread takes at a time: small enough that it stays in the L2 cache with its output.
/// `CKPTFORGE_BLOCK_BYTES` sets another size, for tuning and for tests.
pub(crate) fn block_bytes() -> u64 {
    static BYTES: LazyLock<u64> = LazyLock::new(|| {
        let wanted = std::env::var("CKPTFORGE_BLOCK_BYTES").ok().and_then(|bytes| bytes.parse().ok());
        wanted.unwrap_or(256u64 << 10).clamp(64, 16 << 20).next_multiple_of(64)
    });
    *BYTES
}

/// The independent units, such as rows, into which a transform's work divides.
#[derive(Clone, Copy, Debug)]
pub struct Units {
    pub count: u64,
    /// The bytes that one unit processes. This sets how many units make a block.
    pub cost: u64,
}

impl Units {
    pub(crate) fn per_block(self, block_bytes: u64) -> u64 {
        (block_bytes / self.cost.max(1)).max(1)
    }
}
