//! The progress bar, drawn only on a terminal.

use std::io::{IsTerminal, stderr};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use ckptforge_pipeline::Progress;
use indicatif::{ProgressBar, ProgressStyle};

use crate::escape::harmless;

const TEMPLATE: &str =
    "{prefix}{wide_bar} {decimal_bytes}/{decimal_total_bytes}  {decimal_bytes_per_sec}  ETA {eta}";
const REDRAW: Duration = Duration::from_millis(100);

/// Shows `progress` while `work` runs.
pub fn shown<T>(progress: &Progress, work: impl FnOnce() -> T) -> T {
    if !stderr().is_terminal() {
        return work();
    }
    std::thread::scope(|scope| {
        // Dropped when the work ends, however it ends, which wakes the drawing thread.
        let (_running, ended) = channel::<()>();
        scope.spawn(move || {
            let bar = ProgressBar::no_length()
                .with_style(ProgressStyle::with_template(TEMPLATE).expect("a valid template"));
            while ended.recv_timeout(REDRAW) == Err(RecvTimeoutError::Timeout) {
                if progress.total() > 0 {
                    let job = harmless(&progress.job());
                    bar.set_prefix(if job.is_empty() { job } else { job + "  " });
                    bar.set_length(progress.total());
                    bar.set_position(progress.done());
                }
            }
            bar.finish_and_clear();
        });
        work()
    })
}
