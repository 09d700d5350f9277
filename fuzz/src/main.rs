//! Fuzzes one of [`targets::ALL`], named by `FUZZ_TARGET`. Start it with `fuzz/run`.
#![no_main]

mod bundle;
mod models;
mod runs;
mod targets;

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use crate::targets::Target;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").expect("FUZZ_TARGET is set");
    targets::ALL.iter().find(|target| target.name == name).expect("FUZZ_TARGET names a target")
});

fn start() {
    assert!(Path::new("/fuzzer").exists(), "inputs can name any file, so only fuzz/run may start this");
    models::write_fixed();
    let mut refused = Vec::new();
    for (number, seed) in (TARGET.seeds)().into_iter().enumerate() {
        // A seed that is refused would leave everything beyond its parser unfuzzed.
        if let Err(error) = (TARGET.run)(&seed) {
            refused.push(format!("seed {number}: {error}"));
        }
        fs::write(format!("/corpus/seed-{number}"), seed).unwrap();
    }
    assert!(refused.is_empty(), "{refused:#?}");
}

libfuzzer_sys::fuzz_target!(init: start(), |input: &[u8]| {
    // Refusing an input is correct behaviour. Only a panic is a finding.
    let _ = (TARGET.run)(input);
});
