//! How far a run has come, and a way to stop it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};

use crate::error::{Error, Result};

/// The progress of a run. Clones share it, so another thread can watch the run.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    total: Arc<AtomicU64>,
    done: Arc<AtomicU64>,
    /// In a batch, the bytes of the jobs that have not started.
    queued: Arc<AtomicU64>,
    /// In a batch, the name of the job that is running.
    job: Arc<Mutex<String>>,
    cancelled: Arc<AtomicBool>,
}

impl Progress {
    /// Progress of a run that stops soon after `cancelled` is set, say by a signal handler.
    pub fn cancelled_by(cancelled: Arc<AtomicBool>) -> Progress {
        Progress { cancelled, ..Progress::default() }
    }

    /// The bytes to work through; zero until the run has a plan.
    pub fn total(&self) -> u64 {
        self.total.load(Relaxed) + self.queued.load(Relaxed)
    }

    /// The bytes worked through so far.
    pub fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    /// In a batch, the name of the job that is running.
    pub fn job(&self) -> String {
        self.job.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Moves on to the job `name`, after which `queued` bytes are still to come.
    #[doc(hidden)]
    pub fn start_job(&self, name: &str, queued: u64) {
        // A job that failed has left some of its bytes undone.
        self.done.store(self.total.load(Relaxed), Relaxed);
        self.queued.store(queued, Relaxed);
        *self.job.lock().unwrap_or_else(PoisonError::into_inner) = name.into();
    }

    /// Fails if the run is to stop.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        if self.cancelled.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }

    #[doc(hidden)]
    pub fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Relaxed);
    }

    /// Counts `bytes` as done, and fails if the run is to stop.
    pub(crate) fn advance(&self, bytes: u64) -> Result<()> {
        self.done.fetch_add(bytes, Relaxed);
        self.check()
    }
}
