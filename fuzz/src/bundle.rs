//! Splits one fuzz input into several files, each of which follows a line `@@ NAME`.
//!
//! Lengths and offsets would spoil most mutations, so some kinds of file are completed here:
//!
//! - `X.safetensors`, `X.overlay`: a line of JSON, then data. It gets its length and enough data.
//! - `X.tensors` becomes `X.safetensors`. A line is `#KEY METADATA` or `NAME DTYPE SIDE,SIDE [FILE]`.
//!   The data is made up, or is that of another file, whose length then gives the first side.
//! - `X.pickle` becomes `X.pth`, a zip archive with one storage.

use std::io::{Cursor, Write};
use std::path::Path;
use std::{env, fs};

use safetensors::Dtype;
use serde_json::{Map, Value, json};
use walkdir::WalkDir;
use zip::write::{SimpleFileOptions, ZipWriter};

const MARK: &[u8] = b"\n@@ ";
const MOST_DATA: usize = 1 << 18;

type Files<'a> = Vec<(&'a str, &'a [u8])>;

pub fn file(name: &str, contents: impl AsRef<[u8]>) -> Vec<u8> {
    [MARK, name.as_bytes(), b"\n", contents.as_ref()].concat()
}

/// Empties the scratch folder, makes it the current folder, and writes the files of `input` there.
pub fn unpack(input: &[u8]) {
    env::set_current_dir("/").unwrap();
    let _ = fs::remove_dir_all("/scratch");
    fs::create_dir("/scratch").unwrap();
    env::set_current_dir("/scratch").unwrap();
    unpack_in(".".as_ref(), input);
}

pub fn unpack_in(folder: &Path, input: &[u8]) {
    let files = split(input);
    for (name, contents) in &files {
        let (stem, extension) = name.rsplit_once('.').unwrap_or_default();
        let (name, bytes) = match extension {
            "safetensors" | "overlay" if contents.starts_with(b"{") => (name.to_string(), framed(contents)),
            "tensors" => (format!("{stem}.safetensors"), listed(contents, &files)),
            "pickle" => (format!("{stem}.pth"), zipped(contents, false)),
            _ => (name.to_string(), contents.to_vec()),
        };
        // Errors are ignored, because an input may use one name for both a file and a folder.
        let path = folder.join(name);
        let _ = fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, bytes));
    }
}

/// The input that unpacks to `folder`.
pub fn pack(folder: &str) -> Vec<u8> {
    let entries = WalkDir::new(folder).sort_by_file_name().into_iter().flatten();
    let files = entries.filter(|entry| entry.file_type().is_file()).flat_map(|entry| {
        let name = entry.path().to_str().unwrap();
        let mut bytes = fs::read(entry.path()).unwrap();
        if name.ends_with(".safetensors") || name.ends_with(".overlay") {
            let length = usize::from_le_bytes(*bytes.first_chunk().unwrap());
            bytes = [&bytes[8..8 + length], b"\n", &bytes[8 + length..]].concat();
        }
        file(name, bytes)
    });
    files.collect()
}

fn first_line(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes
        .iter()
        .position(|byte| *byte == b'\n')
        .map_or((bytes, &[]), |end| (&bytes[..end], &bytes[end + 1..]))
}

fn split(input: &[u8]) -> Files<'_> {
    let marks = (0..input.len()).filter(|at| input[*at] == MARK[0] && input[*at..].starts_with(MARK));
    let edges: Vec<usize> = marks.chain([input.len()]).collect();
    let is_plain = |component: &str| {
        let is_usual = component.starts_with(char::is_alphanumeric);
        let is_distributed = component == ".metadata" || component.starts_with("__");
        (is_usual || is_distributed) && component.bytes().all(|byte| byte.is_ascii_graphic())
    };
    let files = edges.windows(2).filter_map(|edge| {
        let (name, contents) = first_line(&input[edge[0] + MARK.len()..edge[1]]);
        let name = str::from_utf8(name).ok().filter(|name| name.len() < 100 && name.split('/').all(is_plain));
        Some((name?, contents))
    });
    files.take(32).collect()
}

fn with_length(header: &[u8], data: &[u8]) -> Vec<u8> {
    [&header.len().to_le_bytes(), header, data].concat()
}

/// A safetensors file from a line of JSON and data, which is cut or padded to the size that the JSON needs.
fn framed(contents: &[u8]) -> Vec<u8> {
    let (header, data) = first_line(contents);
    let tensors: Map<String, Value> = serde_json::from_slice(header).unwrap_or_default();
    let end = tensors.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64()).max();
    let mut data = data.to_vec();
    data.resize(end.map_or(data.len(), |end| MOST_DATA.min(end as usize)), 0x3c);
    with_length(header, &data)
}

/// A safetensors file from a listing in the `X.tensors` form.
fn listed(listing: &[u8], files: &Files) -> Vec<u8> {
    let mut header = Map::new();
    let mut metadata = Map::new();
    let mut data = Vec::new();
    for line in String::from_utf8_lossy(listing).lines() {
        if let Some((key, value)) = line.strip_prefix('#').and_then(|line| line.split_once(' ')) {
            metadata.insert(key.into(), value.into());
        } else if let Some(ListedTensor { name, dtype, shape, bytes }) =
            tensor(line, files, MOST_DATA.saturating_sub(data.len()))
            && !header.contains_key(name)
        {
            let offsets = [data.len(), data.len() + bytes.len()];
            header.insert(name.into(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
            data.extend(bytes);
        }
    }
    header.insert("__metadata__".into(), metadata.into());
    with_length(Value::from(header).to_string().as_bytes(), &data)
}

struct ListedTensor<'a> {
    name: &'a str,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

/// Parses one line of a listing. Returns `None` if it is malformed, or its made-up data exceeds `room`.
fn tensor<'a>(line: &'a str, files: &Files, room: usize) -> Option<ListedTensor<'a>> {
    let mut words = line.split(' ');
    let name = words.next()?;
    let dtype: Dtype = serde_json::from_value(words.next()?.into()).ok()?;
    let sides = words.next().unwrap_or_default().split(',');
    let mut shape: Vec<usize> = sides.filter_map(|side| side.parse().ok()).collect();
    let size =
        |sides: &[usize]| sides.iter().fold(dtype.bitsize(), |bits, side| bits.saturating_mul(*side)) / 8;
    if let Some((_, bytes)) = words.next().and_then(|wanted| files.iter().find(|(name, _)| *name == wanted)) {
        shape[0] = bytes.len().checked_div(size(shape.get(1..)?))?;
        let bytes = bytes[..size(&shape)].to_vec();
        return Some(ListedTensor { name, dtype, shape, bytes });
    }
    let len = Some(size(&shape)).filter(|len| *len <= room)?;
    let mut random = fastrand::Rng::with_seed(len as u64);
    let values = std::iter::repeat_with(|| half::bf16::from_f32(random.f32() - 0.5).to_le_bytes());
    Some(ListedTensor { name, dtype, shape, bytes: values.flatten().take(len).collect() })
}

/// A PyTorch file whose storage `0` holds 48 bytes.
pub fn zipped(pickle: &[u8], is_zip64: bool) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in [("a/data.pkl", pickle), ("a/byteorder", b"little"), ("a/data/0", &[0x3c; 48])] {
        zip.start_file(name, SimpleFileOptions::default().large_file(is_zip64)).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}
