//! The progress bar.

use std::io::{IsTerminal, Write, stderr};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use ckptforge_pipeline::Progress;
use indicatif::{ProgressBar, ProgressStyle};

use crate::args::GlobalArgs;
use crate::output::print_error;
use crate::signals::cancellable;
use ckptforge_pipeline::escape::for_terminal;

const TEMPLATE: &str =
    "{prefix}{wide_bar} {decimal_bytes}/{decimal_total_bytes}  {decimal_bytes_per_sec}  ETA {eta}";
const REDRAW: Duration = Duration::from_millis(100);

/// Runs `work`, which a signal can stop, under a progress bar if stderr is a terminal.
pub fn with_progress<T>(global: &GlobalArgs, work: impl FnOnce(&Progress) -> T) -> T {
    let last_words = || {
        print_error(&ckptforge_store::Error::Interrupted.into(), global);
    };
    cancellable(last_words, |cancelled| showing(Progress::cancelled_by(cancelled), global, work))
}

fn showing<T>(progress: Progress, global: &GlobalArgs, work: impl FnOnce(&Progress) -> T) -> T {
    if global.progress_json {
        return watching(|| print_as_json(&progress), || work(&progress));
    }
    if global.quiet || !stderr().is_terminal() {
        return work(&progress);
    }
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template(TEMPLATE).expect("a valid template"));
    let outcome = watching(|| draw(&bar, &progress), || work(&progress));
    bar.finish_and_clear();
    outcome
}

fn draw(bar: &ProgressBar, progress: &Progress) {
    if progress.total() > 0 {
        let job = for_terminal(&progress.job());
        bar.set_prefix(if job.is_empty() { job } else { job + "  " });
        bar.set_length(progress.total());
        bar.set_position(progress.done());
    }
}

fn print_as_json(progress: &Progress) {
    // A reader that has gone away is no reason to stop.
    let _ = writeln!(stderr(), r#"{{"done":{},"total":{}}}"#, progress.done(), progress.total());
}

/// Calls `show` now and then while `work` runs, and once at its end.
fn watching<T>(show: impl Fn() + Sync, work: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        // The sender is dropped when the work returns or panics, and that wakes the watching thread.
        let (_running, ended) = channel::<()>();
        let show = &show;
        scope.spawn(move || {
            while ended.recv_timeout(REDRAW) == Err(RecvTimeoutError::Timeout) {
                show();
            }
            show();
        });
        work()
    })
}
