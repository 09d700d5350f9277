//! What the command line decides for the whole process: which links are followed, and how long waits go.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

/// How often a wait looks whether it is to end.
pub(crate) const POLL: Duration = Duration::from_millis(50);
/// Many threads meet one outage at once, and one line is enough for them all.
const BETWEEN_ANNOUNCEMENTS: Duration = Duration::from_secs(10);

static FOLLOWS_LINKS: AtomicBool = AtomicBool::new(false);
static CANCELLED: OnceLock<Arc<AtomicBool>> = OnceLock::new();
static WRITERS: AtomicUsize = AtomicUsize::new(0);
static ANNOUNCE: OnceLock<fn(&str)> = OnceLock::new();

/// Allows the links in a model's folder to lead anywhere.
pub fn follow_links() {
    FOLLOWS_LINKS.store(true, Relaxed);
}

pub(crate) fn follows_links() -> bool {
    FOLLOWS_LINKS.load(Relaxed)
}

/// The flag that ends every wait for a server, for a signal handler to set.
pub fn cancellation() -> Arc<AtomicBool> {
    CANCELLED.get_or_init(Arc::default).clone()
}

pub(crate) fn is_cancelled() -> bool {
    CANCELLED.get().is_some_and(|flag| flag.load(Relaxed))
}

/// Whether an output is being written, so that the process should stop by itself and not be ended.
pub fn is_writing() -> bool {
    WRITERS.load(Relaxed) > 0
}

/// Makes [`is_writing`] true until it is dropped.
pub(crate) struct Writing(());

impl Writing {
    pub fn begin() -> Writing {
        WRITERS.fetch_add(1, Relaxed);
        Writing(())
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        WRITERS.fetch_sub(1, Relaxed);
    }
}

/// Has `announce` called with a sentence when a long wait begins.
pub fn announce_waits(announce: fn(&str)) {
    ANNOUNCE.get_or_init(|| announce);
}

pub(crate) fn announce(message: &str) {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(announce) = ANNOUNCE.get()
        && last.is_none_or(|last| last.elapsed() > BETWEEN_ANNOUNCEMENTS)
    {
        *last = Some(Instant::now());
        announce(message);
    }
}

/// Sleeps for `duration`, or until the process is cancelled.
pub(crate) fn pause(duration: Duration) {
    let start = Instant::now();
    while !is_cancelled() && start.elapsed() < duration {
        std::thread::sleep(POLL.min(duration.saturating_sub(start.elapsed())));
    }
}
