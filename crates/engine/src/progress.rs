//! How far a run has come, and a way to stop it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::error::{Error, Result};

/// Shared between a run and whoever watches it.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    total: Arc<AtomicU64>,
    done: Arc<AtomicU64>,
    cancelled: Arc<AtomicBool>,
}

impl Progress {
    /// Progress of a run that stops soon after `cancelled` is set, say by a signal handler.
    pub fn cancelled_by(cancelled: Arc<AtomicBool>) -> Progress {
        Progress { cancelled, ..Progress::default() }
    }

    /// The bytes to work through; zero until the run has a plan.
    pub fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }

    /// The bytes worked through so far.
    pub fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    #[doc(hidden)]
    pub fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Relaxed);
    }

    /// Counts `bytes` as done, and fails if the run is to stop.
    pub(crate) fn advance(&self, bytes: u64) -> Result<()> {
        self.done.fetch_add(bytes, Relaxed);
        if self.cancelled.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}
