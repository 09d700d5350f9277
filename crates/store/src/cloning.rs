//! Reflinks: two files share blocks on disk until one of them is written to.

use std::fs::File;

/// Both offsets and the length of a clone must be multiples of the file system's block, which is this on XFS and
/// Btrfs. Only a clone that ends with its source may have another length.
pub const CLONE_BLOCK: u64 = 4096;

/// Makes `len` bytes of `target` share the blocks of `source`. Returns whether the file system did so.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub(crate) fn clone_range(
    source: &File,
    source_offset: u64,
    target: &File,
    target_offset: u64,
    len: u64,
) -> bool {
    use std::os::fd::AsRawFd;

    let range = libc::file_clone_range {
        src_fd: source.as_raw_fd().into(),
        src_offset: source_offset,
        src_length: len,
        dest_offset: target_offset,
    };
    // SAFETY: a system call that only reads `range`, which outlives it, on two files that are open.
    len > 0 && unsafe { libc::ioctl(target.as_raw_fd(), libc::FICLONERANGE, &range) } == 0
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn clone_range(_: &File, _: u64, _: &File, _: u64, _: u64) -> bool {
    false
}
