//! Ctrl-C and SIGTERM.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use ckptforge_store::process;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::output::INTERRUPTED;

const POLL: Duration = Duration::from_millis(100);

/// The polls for which work may go on after a signal, while it writes nothing.
const GRACE_POLLS: u32 = 5;

/// Runs `work` with a flag that the first signal sets. The second signal ends the process.
///
/// Reading and writing look at the flag after each block, but planning does not. So work that goes on after a signal,
/// and has no output under way, is ended from here once `last_words` has run.
pub fn cancellable<T>(last_words: impl FnOnce() + Send, work: impl FnOnce(Arc<AtomicBool>) -> T) -> T {
    let cancelled = process::cancellation();
    for signal in [SIGINT, SIGTERM] {
        // If a handler cannot be set, the signal kills the process, and the run can still be resumed.
        let _ =
            signal_hook::flag::register_conditional_shutdown(signal, INTERRUPTED.into(), cancelled.clone());
        let _ = signal_hook::flag::register(signal, cancelled.clone());
    }
    thread::scope(|scope| {
        // The sender is dropped when the work returns or panics, and that wakes the watching thread.
        let (_running, ended) = channel::<()>();
        let cancelled = &cancelled;
        let watch = move || {
            let mut polls = 0;
            while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                polls = if cancelled.load(Relaxed) && !process::is_writing() { polls + 1 } else { 0 };
                if polls == GRACE_POLLS {
                    last_words();
                    std::process::exit(INTERRUPTED.into());
                }
            }
        };
        // Without this thread, it takes the second signal to end a long plan.
        let _ = thread::Builder::new().spawn_scoped(scope, watch);
        work(cancelled.clone())
    })
}
