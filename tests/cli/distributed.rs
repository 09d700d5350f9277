//! PyTorch distributed checkpoints as sources. Those that PyTorch itself writes are in `tests/interop`.

mod writer;

use std::collections::BTreeMap;
use std::fs;

use safetensors::Dtype;
use serde_json::json;

use self::writer::{Entry, Shard};
use crate::hub_mock::Hub;
use crate::support::*;

/// A checkpoint before it is saved, so that a test can spoil it.
#[derive(Clone, Default)]
struct Sharded {
    entries: Vec<Entry>,
    files: BTreeMap<String, Vec<u8>>,
}

impl Sharded {
    /// `model` under the key `model`, beside an optimiser. Each tensor's first axes are cut into `parts`.
    fn of(model: &Model, parts: &[usize]) -> Sharded {
        let mut sharded = Sharded::default();
        for (name, tensor) in model {
            sharded.add(&format!("model/{name}"), tensor, parts);
            sharded.add(&format!("optimizer/state/{name}/exp_avg"), &weight(name, &tensor.shape), parts);
        }
        sharded
    }

    /// Slashes separate the keys of `path`.
    fn add(&mut self, path: &str, tensor: &Tensor, parts: &[usize]) {
        let parts: Vec<usize> = (0..tensor.shape.len()).map(|axis| *parts.get(axis).unwrap_or(&1)).collect();
        let mut shards = writer::cut(&tensor.shape, &parts);
        for shard in &mut shards {
            let archive = writer::archive(&shard.shape, &data_of(shard, tensor));
            let file = self.files.entry(shard.file.clone()).or_default();
            shard.offset = file.len();
            shard.length = archive.len();
            file.extend(archive);
        }
        let path = path.split('/').map(str::to_owned).collect();
        self.entries.push(Entry { path, shape: Some(tensor.shape.clone()), shards });
    }

    fn save(&self, sandbox: &Sandbox, folder: &str) {
        fs::remove_dir_all(sandbox.path(folder)).ok();
        sandbox.write(&format!("{folder}/.metadata"), writer::metadata(&self.entries));
        for (name, bytes) in &self.files {
            sandbox.write(&format!("{folder}/{name}"), bytes);
        }
    }

    fn in_sandbox(&self) -> Sandbox {
        let sandbox = Sandbox::new();
        self.save(&sandbox, "src");
        sandbox
    }
}

fn data_of(shard: &Shard, tensor: &Tensor) -> Vec<u8> {
    let mut positions = vec![0];
    for (axis, side) in tensor.shape.iter().enumerate() {
        let along =
            |outer: usize| (0..shard.shape[axis]).map(move |at| outer * side + shard.start[axis] + at);
        positions = positions.into_iter().flat_map(along).collect();
    }
    positions
        .into_iter()
        .flat_map(|position| [tensor.data[2 * position], tensor.data[2 * position + 1]])
        .collect()
}

fn weight(seed: &str, shape: &[usize]) -> Tensor {
    Tensor::random(&format!("sharded {seed}"), Dtype::BF16, shape)
}

fn one_weight() -> Model {
    [("w".into(), weight("the model", &[6, 4]))].into()
}

/// `bytes` with each `old` replaced by `new`, which is as long.
fn replaced(mut bytes: Vec<u8>, old: &str, new: &str) -> Vec<u8> {
    let places: Vec<usize> = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(old.as_bytes())).collect();
    assert!(!places.is_empty(), "{old}");
    for at in places {
        bytes[at..][..old.len()].copy_from_slice(new.as_bytes());
    }
    bytes
}

#[test]
fn shards_on_any_axes_are_joined() {
    let shapes: [&[usize]; 6] = [&[], &[0, 3], &[5], &[2, 9], &[3, 5, 7], &[301, 503]];
    let model: Model = shapes.map(|shape| (format!("{shape:?}"), weight("w", shape))).into();
    // The last has more files than stay open at a time.
    for parts in [&[1][..], &[4], &[1, 4], &[2, 3], &[1, 2, 4], &[4, 5]] {
        let sandbox = Sharded::of(&model, parts).in_sandbox();
        let report = sandbox.ok("rename src out");
        assert_eq!(sandbox.load("out"), model, "{parts:?}");
        assert_says(&report["warnings"], &["taken from `model`; left out: `optimizer` (6 tensors)"]);
    }
}

#[test]
fn every_command_gives_what_it_gives_for_the_whole_model() {
    let model = llama();
    let sandbox = Sandbox::with(&model);
    Sharded::of(&model, &[2, 2]).save(&sandbox, "sharded");
    for name in ["config.json", "tokenizer.json"] {
        sandbox.write(&format!("sharded/{name}"), sandbox.read(&format!("src/{name}")));
    }
    for (number, line) in
        ["rename --keep-shards", "quantize --format nvfp4", "cast --dtype f16"].iter().enumerate()
    {
        sandbox.ok(&format!("{line} src whole{number}"));
        let report = sandbox.ok(&format!("{line} sharded joined{number} --verify"));
        assert_eq!(report["not_copied"], json!([]));
        assert_eq!(sandbox.load(&format!("joined{number}")), sandbox.load(&format!("whole{number}")));
        assert_eq!(sandbox.list(&format!("joined{number}")), sandbox.list(&format!("whole{number}")));
    }
    sandbox.ok("diff src sharded");
    sandbox.ok("verify sharded");
    sandbox.ok("quantize sharded overlay --format nvfp4 --overlay");
    sandbox.ok("apply sharded overlay applied");
    assert_eq!(sandbox.load("applied"), sandbox.load("whole1"));
}

#[test]
fn the_model_is_found_under_the_keys_that_trainers_use() {
    let cases: [(&[&str], &[&str], &str); 10] = [
        (
            &["app/model/a.w", "app/optim/state/a.w/step"],
            &["a.w"],
            "`app.model`; left out: `app.optim` (1 tensor)",
        ),
        (&["state_dict/model.a", "optimizer_0/state/0/step"], &["model.a"], "left out: `optimizer_0`"),
        (&["model/a", "ema/a", "ema/b", "step"], &["a"], "left out: `ema` (2 tensors), `step` (1 tensor)"),
        (&["model/text/a", "model/vision/a"], &["text.a", "vision.a"], ""),
        (&["net/a", "lr_scheduler/rate"], &["a"], "from `net`; left out: `lr_scheduler`"),
        // In a flat state dict, these keys begin the tensors' own names.
        (&["model.a", "model.scaler.b"], &["model.a", "model.scaler.b"], ""),
        (
            &["a", "optimizer.state.a", "chained_1.optimizer.a"],
            &["a"],
            "`chained_1.optimizer` (1 tensor), `optimizer`",
        ),
        (&["student/a", "teacher/a", "optim/a"], &["student.a", "teacher.a"], "cannot tell which key holds"),
        (&["a", "ema/model/a"], &["a", "ema.model.a"], "full names: the top level, `ema.model`"),
        (&["model/_orig_mod.a"], &["_orig_mod.a"], "`rename --strip-prefix _orig_mod.`"),
    ];
    for (paths, names, warning) in cases {
        let mut sharded = Sharded::default();
        paths.iter().for_each(|path| sharded.add(path, &weight(path, &[4]), &[2]));
        let sandbox = sharded.in_sandbox();
        let warnings = sandbox.ok("rename src out")["warnings"].take();
        assert_says(&warnings, &[warning]);
        assert_eq!(warnings == json!([]), warning.is_empty(), "{warnings}");
        let expected = names.iter().zip(paths).map(|(name, path)| (name.to_string(), weight(path, &[4])));
        assert_eq!(sandbox.load("out"), expected.collect());
    }
}

#[test]
fn values_that_are_no_weights_are_named() {
    let mut sharded = Sharded::of(&one_weight(), &[2]);
    let path = vec!["model".into(), "norm._extra_state".into()];
    sharded.entries.push(Entry { path, shape: None, shards: Vec::new() });
    assert_says(&sharded.in_sandbox().ok("inspect src")["warnings"], &["`model.norm._extra_state`"]);
    sharded.entries.remove(0);
    sharded.in_sandbox().refuses("rename src out", &["holds no model, only: `optimizer` (1 tensor)"]);
    sharded.add("model/layer._flat_param", &weight("flat", &[8]), &[2]);
    sharded.in_sandbox().refuses("rename src out", &["`model.layer._flat_param` holds several parameters"]);
    Sharded::default().in_sandbox().refuses("rename src out", &["holds no tensors"]);
}

#[test]
fn shards_that_do_not_fill_their_tensor_are_refused() {
    type Change = fn(&mut Vec<Shard>);
    let cases: [(Change, &str); 10] = [
        (|shards| drop(shards.remove(1)), "`model.w` is missing the shard at [0, 2]"),
        (|shards| shards.truncate(2), "`model.w` is missing the shard at [3, 0]"),
        (Vec::clear, "`model.w` is missing the shard at [0, 0]"),
        (|shards| shards.push(shards[3].clone()), "`model.w` has overlapping shards, at [3, 2] and [3, 2]"),
        (|shards| shards[0].shape[0] = 4, "`model.w` has overlapping shards, at [0, 0] and [3, 0]"),
        (|shards| shards[3].start[1] = 3, "`model.w` has a shard at [3, 3] that reaches beyond the tensor"),
        (|shards| shards[3].shape.push(1), "its `model.w` is missing or malformed"),
        (|shards| shards[1].file = shards[0].file.clone(), "whose bytes overlap those of another"),
        (|shards| shards[2].offset += 1, "__2_0.distcp: tensor `model.w` has a shard that cannot be read"),
        (|shards| shards[2].length -= 30, "__2_0.distcp: tensor `model.w` has a shard that cannot be read"),
    ];
    for (change, words) in cases {
        let mut sharded = Sharded::of(&one_weight(), &[2, 2]);
        change(&mut sharded.entries[0].shards);
        let sandbox = sharded.in_sandbox();
        sandbox.refuses("rename src out", &[words]);
        sandbox.fails(1, "verify src", &[words]);
    }
}

#[test]
fn a_file_that_is_missing_cut_or_from_another_save_is_named() {
    let mut sharded = Sharded::of(&one_weight(), &[2]);
    // A file that holds none of the model need not be there.
    sharded.entries[1].shards[0].file = "__0_1.distcp".into();
    let sandbox = sharded.in_sandbox();
    sandbox.ok("inspect src");

    let sound = sandbox.read("src/__1_0.distcp");
    sandbox.write("src/__1_0.distcp", &sound[..sound.len() - 1]);
    sandbox.refuses("rename src out", &["__1_0.distcp: truncated"]);
    let other = Sharded::of(&[("w".into(), weight("other", &[8, 3]))].into(), &[2]);
    sandbox.write("src/__1_0.distcp", &other.files["__1_0.distcp"]);
    sandbox.refuses("rename src out", &["__1_0.distcp", "is BF16 [4, 3], where .metadata says BF16 [3, 4]"]);
    fs::remove_file(sandbox.path("src/__1_0.distcp")).unwrap();
    sandbox.refuses("rename src out", &["files that are missing: __1_0.distcp"]);
    fs::remove_file(sandbox.path("src/.metadata")).unwrap();
    sandbox.refuses("rename src out", &["without their .metadata"]);
}

#[test]
fn metadata_that_is_not_understood_is_refused() {
    let sandbox = Sharded::of(&one_weight(), &[2]).in_sandbox();
    let sound = sandbox.read("src/.metadata");
    let with = |old, new| replaced(sound.clone(), old, new);
    for (bytes, words) in [
        (Vec::new(), "not the .metadata of a distributed checkpoint"),
        (sound[..sound.len() / 2].into(), "it ends too early"),
        (b"version https://git-lfs.github.com/spec/v1".into(), "Git LFS pointer"),
        (b"cos\nmkdir\nU\x03ran\x85R.".into(), "its `state_dict_metadata` is missing"),
        (with("1.0.0", "2.0.0"), "version 2.0.0"),
        (with("_StorageInfo", "_ArchiveInfo"), "does not know (`_ArchiveInfo`)"),
        (with("length", "cipher"), "does not know (`cipher`)"),
        (with("TensorStorageMetadata", "SparseStorageMetadata"), "does not know (`SparseStorageMetadata`)"),
        (with("__1_0.distcp", "../10.distcp"), "`../10.distcp`, which lies outside"),
    ] {
        sandbox.write("src/.metadata", bytes);
        sandbox.refuses("rename src out", &[".metadata", words]);
    }
}

#[test]
fn no_one_damaged_byte_causes_a_panic() {
    let mut sharded = Sharded::default();
    sharded.add("model/w", &weight("w", &[2, 4]), &[1, 2]);
    let sandbox = sharded.in_sandbox();
    // A checkpoint that opens is then refused for its manifest, which spares the slow rest of each inspection.
    sandbox.write("src/ckptforge.json", "damaged");
    for name in ["src/.metadata", "src/__1_0.distcp"] {
        let sound = sandbox.read(name);
        let mut refused = 0;
        for at in 0..sound.len() {
            for byte in [0, 0x7f, 0xff] {
                let mut damaged = sound.clone();
                damaged[at] = byte;
                sandbox.write(name, damaged);
                let error = ckptforge::inspect(sandbox.path("src")).unwrap_err();
                refused += usize::from(!error.to_string().contains("ckptforge.json"));
            }
        }
        assert!((sound.len()..3 * sound.len()).contains(&refused), "{name}");
        sandbox.write(name, sound);
    }
}

#[test]
fn a_model_in_another_form_is_preferred_and_a_trainers_own_files_are_not() {
    let sandbox = Sandbox::new();
    Sharded::of(&one_weight(), &[2]).save(&sandbox, "run/step-9");
    sandbox.refuses("inspect run", &["step-9/"]);
    sandbox.refuses("inspect run/step-9/__0_0.distcp", &["name its folder"]);
    sandbox.write("run/step-9/common.pt", "the trainer's arguments");
    assert_eq!(sandbox.ok("rename run/step-9 a")["not_copied"], json!(["common.pt"]));
    assert_eq!(sandbox.load("a"), one_weight());

    sandbox.save("run/step-9/model.safetensors", &llama());
    assert_says(&sandbox.ok("rename run/step-9 b")["warnings"], &["also holds a distributed checkpoint"]);
    assert_eq!(sandbox.load("b"), llama());
    sandbox.ok("rename run/step-9/.metadata c");
    assert_eq!(sandbox.load("c"), one_weight());
}

#[test]
fn no_output_replaces_a_file_of_the_checkpoint() {
    let sandbox = Sharded::of(&one_weight(), &[2]).in_sandbox();
    let before = sandbox.contents("src");
    for source in ["src", "src/.metadata"] {
        for file in [".metadata", "__1_0.distcp"] {
            let line = format!("rename {source} out --emit-map src/{file} --force");
            sandbox.refuses(&line, &["would replace or change the input"]);
        }
        sandbox.refuses(&format!("rename {source} src --force"), &["would replace or change the input"]);
    }
    assert_eq!(sandbox.contents("src"), before);
}

#[cfg(unix)]
#[test]
fn links_that_lead_out_of_the_folder_are_refused() {
    for name in [".metadata", "__1_0.distcp"] {
        let sandbox = Sharded::of(&one_weight(), &[2]).in_sandbox();
        let link = sandbox.path(&format!("src/{name}"));
        fs::rename(&link, sandbox.path("outside")).unwrap();
        std::os::unix::fs::symlink("../outside", link).unwrap();
        sandbox.refuses("rename src out", &[name, "leads out of its folder"]);
        sandbox.ok("rename src out --follow-links");
        assert_eq!(sandbox.load("out"), one_weight());
    }
}

#[test]
fn a_batch_does_a_job_again_once_any_file_has_changed() {
    let sandbox = Sharded::of(&one_weight(), &[2]).in_sandbox();
    sandbox.write("jobs.toml", "[[job]]\nsrc = 'src'\ndst = 'out'\nrecipe.stage = [{ kind = 'rename' }]");
    let status = || sandbox.ok("batch jobs.toml")["jobs"][0]["status"].take();
    let done = status();
    assert_ne!(status(), done);
    sandbox.write("src/.metadata", sandbox.read("src/.metadata"));
    assert_eq!(status(), done);

    let later = Sharded::of(&[("w".into(), weight("later", &[6, 4]))].into(), &[2]);
    sandbox.write("src/__1_0.distcp", &later.files["__1_0.distcp"]);
    assert_eq!(status(), done);
    assert_eq!(sandbox.load("out")["w"].data[24..], weight("later", &[6, 4]).data[24..]);
}

#[test]
fn only_the_models_shards_are_fetched_from_the_hub() {
    // Smaller files would be fetched whole.
    let model = model_of(["a", "b"], &[640, 1024]);
    for parts in [&[4][..], &[1, 4]] {
        let sandbox = Sharded::of(&model, parts).in_sandbox();
        let hub = Hub::serving(&sandbox, "src");
        let sizes_fetched = |line| {
            hub.run(&sandbox, line, 0);
            let ranges = hub.state().requests.split_off(0).into_iter().filter_map(|request| request.range);
            Vec::from_iter(ranges.map(|(first, last)| last + 1 - first))
        };
        assert_eq!(sizes_fetched("inspect hf://org/model").len(), 2 * 8, "two requests for each shard");
        let fetched: usize = sizes_fetched("rename hf://org/model out").iter().sum();
        assert_eq!(sandbox.load("out"), model);
        let size: usize = model.values().map(|tensor| tensor.data.len()).sum();
        assert!((size..size * 11 / 10).contains(&fetched), "{fetched} bytes for {size}");
    }
}
