//! GGUF as a container: splits, parts, the record, and damaged files. The source is a GGUF that the tests write.

use std::fs;

use safetensors::Dtype;

use crate::hub_mock::Hub;
use crate::support::*;

const SPLIT: &str = "quantize m.gguf out/q.gguf --format q8_0 --max-shard-size 20kB";

/// Four F32 matrices and a norm, under an architecture that no family has.
pub fn plain_file() -> Vec<u8> {
    let matrices = (0..4).map(|layer| (format!("blk.{layer}.ffn_up.weight"), vec![64, 256]));
    let tensors = matrices.chain([("output_norm.weight".into(), vec![7])]);
    let long = |number: usize| (number as u64).to_le_bytes().to_vec();
    let short = |number: usize| (number as u32).to_le_bytes().to_vec();
    let text = |text: &str| [long(text.len()), text.into()].concat();
    let mut header = [b"GGUF".to_vec(), short(3), long(5), long(2)].concat();
    header.extend([text("general.architecture"), short(8), text("made-up")].concat());
    header.extend([text("made-up.block_count"), short(4), short(4)].concat());
    let mut data = Vec::new();
    for (name, shape) in tensors {
        header.extend([text(&name), short(shape.len())].concat());
        header.extend(shape.iter().rev().flat_map(|side| long(*side)));
        header.extend([short(0), long(data.len())].concat());
        data.extend(Tensor::random(&name, Dtype::F32, &shape).data);
        data.resize(data.len().next_multiple_of(32), 0);
    }
    header.resize(header.len().next_multiple_of(32), 0);
    [header, data].concat()
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("m.gguf", plain_file());
    sandbox
}

fn split(number: usize) -> String {
    format!("out/q-{number:05}-of-00004.gguf")
}

/// Where the bytes after `text` start.
fn after(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len()
}

#[test]
fn splits_hold_what_one_file_holds_and_any_of_their_names_opens_them() {
    let sandbox = sandbox();
    assert_eq!(sandbox.ok(&format!("{SPLIT} --verify"))["files"].as_array().unwrap().len(), 4);
    assert_eq!(sandbox.list("out").len(), 4);
    sandbox.ok("quantize m.gguf whole.gguf --format Q8_0");
    for name in ["out/q.gguf".into(), split(1), split(3)] {
        assert_eq!(sandbox.ok(&format!("diff {name} whole.gguf"))["equal"], true);
        assert_says(
            &sandbox.ok(&format!("verify {name} --against m.gguf")),
            &["5 tensors match their checksums"],
        );
    }
    let inspection = sandbox.ok("inspect out/q.gguf");
    assert_eq!(inspection["architecture"], "made-up");
    assert_eq!(inspection["layouts"]["Q8_0"], 4);
    assert_eq!(inspection["tensors"][0]["shape"], serde_json::json!([64, 256]));
    assert_eq!(inspection["tensors"], sandbox.ok(&format!("{SPLIT} --dry-run --force"))["tensors"]);
}

#[test]
fn a_file_of_keys_alone_is_refused_as_having_no_tensors() {
    let sandbox = Sandbox::new();
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let counts = [0u64, 1].map(u64::to_le_bytes).concat();
    let key = [text("general.architecture"), 8u32.to_le_bytes().into(), text("llama")].concat();
    sandbox.write("vocab.gguf", [b"GGUF".to_vec(), 3u32.to_le_bytes().into(), counts, key].concat());
    assert_eq!(sandbox.ok("inspect vocab.gguf")["input"]["tensors"], 0);
    sandbox.refuses("dequantize vocab.gguf out", &["holds no tensors"]);
}

#[test]
fn parts_equal_one_run() {
    let sandbox = sandbox();
    for part in ["2/3", "0/3"] {
        sandbox.ok(&format!("{SPLIT} --part {part}"));
    }
    sandbox.refuses("finish out/q.gguf", &["missing: 1"]);
    sandbox.ok(&format!("{SPLIT} --part 1/3"));
    sandbox.ok("finish out/q.gguf");
    sandbox.ok(&SPLIT.replace("out/", "single/"));
    assert_eq!(sandbox.contents("out"), sandbox.contents("single"));

    sandbox.ok(&format!("{} --part 0/2", SPLIT.replace("out/", "resumed/")));
    assert_eq!(sandbox.ok(&SPLIT.replace("out/", "resumed/"))["resumed"], 2);
    assert_eq!(sandbox.contents("resumed"), sandbox.contents("single"));
}

#[test]
fn only_force_replaces_splits_and_it_leaves_none_of_the_old_ones() {
    let sandbox = sandbox();
    sandbox.write("out/q-other.gguf", "stays");
    sandbox.ok(SPLIT);
    sandbox.refuses("quantize m.gguf out/q.gguf", &["q-00001-of-00004.gguf", "--force"]);
    sandbox.refuses(&format!("quantize {} out/q.gguf --force", split(1)), &["input"]);
    sandbox.ok("quantize m.gguf out/q.gguf --force");
    assert_eq!(sandbox.list("out"), ["q-other.gguf", "q.gguf"]);
    sandbox.refuses(SPLIT, &["--force"]);
    sandbox.ok(&format!("{SPLIT} --force"));
    assert_eq!(sandbox.list("out").len(), 5);
    assert!(!sandbox.path("out/q.gguf").exists());
}

#[test]
fn a_missing_renamed_or_foreign_split_is_named() {
    let sandbox = sandbox();
    sandbox.ok(SPLIT);
    sandbox.ok(&SPLIT.replace("out/", "other/").replace("q8_0", "q8_0 --exclude nothing"));
    fs::copy(sandbox.path(&split(2).replace("out/", "other/")), sandbox.path(&split(2))).unwrap();
    sandbox.fails(1, "verify out/q.gguf", &["q-00002-of-00004.gguf"]);
    fs::copy(sandbox.path(&split(3)), sandbox.path(&split(2))).unwrap();
    sandbox.refuses("inspect out/q.gguf", &["q-00002-of-00004.gguf", "same model"]);
    fs::rename(sandbox.path(&split(2)), sandbox.path("lone.gguf")).unwrap();
    sandbox.refuses("inspect lone.gguf", &["one of 4 splits"]);
    sandbox.refuses("inspect out/q.gguf", &["q-00002-of-00004.gguf"]);
    sandbox.refuses("inspect out", &["name the file itself", "q-00001-of-00004.gguf"]);
}

#[test]
fn verify_finds_a_changed_value_key_or_name() {
    let sandbox = sandbox();
    sandbox.ok("quantize m.gguf q.gguf --format q4_k_s");
    let sound = sandbox.read("q.gguf");
    let name_in_header =
        after(&sound, "header_crc32") + after(&sound[after(&sound, "header_crc32")..], "blk.0.ffn_u");
    for (at, words) in [
        (sound.len() - 5000, "differ from their checksums"),
        (after(&sound, "made-up.block_count") + 4, "the keys, names or shapes have changed"),
        (name_in_header, "are missing: blk.0.ffn_up.weight"),
    ] {
        let mut damaged = sound.clone();
        damaged[at] ^= 1;
        sandbox.write("q.gguf", damaged);
        sandbox.fails(1, "verify q.gguf", &[words]);
    }
}

#[test]
fn without_a_record_the_source_shows_one_wrong_scale() {
    let sandbox = sandbox();
    for (format, block_bytes) in [("q8_0", 34), ("q5_0", 22)] {
        sandbox.ok(&format!("quantize m.gguf q.gguf --format {format} --force"));
        let mut bytes = sandbox.read("q.gguf");
        let at = after(&bytes, "ckptforge.manifes");
        bytes[at] = b'x';
        sandbox.write("q.gguf", &bytes);
        assert_says(&sandbox.ok("verify q.gguf --against m.gguf"), &["no checksums", "within the"]);
        // The last matrix ends before the norm, and this is the exponent of its last block's scale.
        let at = bytes.len() - 32 - block_bytes + 1;
        bytes[at] += 8;
        sandbox.write("q.gguf", &bytes);
        sandbox.fails(1, "verify q.gguf --against m.gguf", &["blk.3.ffn_up.weight"]);
    }
}

#[test]
fn a_cut_or_changed_header_is_refused_or_read_but_never_panics() {
    let sandbox = sandbox();
    let sound = plain_file();
    let header = after(&sound, "output_norm.weight") + 24;
    for at in (4..header).step_by(3) {
        sandbox.write("x.gguf", &sound[..at]);
        sandbox.refuses("inspect x.gguf", &["truncated"]);
        let mut damaged = sound.clone();
        damaged[at] ^= 0xC1;
        sandbox.write("x.gguf", damaged);
        let status = sandbox.command("quantize x.gguf y.gguf --force").output().unwrap().status.code();
        assert!(matches!(status, Some(0 | 2)), "byte {at}: {status:?}");
    }
    sandbox.write("x.gguf", &sound[..sound.len() - 40]);
    sandbox.fails(1, "verify x.gguf", &["truncated"]);
    sandbox.write("x.gguf", [&sound[..], &[0; 64]].concat());
    sandbox.refuses("inspect x.gguf", &["64 bytes follow"]);
    sandbox.write("x.gguf", "version https://git-lfs.github.com/spec/v1\n");
    sandbox.refuses("inspect x.gguf", &["Git LFS"]);
}

#[test]
fn a_type_that_is_not_decoded_is_listed_and_refused_by_name() {
    let sandbox = sandbox();
    sandbox.ok("quantize m.gguf q.gguf --format q4_0");
    let mut bytes = sandbox.read("q.gguf");
    let record = after(&bytes, "header_crc32");
    let at = record + after(&bytes[record..], "blk.0.ffn_up.weight") + 20;
    // A row of Q2_0 takes half the bytes of one of Q4_0, so it is made twice as wide.
    bytes[at] = 42;
    bytes[at - 15] = 2;
    sandbox.write("q.gguf", &bytes);
    assert_says(
        &sandbox.ok("inspect q.gguf")["warnings"],
        &["does not decode Q2_0", "record in it is ignored"],
    );
    sandbox.refuses("dequantize q.gguf out.gguf", &["Q2_0", "blk.0.ffn_up.weight"]);
    bytes[at] = 99;
    sandbox.write("q.gguf", &bytes);
    sandbox.refuses("inspect q.gguf", &["type 99", "blk.0.ffn_up.weight"]);
}

#[test]
fn a_file_with_no_suffix_and_splits_on_the_hub_are_read() {
    let sandbox = sandbox();
    sandbox.ok(SPLIT);
    sandbox.ok("dequantize out/q.gguf local.gguf --dtype f32");
    let hub = Hub::serving(&sandbox, "out");
    hub.run(&sandbox, "dequantize hf://org/model/q.gguf remote.gguf --dtype f32", 0);
    assert!(sandbox.read("local.gguf") == sandbox.read("remote.gguf"));
    fs::rename(sandbox.path("local.gguf"), sandbox.path("sha256-0a1b")).unwrap();
    assert_eq!(sandbox.ok("inspect sha256-0a1b")["dtypes"]["F32"]["tensors"], 5);
}

#[test]
fn a_batch_skips_splits_that_are_up_to_date_and_replaces_its_own() {
    let sandbox = sandbox();
    let job = "[[job]]\nsrc = 'm.gguf'\ndst = 'out/q.gguf'\nrecipe.max-shard-size = '20kB'\n";
    sandbox.write("jobs.toml", format!("{job}recipe.stage = [{{ kind = 'quantize', format = 'Q8_0' }}]"));
    sandbox.ok("batch jobs.toml");
    let modified = || fs::metadata(sandbox.path(&split(1))).unwrap().modified().unwrap();
    let first = modified();
    sandbox.ok("batch jobs.toml");
    assert_eq!(modified(), first);
    sandbox.write("jobs.toml", format!("{job}recipe.stage = [{{ kind = 'quantize', format = 'q4_0' }}]"));
    sandbox.ok("batch jobs.toml");
    assert_eq!(sandbox.ok("inspect out/q.gguf")["layouts"]["Q4_0"], 4);
}
