//! Scratch memory that each thread reuses, so that blocks cost no allocation and stay in cache.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut, Range};

const CACHE_LINE: usize = 64;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A buffer starts with arbitrary contents, and returns its memory to the thread's pool when dropped.
pub struct Buffer {
    memory: Vec<u8>,
    range: Range<usize>,
}

impl Buffer {
    pub fn new(len: usize) -> Buffer {
        let needed = len + CACHE_LINE;
        let mut memory = SPARE.with_borrow_mut(|spare| {
            // Take the smallest spare that fits. If none fits, the largest is replaced, so the pool stays bounded.
            let best = (0..spare.len())
                .min_by_key(|at| (spare[*at].len() < needed, spare[*at].len().abs_diff(needed)));
            best.map(|at| spare.swap_remove(at)).unwrap_or_default()
        });
        if memory.len() < needed {
            memory = vec![0; needed.next_multiple_of(1 << 14)];
        }
        let start = memory.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        Buffer { memory, range: start..start + len }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.memory)));
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.range.clone()]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.range.clone()]
    }
}
