// Writes distributed checkpoints of BF16 tensors as PyTorch lays them out. The benchmark and the fuzzer include this file.

use std::io::{Cursor, Write};

use zip::write::{SimpleFileOptions, ZipWriter};

const CLASSES: &str = "torch.distributed.checkpoint";

/// One value of the state dict.
#[derive(Clone)]
pub struct Entry {
    /// The keys that lead to the value.
    pub path: Vec<String>,
    /// `None` for a value that is not a tensor.
    pub shape: Option<Vec<usize>>,
    pub shards: Vec<Shard>,
}

#[derive(Clone)]
pub struct Shard {
    pub start: Vec<usize>,
    pub shape: Vec<usize>,
    pub file: String,
    /// Where the shard's archive lies in the file.
    pub offset: usize,
    pub length: usize,
}

/// Cuts each axis of `shape` into its number of `parts` as `torch.chunk` does, so the last ones may be short or empty.
/// Each shard is for the file of another process, and has no place in it yet.
pub fn cut(shape: &[usize], parts: &[usize]) -> Vec<Shard> {
    let shard = |rank: usize| {
        let file = format!("__{rank}_0.distcp");
        let mut shard = Shard { start: Vec::new(), shape: Vec::new(), file, offset: 0, length: 0 };
        for (axis, side) in shape.iter().enumerate() {
            let part = rank / parts[axis + 1..].iter().product::<usize>() % parts[axis];
            let step = side.div_ceil(parts[axis]);
            let start = (part * step).min(*side);
            shard.start.push(start);
            shard.shape.push(step.min(side - start));
        }
        shard
    };
    (0..parts.iter().product()).map(shard).collect()
}

/// What `torch.save` writes for a tensor of this shape and data.
pub fn archive(shape: &[usize], data: &[u8]) -> Vec<u8> {
    let strides: Vec<usize> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
    let class = global("torch", "BFloat16Storage");
    let storage = tuple([text("storage"), class, text("0"), text("cpu"), number(data.len() / 2)]);
    let arguments = tuple([[storage, b"Q".into()].concat(), number(0), numbers(shape), numbers(&strides)]);
    let pickle = [global("torch._utils", "_rebuild_tensor_v2"), arguments, b"R.".into()].concat();
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in [("data.pkl", &pickle[..]), ("byteorder", b"little"), ("data/0", data)] {
        zip.start_file(format!("archive/{name}"), SimpleFileOptions::default()).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// The contents of `.metadata`.
pub fn metadata(entries: &[Entry]) -> Vec<u8> {
    let mut values = Vec::new();
    let mut paths = Vec::new();
    let mut storage = Vec::new();
    for entry in entries {
        let key = text(&entry.path.join("."));
        values.push([key.clone(), describe(entry)]);
        paths.push([key.clone(), tuple(entry.path.iter().map(|step| text(step)))]);
        for shard in &entry.shards {
            let index =
                instance("metadata", "MetadataIndex", [("fqn", key.clone()), ("offset", size(&shard.start))]);
            let place = [
                ("relative_path", text(&shard.file)),
                ("offset", number(shard.offset)),
                ("length", number(shard.length)),
            ];
            storage.push([index, instance("filesystem", "_StorageInfo", place)]);
        }
    }
    let attributes = [
        ("state_dict_metadata", dict(values)),
        ("planner_data", dict(paths)),
        ("storage_data", dict(storage)),
        ("version", text("1.0.0")),
    ];
    [b"\x80\x04".into(), instance("metadata", "Metadata", attributes), b".".into()].concat()
}

fn describe(entry: &Entry) -> Vec<u8> {
    let Some(shape) = &entry.shape else { return instance("metadata", "BytesStorageMetadata", []) };
    let chunk = |shard: &Shard| {
        instance(
            "metadata",
            "ChunkStorageMetadata",
            [("offsets", size(&shard.start)), ("sizes", size(&shard.shape))],
        )
    };
    let properties = with_state("metadata", "TensorProperties", tuple([global("torch", "bfloat16")]));
    let chunks = tuple(entry.shards.iter().map(chunk));
    instance(
        "metadata",
        "TensorStorageMetadata",
        [("properties", properties), ("size", size(shape)), ("chunks", chunks)],
    )
}

fn instance<const N: usize>(module: &str, class: &str, attributes: [(&str, Vec<u8>); N]) -> Vec<u8> {
    with_state(module, class, dict(attributes.map(|(name, value)| [text(name), value])))
}

fn with_state(module: &str, class: &str, state: Vec<u8>) -> Vec<u8> {
    [global(&format!("{CLASSES}.{module}"), class), b")\x81".into(), state, b"b".into()].concat()
}

fn size(sides: &[usize]) -> Vec<u8> {
    [global("torch", "Size"), numbers(sides), b"\x85R".into()].concat()
}

fn global(module: &str, name: &str) -> Vec<u8> {
    format!("c{module}\n{name}\n").into_bytes()
}

fn dict(pairs: impl IntoIterator<Item = [Vec<u8>; 2]>) -> Vec<u8> {
    [b"}(".to_vec(), pairs.into_iter().flatten().flatten().collect(), b"u".into()].concat()
}

fn tuple(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    [b"(".to_vec(), items.into_iter().flatten().collect(), b"t".into()].concat()
}

fn numbers(values: &[usize]) -> Vec<u8> {
    tuple(values.iter().copied().map(number))
}

fn number(value: usize) -> Vec<u8> {
    [&b"\x8a\x08"[..], &(value as u64).to_le_bytes()].concat()
}

fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}
