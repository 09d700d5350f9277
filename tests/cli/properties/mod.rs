//! What must hold for any model and any chain of stages, tried on random ones.
//!
//! The seed is fixed. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` try others, and more.

mod models;
mod stages;

use std::cell::RefCell;
use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use self::models::Blueprint;
use self::stages::KINDS;
use crate::support::*;

fn check<S: Strategy>(cases: u32, strategy: S, property: impl Fn(S::Value)) {
    let mut config = Config { failure_persistence: None, max_shrink_time: 20_000, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    let outcome = TestRunner::new(config).run(&strategy, |case| {
        property(case);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

/// How often each kind of stage ran, and how often one was refused.
#[derive(Debug, Default)]
struct Coverage {
    ran: BTreeMap<String, usize>,
    refused: usize,
    /// The chains of several stages whose steps all passed `verify`.
    verified: usize,
}

impl Coverage {
    fn note(&mut self, stage: &Value) {
        *self.ran.entry(stage["kind"].as_str().unwrap().into()).or_default() += 1;
    }

    /// Refusals prove little, so they must stay the exception.
    fn assert_is_broad(&self) {
        println!("{self:?}");
        assert!(KINDS.iter().all(|kind| self.ran.get(*kind) >= Some(&4)), "{self:?}");
        assert!(self.ran.values().sum::<usize>() >= 3 * self.refused, "{self:?}");
    }
}

/// Runs `stages` as one recipe. The error is a refusal; any other failure is a bug.
fn convert(sandbox: &Sandbox, stages: &[Value], line: &str, env: &[(&str, &str)]) -> Result<(), String> {
    sandbox.write_json("recipe.json", json!({"stage": stages}));
    let mut command = sandbox.command(&format!("run {line} --recipe recipe.json --allow-unmatched --quiet"));
    let output = command.envs(env.iter().copied()).output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr).into_owned();
    match output.status.code() {
        Some(0) => Ok(()),
        Some(2) => Err(messages),
        status => panic!("{} ended with {status:?}: {messages}", json!(stages)),
    }
}

/// A file's text, less what tells only how it came about.
fn meaning(sandbox: &Sandbox, folder: &str, name: &str) -> String {
    let path = format!("{folder}/{name}");
    match name {
        "ckptforge.json" => {
            let mut manifest = sandbox.json(&path);
            manifest["recipe"].take();
            // The two configs may order their keys differently.
            manifest["file_crc32"]["config.json"].take();
            manifest.to_string()
        }
        "config.json" => {
            let mut config = sandbox.json(&path);
            config.sort_all_objects();
            sort_modules(&mut config);
            config.to_string()
        }
        _ => String::from_utf8(sandbox.read(&path)).unwrap(),
    }
}

/// Lists of modules are sets. One that is made anew also has the usual name of a plain head that has another.
fn sort_modules(value: &mut Value) {
    for (key, value) in value.as_object_mut().into_iter().flatten() {
        match value {
            Value::Array(modules)
                if ["ignore", "targets", "modules_to_not_convert"].contains(&key.as_str()) =>
            {
                let is_head_renamed =
                    modules.iter().any(|module| module.as_str().unwrap().ends_with(".lm_head"));
                modules.retain(|module| !is_head_renamed || module != "lm_head");
                modules.sort_by_key(Value::to_string);
            }
            _ => sort_modules(value),
        }
    }
}

fn shard_size() -> impl Strategy<Value = &'static str> {
    select(&["5GB", "60kB", "9kB"][..])
}

#[test]
fn any_chain_equals_its_steps_and_passes_verify() {
    let coverage = RefCell::new(Coverage::default());
    check(56, (Blueprint::any(), stages::chain(2..=5), shard_size()), |(blueprint, stages, size)| {
        let sandbox = blueprint.build();
        let mut chain = Vec::new();
        let mut last = "src".to_owned();
        // Some models have tensors that a format ruins, and then a step rightly fails.
        let mut steps_pass = true;
        let line = |source: &str, output: &str| format!("{source} {output} --max-shard-size {size}");
        for stage in stages {
            let output = format!("step-{}", chain.len());
            chain.push(stage.clone());
            match convert(&sandbox, std::slice::from_ref(&stage), &line(&last, &output), &[]) {
                Ok(()) => {
                    coverage.borrow_mut().note(&stage);
                    let verified =
                        sandbox.command(&format!("verify {output} --against {last}")).output().unwrap();
                    let errors = String::from_utf8_lossy(&verified.stderr);
                    let mut errors = errors.lines().filter(|line| line.starts_with("error"));
                    assert!(errors.all(|error| error.contains("budget")), "{}: {verified:?}", json!(chain));
                    steps_pass &= verified.status.success();
                    last = output;
                }
                Err(refusal) => {
                    let chained = convert(&sandbox, &chain, &line("src", "refused"), &[]);
                    assert!(chained.is_err(), "a chain takes what its last step refuses: {refusal}");
                    coverage.borrow_mut().refused += 1;
                    chain.pop();
                }
            }
        }
        if !chain.is_empty() {
            let verify = if steps_pass { " --verify" } else { "" };
            convert(&sandbox, &chain, &(line("src", "chain") + verify), &[]).unwrap();
            coverage.borrow_mut().verified += usize::from(steps_pass && chain.len() > 1);
            assert_eq!(sandbox.load("chain"), sandbox.load(&last), "{}", json!(chain));
            assert_eq!(sandbox.list("chain"), sandbox.list(&last), "{}", json!(chain));
            for name in sandbox.list("chain").iter().filter(|name| !name.ends_with(".safetensors")) {
                assert_eq!(
                    meaning(&sandbox, "chain", name),
                    meaning(&sandbox, &last, name),
                    "{}",
                    json!(chain)
                );
            }
        }
    });
    coverage.borrow().assert_is_broad();
    assert!(coverage.borrow().verified >= 16, "{coverage:?}");
}

/// An instruction set, a number of threads and a block size. A set that the CPU lacks stands for its best.
type Machine = (&'static str, u32, u32);

fn machines() -> impl Strategy<Value = [Machine; 3]> {
    let block_bytes = || prop_oneof![Just(64), 64..2_000u32, 2_000..100_000u32];
    ["avx512", "avx2", "baseline"].map(|isa| (Just(isa), 1..9u32, block_bytes()))
}

/// Converts `source` to `output` on one thread, and must get the same bytes on each of `machines`.
fn convert_everywhere(
    sandbox: &Sandbox,
    stages: &[Value],
    [source, output, size]: [&str; 3],
    machines: [Machine; 3],
) -> Result<(), String> {
    let line = |output: &str, threads| {
        format!("{source} {output} --force --max-shard-size {size} --threads {threads}")
    };
    convert(sandbox, stages, &line(output, 1), &[])?;
    for (isa, threads, block_bytes) in machines {
        let env = [("CKPTFORGE_SIMD", isa), ("CKPTFORGE_BLOCK_BYTES", &block_bytes.to_string())];
        convert(sandbox, stages, &line(isa, threads), &env).unwrap();
        assert_eq!(sandbox.contents(isa), sandbox.contents(output), "{} on {isa}", json!(stages));
    }
    Ok(())
}

#[test]
fn no_chain_depends_on_threads_block_size_or_instruction_set() {
    let coverage = RefCell::new(Coverage::default());
    let cases = (Blueprint::any(), stages::chain(1..=3), shard_size(), machines());
    check(40, cases, |(blueprint, mut chain, size, machines)| {
        let sandbox = blueprint.build();
        while !chain.is_empty()
            && convert_everywhere(&sandbox, &chain, ["src", "out", size], machines).is_err()
        {
            coverage.borrow_mut().refused += 1;
            chain.pop();
        }
        chain.iter().for_each(|stage| coverage.borrow_mut().note(stage));
    });
    coverage.borrow().assert_is_broad();
}

/// Random chains may miss a format, and this misses none.
#[test]
fn no_format_depends_on_them_either_way() {
    check(3, (Blueprint::any(), machines()), |(blueprint, machines)| {
        let sandbox = blueprint.in_whole_groups().build();
        sandbox.ok("cast src bf16 --dtype bf16");
        for stages in stages::there_and_back() {
            let source = if stages[0]["kind"] == "compress" { "bf16" } else { "src" };
            for (stage, paths) in stages.into_iter().zip([[source, "there", "5GB"], ["there", "back", "5GB"]])
            {
                convert_everywhere(&sandbox, &[stage], paths, machines).unwrap();
            }
        }
    });
}
