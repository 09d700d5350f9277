//! Returns freed memory to the system.

/// Call it between the steps of a large plan. glibc keeps what one step has freed, tens of megabytes, though the next
/// may need other sizes or run on another thread.
pub fn release_freed_memory() {
    // SAFETY: the call takes no pointer, and only gives up pages that no allocation holds.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code)]
    unsafe {
        libc::malloc_trim(0);
    }
}
