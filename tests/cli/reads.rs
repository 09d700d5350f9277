//! How often a command reads its files, by the kernel's counts.

use safetensors::Dtype::{self, BF16, F8_E4M3, F32, F64};
use serde_json::json;

use crate::faults::under;
use crate::support::*;

/// What a command reads besides tensors: libraries, headers, configs and manifests.
const OTHER_BYTES: f64 = 150_000.0;

struct Reads {
    /// The bytes that its calls asked for.
    bytes: f64,
    calls: f64,
}

/// A shell's counts include those of the children that it has waited for.
#[track_caller]
fn reads(sandbox: &Sandbox, block_bytes: usize, line: &str) -> Reads {
    // Two threads may both run a scan that their jobs share, and the counts would then vary.
    let script = r#""$@" --threads 1 --quiet >&2 && cat /proc/$$/io"#;
    let mut command = under(sandbox, &["sh", "-c", script, "sh"], line);
    let output = command.env("CKPTFORGE_BLOCK_BYTES", block_bytes.to_string()).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    let counts = String::from_utf8(output.stdout).unwrap();
    let count = |key: &str| counts.lines().find_map(|line| line.strip_prefix(key)).unwrap().parse().unwrap();
    Reads { bytes: count("rchar: "), calls: count("syscr: ") }
}

fn size(sandbox: &Sandbox, name: &str) -> f64 {
    if sandbox.path(name).is_dir() {
        return sandbox.list(name).iter().map(|file| size(sandbox, &format!("{name}/{file}"))).sum();
    }
    sandbox.path(name).metadata().unwrap().len() as f64
}

/// Has `src` with `matrix`, and `map.json`, which transposes it.
fn to_transpose(matrix: &Tensor) -> Sandbox {
    let sandbox = Sandbox::with(&Model::from([("a.weight".into(), matrix.clone())]));
    let rule = json!({"old": "a.weight", "new": {"name": "b.weight", "transpose": true}});
    sandbox.write_json("map.json", json!({"dialect": {"old": {}, "new": {}}, "group": [{"rules": [rule]}]}));
    sandbox
}

fn transposed(matrix: &Tensor) -> Tensor {
    let [rows, columns] = matrix.shape[..] else { panic!("no matrix") };
    let size = matrix.dtype.bitsize() / 8;
    let element = |at: usize| &matrix.data[(at % rows * columns + at / rows) * size..][..size];
    let data = (0..rows * columns).flat_map(element).copied().collect();
    Tensor { dtype: matrix.dtype, shape: vec![columns, rows], data }
}

#[test]
fn tiles_of_any_size_give_the_transposed_matrix() {
    let cases: [(Dtype, [usize; 2]); 7] = [
        (BF16, [301, 77]),
        (BF16, [3, 9001]),
        (BF16, [9001, 3]),
        (BF16, [1, 70]),
        (F8_E4M3, [130, 2500]),
        (F32, [67, 1031]),
        (F64, [100, 50]),
    ];
    for (dtype, shape) in cases {
        let matrix = Tensor::noise("matrix", dtype, &shape);
        let sandbox = to_transpose(&matrix);
        for block_bytes in [64, 1024, 256 << 10] {
            reads(&sandbox, block_bytes, "rename src out --map map.json --to new --force --verify");
            assert_eq!(sandbox.load("out")["b.weight"], transposed(&matrix), "{block_bytes}");
        }
    }
}

#[test]
fn four_times_the_rows_to_transpose_take_four_times_the_reads() {
    let rename = json!({"kind": "rename", "map": "map.json", "to": "new"});
    let recipes = [
        json!([rename]),
        json!([rename, {"kind": "cast", "dtype": "f32"}]),
        json!([rename, {"kind": "quantize", "format": "nvfp4", "include": "b"}]),
    ];
    let sandboxes = [2048, 8192].map(|rows| to_transpose(&Tensor::random("matrix", BF16, &[rows, 128])));
    for stages in recipes {
        for line in ["run --recipe recipe.json src out --force", "verify out --against src"] {
            let [small, large] = sandboxes.each_ref().map(|sandbox| {
                sandbox.write_json("recipe.json", json!({"stage": stages}));
                reads(sandbox, 4096, line)
            });
            assert!(
                large.bytes < 4.5 * small.bytes,
                "{line} of {stages}: {} and {}",
                small.bytes,
                large.bytes
            );
            assert!(
                large.calls < 4.5 * small.calls,
                "{line} of {stages}: {} and {}",
                small.calls,
                large.calls
            );
        }

        // Tiles change no byte of what a later stage makes.
        let sandbox = &sandboxes[1];
        sandbox.ok("rename src step --map map.json --to new --force");
        let mut rest = stages.clone();
        rest[0] = json!({"kind": "rename"});
        sandbox.write_json("rest.json", json!({"stage": rest}));
        sandbox.ok("run --recipe rest.json step stepwise --force");
        assert_eq!(sandbox.load("out"), sandbox.load("stepwise"));
    }
}

#[test]
fn verify_reads_each_side_once() {
    let names = (0..2).flat_map(|layer| MLP.map(|module| format!("model.layers.{layer}.{module}.weight")));
    let sandbox = Sandbox::with(&model_of(names, &[512, 512]));
    for (command, output) in [
        ("rename src out --max-shard-size 1MB", "out"),
        ("cast src out --dtype f32", "out"),
        ("quantize src out", "out"),
        ("quantize src out --format fp8-block", "out"),
        ("quantize src out --format nvfp4", "out"),
        ("quantize src one.safetensors --format mxfp8", "one.safetensors"),
    ] {
        sandbox.ok(&format!("{command} --force"));
        let both = size(&sandbox, "src") + size(&sandbox, output);
        let read = reads(&sandbox, 256 << 10, &format!("verify {output} --against src")).bytes;
        assert!((both * 0.99..both + OTHER_BYTES).contains(&read), "{command}: {read} bytes read of {both}");
    }
}

#[test]
fn a_checksum_covers_the_bytes_that_the_comparison_did_not_come_to() {
    let sandbox = Sandbox::with(&model_of(["a.weight", "b.weight"], &[512, 1024]));
    sandbox.ok("rename src out");
    // The comparison stops at its first difference, and has no use for a tensor that the source lacks.
    let mut other = sandbox.load("src");
    other.remove("b.weight");
    other.get_mut("a.weight").unwrap().data[0] ^= 1;
    sandbox.save("other.safetensors", &other);
    let line = "verify out --against other.safetensors --threads 1";
    assert_says(&sandbox.run(line, 1)["checks"], &["2 tensors match their checksums"]);

    let mut bytes = sandbox.read("out/model.safetensors");
    for from_end in [1, 1 + (1 << 20)] {
        let at = bytes.len() - from_end;
        bytes[at] ^= 1;
    }
    sandbox.write("out/model.safetensors", bytes);
    assert_says(&sandbox.run(line, 1)["errors"][0], &["differ from their checksums", "a.weight", "b.weight"]);
}

#[test]
fn a_hybrid_that_scores_reads_its_experts_once_for_that_and_once_to_encode() {
    let experts = (0..8).flat_map(|expert| {
        ["gate", "up", "down"].map(|part| format!("model.layers.0.mlp.experts.{expert}.{part}_proj.weight"))
    });
    let sandbox = Sandbox::with(&model_of(experts, &[256, 256]));
    let source = size(&sandbox, "src");
    // The kept expert is read once more, for its global scale, just before it is encoded.
    let read = reads(&sandbox, 256 << 10, "hybrid src out --keep-experts 1").bytes;
    assert!(read < source * 2.125 + OTHER_BYTES, "{read} bytes read of {source}");
    sandbox.ok("score src -o scores.json");
    let read = reads(&sandbox, 256 << 10, "hybrid src again --keep-experts 1 --scores scores.json").bytes;
    assert!(read < source * 1.125 + OTHER_BYTES, "{read} bytes read of {source}");
}
