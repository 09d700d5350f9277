//! The pieces of remote files that are in memory: those being read, and those fetched ahead.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

/// Large enough that a request's latency is small beside its transfer.
pub(super) const CHUNK_BYTES: u64 = 4 << 20;

/// How many requests to keep in flight beyond those that threads are waiting for.
const AHEAD: usize = 8;

/// Empty until it is fetched. Whoever fetches it holds the lock, so others wait rather than ask again.
pub(super) type Chunk = Arc<Mutex<Vec<u8>>>;

/// A file's number, and the number of the chunk in it.
pub(super) type Key = (usize, u64);

#[derive(Default)]
pub(super) struct Chunks(Mutex<State>);

/// In both lists, what was used longest ago comes first.
#[derive(Default)]
struct State {
    chunks: VecDeque<(Key, Chunk)>,
    /// Each recent run of sequential reads: its last chunk, and how many chunks came before that.
    runs: VecDeque<(Key, u64)>,
}

impl Chunks {
    /// Returns the chunk to read, and the new chunks after it that should be fetched ahead.
    /// `count` is the number of chunks in the file.
    pub fn visit(&self, (file, index): Key, count: u64) -> (Chunk, Vec<(u64, Chunk)>) {
        let threads = rayon::current_num_threads();
        let capacity = AHEAD + 4 + 2 * threads;
        let State { chunks, runs } = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Chunks fetched beyond the end of a run are wasted, so the prefetch grows with the length of the run.
        let run = extend_run(runs, (file, index), 2 * threads);
        let ahead = (run / 2).min(AHEAD.div_ceil(threads).min(4) as u64);

        let chunk = take(chunks, (file, index), capacity).0;
        let following = (index + 1..count.min(index + 1 + ahead)).filter_map(|next| {
            let (chunk, is_new) = take(chunks, (file, next), capacity);
            is_new.then_some((next, chunk))
        });
        (chunk, following.collect())
    }
}

/// The length of the run that a read at this chunk belongs to. Only the `most` latest runs are kept.
fn extend_run(runs: &mut VecDeque<(Key, u64)>, (file, index): Key, most: usize) -> u64 {
    let find = |index| runs.iter().rposition(|(key, _)| *key == (file, index));
    let known = find(index).or_else(|| find(index.wrapping_sub(1))).and_then(|at| runs.remove(at));
    let length = known.map_or(0, |((_, last), length)| length + index - last);
    runs.push_back(((file, index), length));
    runs.drain(..runs.len().saturating_sub(most));
    length
}

/// Marks the chunk at `key` as just used, and says whether it had to be made.
fn take(chunks: &mut VecDeque<(Key, Chunk)>, key: Key, capacity: usize) -> (Chunk, bool) {
    let known = chunks.iter().rposition(|(known, _)| *known == key);
    let idle = || chunks.iter().position(|(_, chunk)| Arc::strong_count(chunk) == 1);
    let reused = known.or_else(|| idle().filter(|_| chunks.len() >= capacity));
    let chunk = reused.and_then(|at| chunks.remove(at)).map(|(_, chunk)| chunk).unwrap_or_default();
    if known.is_none() {
        chunk.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }
    chunks.push_back((key, chunk.clone()));
    (chunk, known.is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fetching_ahead_grows_with_a_run_and_stops_at_a_jump() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
        let chunks = Chunks::default();
        let ahead =
            |index| pool.install(|| Vec::from_iter(chunks.visit((0, index), 99).1.iter().map(|new| new.0)));
        let expected: [&[u64]; 8] = [&[], &[], &[3], &[], &[4], &[5, 6], &[], &[]];
        assert_eq!([0, 1, 2, 2, 3, 4, 50, 51].map(ahead), expected);
        for index in 52..99 {
            ahead(index);
        }
        assert_eq!(chunks.0.lock().unwrap().chunks.len(), 16);
    }
}
