//! A system that fails us: each run ends with its exit status, and nothing is lost.

use std::process::{Command, Stdio};

use crate::resume::has_strace;
use crate::support::*;

/// The command for `line`, as the last arguments of `wrapper`.
pub fn under(sandbox: &Sandbox, wrapper: &[&str], line: &str) -> Command {
    let inner = sandbox.command(line);
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(inner.get_program()).args(inner.get_args()).current_dir(sandbox.path(""));
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

/// What `script` prints when it has mounts of its own, and `"$@"` runs `line`. `None` where that cannot be had.
fn with_mounts(sandbox: &Sandbox, script: &str, line: &str) -> Option<String> {
    let run = |script| under(sandbox, &["unshare", "-rm", "sh", "-c", script, "sh"], line).output();
    if !run("mount -t tmpfs none src").is_ok_and(|output| output.status.success()) {
        say_skipped("unshare and user namespaces");
        return None;
    }
    let output = run(script).unwrap();
    Some(String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_full_disk_keeps_the_old_output_and_the_same_command_succeeds_once_there_is_room() {
    let sandbox = Sandbox::with(&llama());
    let line = "cast src disk/out --dtype f32 --max-shard-size 90kB --force --quiet";
    sandbox.ok("rename src old");
    sandbox.ok(&line.replace("disk/out", "new"));
    // From no room at all, through room for the data alone, to a page too little.
    let script = r#"mkdir disk && mount -t tmpfs -o size=2m none disk && cp -r old disk/out
        used=$(du -sk disk | cut -f1)
        for room in $(seq 0 4 1000); do
            mount -o remount,size=$((used + room))k disk
            "$@" && break
            [ $? = 3 ] && diff -r old disk/out || echo "lost at $room"
        done
        diff -r new disk/out && [ "$(ls disk)" = out ] && echo whole"#;
    let Some(shown) = with_mounts(&sandbox, script, line) else { return };
    assert_says(&shown, &["No space left", "make room", "whole\n"]);
    assert!(!shown.contains("lost") && !shown.contains("panicked"), "{shown}");
}

#[test]
fn a_read_only_folder_can_be_read_and_is_named_when_it_cannot_be_written() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write(
        "jobs.toml",
        "[[job]]\nsrc = 'src'\ndst = 'src/../old/x'\nrecipe.stage = [{ kind = 'rename' }]",
    );
    sandbox.ok("rename src old");
    let before = sandbox.contents("old");
    let script = r#"mount --bind old old && mount -o remount,bind,ro old && "$@"; echo "status $?""#;
    for (line, words) in [
        ("quantize old out --verify", &["status 0"][..]),
        ("quantize src old/out", &["status 3", "old/out", "Read-only"]),
        ("quantize src old/model.safetensors --force", &["status 3", "Read-only"]),
        ("tier src -o old/tier.json", &["status 3", "tier.json", "Read-only"]),
        ("verify src --report old/report.html", &["status 3", "report.html"]),
        ("batch jobs.toml --junit old/junit.xml", &["status 3", "junit.xml"]),
    ] {
        let Some(shown) = with_mounts(&sandbox, script, line) else { return };
        assert_says(&shown, words);
    }
    assert_eq!(sandbox.contents("old"), before);
}

#[test]
fn closed_pipes_change_neither_the_output_nor_the_status() {
    let sandbox = Sandbox::with(&llama());
    for (line, status) in [
        ("quantize src out --exclude absent", 0),
        ("quantize src again --json", 0),
        ("inspect src", 0),
        ("tier src", 0),
        ("completions bash", 0),
        ("--help", 0),
        ("inspect absent --json", 2),
        ("nonsense --json", 2),
    ] {
        let writer = std::io::pipe().unwrap().1;
        let ended = sandbox.command(line).stdout(writer.try_clone().unwrap()).stderr(writer).status();
        assert_eq!(ended.unwrap().code(), Some(status), "{line}");
    }
    assert_eq!(sandbox.load("out"), sandbox.load("again"));
    sandbox.ok("verify out --against src");

    let full = std::fs::File::create("/dev/full").unwrap();
    let output = sandbox.command("tier src").stdout(full).stderr(Stdio::piped()).output().unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert_says(&String::from_utf8_lossy(&output.stderr), &["cannot write to stdout"]);
}

#[test]
fn a_source_is_never_mapped_and_may_end_early_at_any_read() {
    if !has_strace() {
        return;
    }
    let sandbox = Sandbox::with(&model_of(["a.weight", "b.weight"], &[2, 32]));
    let source = sandbox.path("src/model.safetensors").display().to_string();
    for number in 1.. {
        let cut = format!("inject=pread64:retval=0:when={number}");
        let strace = ["strace", "-f", "-o", "trace", "-P", &source, "-e", "trace=pread64,mmap", "-e", &cut];
        let output = under(&sandbox, &strace, "quantize src out --threads 1").output().unwrap();
        assert!(!String::from_utf8_lossy(&sandbox.read("trace")).contains("mmap"));
        if output.status.success() {
            assert!(number > 2);
            break;
        }
        assert_eq!((output.status.code(), sandbox.path("out").exists()), (Some(3), false));
        assert_says(&String::from_utf8_lossy(&output.stderr), &["model.safetensors", "changed"]);
    }
    sandbox.ok("verify out --against src");
}
