use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn a_folder_gets_shards_an_index_and_side_files_but_no_other_weights() {
    let sandbox = Sandbox::with(&llama());
    fs::rename(
        sandbox.path("src/model.safetensors"),
        sandbox.path("src/diffusion_pytorch_model.safetensors"),
    )
    .unwrap();
    for name in [
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "original/consolidated.pth",
        "original/params.json",
        ".git/config",
        "1_Pooling/config.json",
    ] {
        sandbox.write(&format!("src/{name}"), "other");
    }
    let report = sandbox.ok("quantize src out --max-shard-size 80kB");
    assert_eq!(
        report["not_copied"],
        json!(["original/", "pytorch_model.bin", "pytorch_model.bin.index.json"])
    );
    let shards = [1, 2].map(|number| format!("diffusion_pytorch_model-0000{number}-of-00002.safetensors"));
    let index = "diffusion_pytorch_model.safetensors.index.json";
    assert_eq!(
        sandbox.list("out"),
        [
            "1_Pooling",
            "ckptforge.json",
            "config.json",
            &shards[0],
            &shards[1],
            index,
            "quanto_qmap.json",
            "tokenizer.json"
        ]
    );
    assert_eq!(sandbox.read("out/config.json"), sandbox.read("src/config.json"));

    let index = sandbox.json(&format!("out/{index}"));
    assert_eq!(index["metadata"]["total_size"], report["output"]["bytes"]);
    for shard in shards {
        let model = sandbox.load(&format!("out/{shard}"));
        assert!(model.keys().all(|name| index["weight_map"][name] == shard));
        assert!(model.values().map(|tensor| tensor.data.len()).sum::<usize>() <= 80_000);
        assert_eq!(modules_with(&model, ".weight._data"), modules_with(&model, ".weight._scale"));
        assert_eq!(sandbox.metadata(&format!("out/{shard}")), json!({"format": "pt"}));
    }
    sandbox.ok("quantize src out --force");
}

#[test]
fn a_lone_file_brings_no_side_files_and_config_supplies_one() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("rename src/model.safetensors bare");
    assert_eq!(sandbox.list("bare"), ["ckptforge.json", "model.safetensors"]);
    sandbox.ok("rename src/model.safetensors configured --config src/config.json");
    assert_eq!(sandbox.json("configured/config.json"), sandbox.json("src/config.json"));
}

#[test]
fn force_replaces_only_our_own_output_and_only_once_the_new_one_is_whole() {
    let sandbox = Sandbox::with(&llama());
    fs::create_dir(sandbox.path("out")).unwrap();
    sandbox.ok("rename src out --max-shard-size 40kB");
    sandbox.refuses("rename src out", &["already exists"]);
    sandbox.ok("quantize src out --force");
    assert_eq!(
        sandbox.list("out"),
        ["ckptforge.json", "config.json", "model.safetensors", "quanto_qmap.json", "tokenizer.json"]
    );

    let before = sandbox.contents("out");
    sandbox.save(
        "nan.safetensors",
        &[("m.weight".into(), Tensor::new(safetensors::Dtype::F32, &[1, 1], &[f32::NAN]))].into(),
    );
    sandbox.refuses("quantize nan.safetensors out --force", &["NaN"]);
    assert_eq!(sandbox.contents("out"), before);

    sandbox.write("out/notes.txt", "mine");
    sandbox.refuses("rename src out --force", &["did not write", "notes.txt"]);
    sandbox.write("one.safetensors", "old");
    sandbox.refuses("rename src one.safetensors", &["already exists"]);
    sandbox.ok("rename src one.safetensors --force");
    assert_eq!(sandbox.load("one.safetensors"), llama());
}

#[test]
fn the_source_is_never_a_destination() {
    let sandbox = Sandbox::with(&llama());
    sandbox.ok("rename src ours");
    let before = sandbox.contents("ours");
    for paths in [
        "ours ours",
        "ours ours/../ours/",
        "ours .",
        "ours/model.safetensors ours",
        "ours/model.safetensors ours/model.safetensors",
        "ours ours/new.safetensors",
    ] {
        sandbox.refuses(&format!("rename {paths} --force"), &["replace or change the input"]);
    }
    assert_eq!(sandbox.contents("ours"), before);
    sandbox.ok("rename ours/model.safetensors ours/beside.safetensors");
}

#[test]
fn somebody_elses_partial_folder_is_left_alone() {
    let sandbox = Sandbox::with(&llama());
    sandbox.write("out.partial/new/thesis.txt", "mine");
    sandbox.refuses("rename src out --force", &["out.partial", "did not write"]);
    assert_eq!(sandbox.read("out.partial/new/thesis.txt"), b"mine");
}

#[cfg(unix)]
mod unix {
    use std::process::{Child, Command, Stdio};

    use super::*;

    fn send(signal: &str, child: &Child) {
        Command::new("sh").args(["-c", &format!("kill {signal} {}", child.id())]).status().unwrap();
    }

    /// Starts on a large sparse source, and pauses the run once it is writing.
    fn start_and_pause(sandbox: &Sandbox) -> Child {
        sandbox.save_sparse(
            "huge.safetensors",
            &[("m.weight".into(), safetensors::Dtype::BF16, vec![1, 1 << 31])],
        );
        let mut command = sandbox.command("quantize huge.safetensors out --threads 1");
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while !sandbox.path("out.partial/new/huge.safetensors").exists() {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        send("-STOP", &child);
        child
    }

    #[test]
    fn a_run_that_is_stopped_leaves_no_destination_and_the_next_one_succeeds() {
        for (signal, status) in [("-INT", Some(130)), ("-KILL", None)] {
            let sandbox = Sandbox::with(&llama());
            let mut child = start_and_pause(&sandbox);
            let others = ["rename src out", "quantize huge.safetensors out --part 0/2", "finish out"]
                .map(|line| sandbox.command(line).output().unwrap());
            send(signal, &child);
            send("-CONT", &child);
            assert_eq!(child.wait().unwrap().code(), status);
            for other in others {
                assert_says(&String::from_utf8_lossy(&other.stderr), &["another run is writing here"]);
            }
            assert_eq!(sandbox.list(""), ["huge.safetensors", "out.partial", "src"]);
            sandbox.ok("rename src out");
            assert_eq!((sandbox.load("out"), sandbox.path("out.partial").exists()), (llama(), false));
        }
    }

    #[test]
    fn free_space_is_checked_before_anything_is_written() {
        let sandbox = Sandbox::new();
        sandbox
            .save_sparse("huge.safetensors", &[("m.weight".into(), safetensors::Dtype::U8, vec![15 << 40])]);
        let report = sandbox.run("rename huge.safetensors out", 3);
        assert_says(&report["errors"], &["16492675 MB are needed", "make room"]);
        assert!(sandbox.list("out.partial/new").is_empty());
    }

    #[test]
    fn a_source_that_shrinks_is_an_io_failure() {
        let sandbox = Sandbox::new();
        let mut child = start_and_pause(&sandbox);
        sandbox.resize("huge.safetensors", 100);
        send("-CONT", &child);
        assert_eq!((child.wait().unwrap().code(), sandbox.path("out").exists()), (Some(3), false));
    }
}
