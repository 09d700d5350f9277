//! Commands, with what must hold after them whatever the input.

use std::num::NonZeroUsize;
use std::path::Path;

use ckptforge_engine::Checkpoint;
use ckptforge_pipeline::{Checks, Error, ErrorKind, Options, Progress, Recipe};

/// Why an input was refused.
pub type Outcome<T = ()> = Result<T, String>;

/// Larger outputs are planned and not written, which keeps runs short.
const MOST_WRITTEN: u64 = 1 << 20;

pub fn options() -> Options {
    let mut options = Options::default();
    options.threads = NonZeroUsize::new(1);
    options
}

/// Nothing fails here but the input, so no error may blame the system.
pub fn judged<T>(result: Result<T, Error>) -> Outcome<T> {
    result.map_err(|error| {
        assert!(error.kind() < ErrorKind::Io, "bad input was taken for an I/O failure: {error}");
        error.to_string()
    })
}

/// A recipe of one stage with these keys.
pub fn recipe(keys: &str) -> Outcome<Recipe> {
    judged(Recipe::from_toml(&format!("[[stage]]\n{keys}")))
}

/// Checks what a command left at `out`: nothing after an error, and else something that can be opened.
pub fn check_output<T>(result: Result<T, Error>) -> Outcome {
    let outcome = judged(result).map(drop);
    assert_eq!(Path::new("out").exists(), outcome.is_ok());
    assert!(!Path::new("out.partial").exists());
    if outcome.is_ok() && !Path::new("out/ckptforge-overlay.json").exists() {
        Checkpoint::open("out".as_ref()).map(drop).expect("our own output opens");
    }
    outcome
}

/// Converts `source` to `out`.
pub fn convert(source: &str, recipe: &Recipe) -> Outcome {
    clear_output();
    let bytes = Checkpoint::open(source.as_ref()).map_err(|error| error.to_string())?.0.bytes();
    let mut options = options();
    options.dry_run = bytes > MOST_WRITTEN;
    let result = ckptforge_pipeline::convert(source, "out", recipe, &options, &Progress::default());
    if options.dry_run { judged(result).map(drop) } else { check_output(result) }
}

/// An input may have put files there.
pub fn clear_output() {
    for name in ["out", "out.partial"] {
        let _ = std::fs::remove_dir_all(name).or_else(|_| std::fs::remove_file(name));
    }
}

pub fn verify(path: &str, against: Option<&str>, base: Option<&str>) -> Outcome {
    let mut checks = Checks::default();
    (checks.against, checks.base) = (against.map(Into::into), base.map(Into::into));
    let found = judged(ckptforge_pipeline::verify(path, &checks, &options(), &Progress::default()))?;
    found.problems.into_iter().next().map_or(Ok(()), Err)
}
