//! Files put together here, byte by byte. Those that PyTorch itself writes are in `tests/interop`.

use std::io::{Cursor, Write};

use safetensors::Dtype;
use serde_json::json;
use zip::write::{SimpleFileOptions, ZipWriter};

use crate::hub_mock::Hub;
use crate::support::*;

pub fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

fn numbers(numbers: &[i32]) -> Vec<u8> {
    numbers.iter().flat_map(|number| [b"J", &number.to_le_bytes()[..]].concat()).collect()
}

/// A view of the one storage, which holds the floats 0 to 11.
pub fn view(offset: i32, shape: &[i32], strides: &[i32]) -> Vec<u8> {
    let storage = [text("storage"), b"ctorch\nFloatStorage\n".into(), text("0"), text("cpu"), numbers(&[12])];
    let call = b"ctorch._utils\n_rebuild_tensor_v2\n((";
    [
        call,
        &storage.concat()[..],
        b"tQ",
        &numbers(&[offset]),
        b"(",
        &numbers(shape),
        b"t(",
        &numbers(strides),
        b"t\x89}tR",
    ]
    .concat()
}

pub fn dict(items: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let items = items.iter().flat_map(|(key, value)| [text(key), value.clone()].concat());
    [b"}(".to_vec(), items.collect(), b"u".into()].concat()
}

pub fn archive(object: &[u8]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let storage = floats(&[12], &Vec::from_iter(0..12)).data;
    for (name, bytes) in
        [("archive/data.pkl", [b"\x80\x02", object, b"."].concat()), ("archive/data/0", storage)]
    {
        zip.start_file(name, SimpleFileOptions::default()).unwrap();
        zip.write_all(&bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn floats(shape: &[usize], values: &[u8]) -> Tensor {
    Tensor::new(Dtype::F32, shape, &Vec::from_iter(values.iter().map(|value| f32::from(*value))))
}

#[test]
fn views_come_out_in_row_order_and_nothing_is_run() {
    let sandbox = Sandbox::new();
    let weights = [
        ("row", view(4, &[4], &[1])),
        ("transposed", view(3, &[2, 3], &[1, 2])),
        ("turned", view(1, &[2, 3], &[1, 4])),
        ("wide", view(7, &[3], &[0])),
    ];
    let call = [b"cos\nmkdir\n".to_vec(), text("ran"), b"\x85R".into()].concat();
    sandbox.write("last.ckpt", archive(&dict(&[("state_dict", dict(&weights)), ("hook", call)])));
    assert_says(&sandbox.ok("rename last.ckpt out")["warnings"], &["left out, not being tensors: hook"]);
    let expected = [
        ("row".into(), floats(&[4], &[4, 5, 6, 7])),
        ("transposed".into(), floats(&[2, 3], &[3, 5, 7, 4, 6, 8])),
        ("turned".into(), floats(&[2, 3], &[1, 5, 9, 2, 6, 10])),
        ("wide".into(), floats(&[3], &[7, 7, 7])),
    ];
    assert_eq!(sandbox.load("out/last.safetensors"), expected.into());
    assert_eq!(sandbox.list(""), ["last.ckpt", "out"]);
}

#[test]
fn shards_with_an_index_are_read_from_a_folder_and_from_the_hub() {
    let sandbox = Sandbox::new();
    let shards = [1, 2].map(|number| format!("pytorch_model-0000{number}-of-00002.bin"));
    sandbox.write(&format!("src/{}", shards[0]), archive(&dict(&[("a", view(0, &[2], &[1]))])));
    sandbox.write(&format!("src/{}", shards[1]), archive(&dict(&[("b", view(2, &[2], &[2]))])));
    sandbox.write("src/training_args.bin", "other");
    sandbox.refuses("inspect src", &["without their index"]);
    sandbox.write_json(
        "src/pytorch_model.bin.index.json",
        json!({"weight_map": {"a": shards[0], "b": shards[1]}}),
    );
    sandbox.ok("rename src out");
    let expected = [("a".into(), floats(&[2], &[0, 1])), ("b".into(), floats(&[2], &[2, 4]))];
    assert_eq!(sandbox.load("out/model.safetensors"), expected.into());
    Hub::serving(&sandbox, "src").run(&sandbox, "rename hf://org/model remote", 0);
    assert_eq!(sandbox.contents("remote"), sandbox.contents("out"));
}

#[test]
fn files_that_are_damaged_or_beyond_the_reader_are_refused() {
    let sandbox = Sandbox::new();
    let sound = archive(&dict(&[("w", view(0, &[12], &[1]))]));
    let sparse = b"ctorch._utils\n_rebuild_sparse_tensor\n)R".to_vec();
    for (bytes, words) in [
        (Vec::new(), &["neither a zip archive"][..]),
        (b"version https://git-lfs.github.com/spec/v1".into(), &["Git LFS pointer"]),
        (sound[..sound.len() - 30].into(), &["cut short"]),
        (archive(&dict(&[("w", view(1, &[12], &[1]))])), &["`w` reaches beyond its storage"]),
        (archive(&dict(&[("w", view(0, &[i32::MAX; 3], &[0; 3]))])), &["`w` has more than"]),
        (archive(&dict(&[("w", view(0, &[2], &[-1]))])), &["`w` is described in an unknown way"]),
        (archive(&dict(&[("w", sparse)])), &["`w` is sparse"]),
        (archive(b"cmy\nModel\n)\x81"), &["state_dict()"]),
        (archive(b"]q\x00h\x00a"), &["nested without end"]),
        (archive(b"h\x07"), &["refers to something that is not there"]),
    ] {
        sandbox.write("bad.pth", bytes);
        sandbox.refuses("rename bad.pth out", &[&["bad.pth"], words].concat());
    }
}

#[test]
fn no_one_damaged_byte_of_a_pickle_causes_a_panic() {
    let sandbox = Sandbox::new();
    let pickle = dict(&[("w", view(1, &[2, 3], &[1, 4]))]);
    let mut refused = 0;
    for at in 0..pickle.len() {
        for byte in *b"\x00\xff\x8a\x8bte0R" {
            let mut damaged = pickle.clone();
            damaged[at] = byte;
            sandbox.write("bad.pth", archive(&damaged));
            refused += usize::from(ckptforge::inspect(sandbox.path("bad.pth")).is_err());
        }
    }
    assert!(refused > pickle.len() * 4);
}
