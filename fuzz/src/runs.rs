//! Runs commands, and asserts what must hold after them whatever the input.

use std::num::NonZeroUsize;
use std::path::Path;

use ckptforge_engine::Checkpoint;
use ckptforge_pipeline::{Checks, Error, ErrorKind, Options, Progress, Recipe};

/// The result of running an input. An error says why the input was refused.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Larger outputs are planned and not written, which keeps runs short.
const MOST_WRITTEN: u64 = 1 << 20;

pub fn options() -> Options {
    let mut options = Options::default();
    options.threads = NonZeroUsize::new(1);
    options
}

/// Passes `result` on, and panics if its error blames the system: only the input can be at fault here.
pub fn blaming_input<T>(result: Result<T, Error>) -> Outcome<T> {
    result.map_err(|error| {
        assert!(error.kind() < ErrorKind::Io, "bad input was taken for an I/O failure: {error}");
        error.into()
    })
}

/// A recipe of one stage with these keys.
pub fn recipe(keys: &str) -> Outcome<Recipe> {
    blaming_input(Recipe::from_toml(&format!("[[stage]]\n{keys}")))
}

/// Checks what a command left at `out`: nothing after an error, and else something that can be opened.
pub fn check_output<T>(result: Result<T, Error>) -> Outcome {
    let outcome = blaming_input(result).map(drop);
    assert_eq!(Path::new("out").exists(), outcome.is_ok());
    assert!(!Path::new("out.partial").exists());
    if outcome.is_ok() && Path::new("out/model_index.json").exists() {
        ckptforge_pipeline::inspect("out").expect("our own pipeline opens");
    } else if outcome.is_ok() && !Path::new("out/ckptforge-overlay.json").exists() {
        Checkpoint::open_unmerged("out".as_ref()).expect("our own output opens");
    }
    outcome
}

/// Converts `source` to `out`.
pub fn convert(source: &str, recipe: &Recipe) -> Outcome {
    clear_output();
    let (checkpoint, _) = Checkpoint::open(source.as_ref())?;
    let mut options = options();
    options.dry_run = checkpoint.bytes() > MOST_WRITTEN;
    let result = ckptforge_pipeline::convert(source, "out", recipe, &options, &Progress::default());
    if options.dry_run { blaming_input(result).map(drop) } else { check_output(result) }
}

/// Removes the output and its staging folder, since an input may have put files there.
pub fn clear_output() {
    for name in ["out", "out.partial"] {
        let _ = std::fs::remove_dir_all(name).or_else(|_| std::fs::remove_file(name));
    }
}

pub fn verify(path: &str, against: Option<&str>, base: Option<&str>) -> Outcome {
    let mut checks = Checks::default();
    checks.against = against.map(Into::into);
    checks.base = base.map(Into::into);
    let found = blaming_input(ckptforge_pipeline::verify(path, &checks, &options(), &Progress::default()))?;
    fail_with_first(found.problems)
}

/// Refuses the input with the first of a report's `messages`, if it has any.
pub fn fail_with_first(messages: impl IntoIterator<Item = String>) -> Outcome {
    match messages.into_iter().next() {
        Some(message) => Err(message.into()),
        None => Ok(()),
    }
}
