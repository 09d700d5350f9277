//! Many small requests at once. They wait for the network, so their number is not that of the cores.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use crate::error::Result;

const REQUESTS_AT_ONCE: usize = 16;

/// The results of `request` for each of `items`, in their order. After an error, no more requests begin.
pub(crate) fn in_parallel<I: Sync, T: Send>(
    items: &[I],
    request: impl Fn(&I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut results = Vec::new();
        loop {
            let at = next.fetch_add(1, Relaxed);
            let Some(item) = items.get(at) else { return results };
            results.push((at, request(item).inspect_err(|_| next.store(items.len(), Relaxed))));
        }
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        // If no thread can be started, this one does all the work.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..items.len().min(REQUESTS_AT_ONCE)).filter_map(spawn).collect();
        let own = work();
        helpers.into_iter().flat_map(|helper| helper.join().expect("no request panics")).chain(own).collect()
    });
    results.sort_by_key(|(at, _)| *at);
    results.into_iter().map(|(_, result)| result).collect()
}
