//! Real processes, killed or failed by strace at each system call that changes the disk.

use std::process::{Command, Output};

use crate::support::*;

const SHARDED: &str = "compress src out --max-shard-size 90kB --threads 1";
const CHANGES: [&str; 5] =
    ["?mkdir,?mkdirat", "fsync", "write", "?rename,?renameat,?renameat2", "?unlink,?rmdir"];

pub fn has_strace() -> bool {
    let traced = Command::new("strace").args(["-o", "/dev/null", "true"]).output();
    let works = traced.is_ok_and(|output| output.status.success());
    if !works {
        say_skipped("strace");
    }
    works
}

/// Runs `line` with `fault` injected at one of its `calls`, counted from 1.
fn run_with_fault(sandbox: &Sandbox, line: &str, (calls, number): (&str, usize), fault: &str) -> Output {
    let mut command = Command::new("strace");
    command.args(["-f", "-o", "/dev/null", "-e", &format!("trace={calls}")]);
    command.args(["-e", &format!("inject={calls}:{fault}:when={number}"), env!("CARGO_BIN_EXE_ckptforge")]);
    command.args(line.split(' ')).arg("--quiet").current_dir(sandbox.path("")).output().unwrap()
}

/// Kills `line` at every one of its changes in turn, each time in a new sandbox. Returns how many there were.
fn kill_everywhere(prepare: impl Fn() -> Sandbox, line: &str, then: impl Fn(&Sandbox)) -> usize {
    let mut kills = 0;
    for calls in CHANGES.into_iter().chain(["unlinkat"]) {
        for number in 1.. {
            let sandbox = prepare();
            let status = run_with_fault(&sandbox, line, (calls, number), "signal=KILL").status;
            if status.success() {
                break;
            }
            assert_eq!(status.code(), None, "{calls} {number}");
            println!("killed at {calls} {number}");
            then(&sandbox);
            kills += 1;
        }
    }
    kills
}

/// Runs `line` again, unless the kill came after its last change. Nothing unfinished may be left.
fn go_on(sandbox: &Sandbox, line: &str, partial: &str) -> u64 {
    let folder = partial.rsplit_once('/').map_or("", |(folder, _)| folder);
    let is_tidy = || sandbox.list(folder).iter().all(|name| !name.ends_with(".partial"));
    if sandbox.path(partial.trim_end_matches(".partial")).exists() && is_tidy() && !line.contains("--force") {
        return 0;
    }
    let resumed = sandbox.ok(line)["resumed"].as_u64().unwrap_or(0);
    assert!(is_tidy());
    resumed
}

fn source() -> impl Fn() -> Sandbox {
    let model = llama();
    move || Sandbox::with(&model)
}

fn unbroken(line: &str, folder: &str) -> Vec<(u32, String)> {
    let sandbox = source()();
    sandbox.ok(line);
    sandbox.contents(folder)
}

#[test]
fn a_run_killed_at_any_point_goes_on_to_the_same_bytes() {
    if !has_strace() {
        return;
    }
    let expected = unbroken(SHARDED, "out");
    let resumed = std::cell::RefCell::new(std::collections::BTreeSet::new());
    let kills = kill_everywhere(source(), SHARDED, |sandbox| {
        assert!(!sandbox.path("out").exists() || sandbox.contents("out") == expected);
        resumed.borrow_mut().insert(go_on(sandbox, SHARDED, "out.partial"));
        assert_eq!(sandbox.contents("out"), expected);
    });
    let shards = expected.iter().filter(|(_, name)| name.ends_with(".safetensors")).count() as u64;
    assert!(kills > 30 && shards > 2, "{kills} kills, {shards} shards");
    assert_eq!(resumed.into_inner(), (0..=shards).collect());
}

#[test]
fn splits_of_a_gguf_that_are_killed_at_any_point_are_whole_or_cannot_be_opened() {
    if !has_strace() {
        return;
    }
    let source = Sandbox::new();
    source.write("m.gguf", crate::gguf_files::plain_file());
    let old = "quantize m.gguf out/m.gguf --format q4_0 --max-shard-size 10kB";
    let new = "quantize m.gguf out/m.gguf --format q8_0 --max-shard-size 20kB --threads 1";
    let prepare = |first: Option<&str>| {
        let sandbox = Sandbox::new();
        sandbox.write("m.gguf", source.read("m.gguf"));
        sandbox.write("out/notes.txt", "stays");
        first.map(|line| sandbox.ok(line));
        sandbox
    };
    let expected = prepare(Some(new)).contents("out");
    for (first, line) in [(None, new.to_owned()), (Some(old), format!("{new} --force"))] {
        let kills = kill_everywhere(
            || prepare(first),
            &line,
            |sandbox| {
                let has_head = sandbox.list("out").iter().any(|name| name.contains("-00001-of-"));
                if has_head {
                    sandbox.ok("verify out/m.gguf --against m.gguf");
                }
                if !has_head
                    || first.is_some()
                    || sandbox.list("out").iter().any(|name| name.ends_with(".partial"))
                {
                    sandbox.ok(&line);
                }
                assert_eq!(sandbox.contents("out"), expected);
            },
        );
        assert!(kills > 20);
    }
}

#[test]
fn a_replacement_killed_at_any_point_leaves_the_old_output_or_the_new_or_none() {
    if !has_strace() {
        return;
    }
    let line = "quantize src out --force --threads 1";
    let source = source();
    let old = unbroken("rename src out", "out");
    let new = unbroken(line, "out");
    let prepare = || {
        let sandbox = source();
        sandbox.ok("rename src out");
        sandbox
    };
    let kills = kill_everywhere(prepare, line, |sandbox| {
        assert!(!sandbox.path("out").exists() || [&old, &new].contains(&&sandbox.contents("out")));
        go_on(sandbox, line, "out.partial");
        assert_eq!(sandbox.contents("out"), new);
    });
    assert!(kills > 20);
}

#[test]
fn a_single_file_killed_at_any_point_never_arrives_without_its_map() {
    if !has_strace() {
        return;
    }
    let line = "quantize src to/one.safetensors --threads 1";
    let expected = unbroken(line, "to");
    assert_eq!(expected.len(), 2);
    let kills = kill_everywhere(source(), line, |sandbox| {
        assert!(!sandbox.path("to/one.safetensors").exists() || sandbox.path("to/one_map.json").exists());
        go_on(sandbox, line, "to/one.safetensors.partial");
        assert_eq!(sandbox.contents("to"), expected);
    });
    assert!(kills > 15);
}

#[test]
fn a_part_or_a_finish_killed_at_any_point_can_be_run_again() {
    if !has_strace() {
        return;
    }
    let expected = unbroken(SHARDED, "out");
    let source = source();
    let [first, second] = [0, 1].map(|part| format!("{SHARDED} --part {part}/2"));
    let after = |lines: &[&str]| {
        let sandbox = source();
        lines.iter().for_each(|line| drop(sandbox.ok(line)));
        sandbox
    };
    let finish = |sandbox: &Sandbox| {
        go_on(sandbox, "finish out", "out.partial");
        assert_eq!(sandbox.contents("out"), expected);
    };
    let in_part = kill_everywhere(
        || after(&[&second]),
        &first,
        |sandbox| {
            sandbox.refuses("finish out", &["missing: 0;"]);
            sandbox.ok(&first);
            finish(sandbox);
        },
    );
    assert!(in_part > 5 && kill_everywhere(|| after(&[&first, &second]), "finish out", finish) > 10);
}

#[test]
fn a_full_disk_or_ctrl_c_keeps_the_finished_files_and_verify_checks_them_too() {
    if !has_strace() {
        return;
    }
    let expected = unbroken(SHARDED, "out");
    let stopped = |fault, status| {
        let sandbox = source()();
        assert_eq!(run_with_fault(&sandbox, SHARDED, ("fsync", 2), fault).status.code(), Some(status));
        sandbox
    };
    let verified = format!("{SHARDED} --verify");
    for sandbox in [stopped("error=ENOSPC", 3), stopped("signal=INT", 130)] {
        let report = sandbox.ok(&verified);
        assert!(report["resumed"].as_u64() > Some(0) && report["checks"][0].is_string());
        assert_eq!(sandbox.contents("out"), expected);
    }
    let sandbox = stopped("error=ENOSPC", 3);
    let kept = format!("out.partial/new/{}", sandbox.list("out.partial/new")[0]);
    let mut bytes = sandbox.read(&kept);
    *bytes.last_mut().unwrap() ^= 1;
    sandbox.write(&kept, bytes);
    sandbox.ok(SHARDED);
    assert_eq!(sandbox.contents("out"), expected, "the damaged file is written again");
}
