//! The JSON that an output holds: in its files, in its headers and in marker tensors.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::support::Sandbox;

const MANIFEST_FILE: &str = "ckptforge.json";
const MANIFEST_KEY: &str = "ckptforge";
const MARKER_SUFFIX: &str = ".comfy_quant";

#[derive(Debug)]
enum Place {
    File,
    Header { key: String },
    Marker { tensor: String },
}

#[derive(Debug)]
pub struct Document {
    file: String,
    place: Place,
    pub value: Value,
}

impl Document {
    /// Every document in the files of `folder`.
    pub fn all_in(sandbox: &Sandbox, folder: &str) -> Vec<Document> {
        let mut documents = Vec::new();
        for name in sandbox.list(folder) {
            let file = format!("{folder}/{name}");
            let mut add = |place, json: &[u8]| {
                if let Ok(value @ Value::Object(_)) = serde_json::from_slice(json) {
                    documents.push(Document { file: file.clone(), place, value });
                }
            };
            if !name.ends_with(".safetensors") {
                add(Place::File, &sandbox.read(&file));
                continue;
            }
            let metadata = sandbox.metadata(&file);
            let mut entries: Vec<_> = metadata.as_object().into_iter().flatten().collect();
            entries.sort_by_key(|(key, _)| *key);
            for (key, text) in entries {
                let text = text.as_str().unwrap();
                let json = if is_base64(key) { BASE64_STANDARD.decode(text).unwrap() } else { text.into() };
                add(Place::Header { key: key.clone() }, &json);
            }
            for (tensor, marker) in sandbox.load(&file) {
                if tensor.ends_with(MARKER_SUFFIX) {
                    add(Place::Marker { tensor }, &marker.data);
                }
            }
        }
        documents
    }

    /// The file's name, the header's key, or `comfy_quant`.
    pub fn name(&self) -> &str {
        match &self.place {
            Place::File => self.file.rsplit('/').next().unwrap(),
            Place::Header { key } => key,
            Place::Marker { .. } => &MARKER_SUFFIX[1..],
        }
    }

    /// Stores `value` in the place of this document.
    pub fn write(&self, sandbox: &Sandbox, value: &Value) {
        let json = value.to_string();
        match &self.place {
            Place::File => sandbox.write(&self.file, json),
            Place::Header { key } => {
                let text = if is_base64(key) { BASE64_STANDARD.encode(json) } else { json };
                set_metadata(sandbox, &self.file, key, Some(text));
            }
            Place::Marker { tensor } => set_marker(sandbox, &self.file, tensor, json.as_bytes()),
        }
    }
}

fn is_base64(key: &str) -> bool {
    key.ends_with("_base64")
}

/// Deletes the manifests in `folder`, so that no checksum can give a change away.
pub fn remove_manifests(sandbox: &Sandbox, folder: &str) {
    for name in sandbox.list(folder) {
        let file = format!("{folder}/{name}");
        if name == MANIFEST_FILE {
            std::fs::remove_file(sandbox.path(&file)).unwrap();
        } else if name.ends_with(".safetensors") {
            set_metadata(sandbox, &file, MANIFEST_KEY, None);
        }
    }
}

/// Sets one entry of a header's metadata, or removes it if `text` is `None`.
pub fn set_metadata(sandbox: &Sandbox, file: &str, key: &str, text: Option<String>) {
    let bytes = sandbox.read(file);
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let mut header: Value = serde_json::from_slice(header).unwrap();
    match (text, header.get_mut("__metadata__")) {
        (Some(text), _) => header["__metadata__"][key] = text.into(),
        (None, Some(Value::Object(metadata))) => drop(metadata.remove(key)),
        (None, _) => {}
    }
    let header = header.to_string();
    sandbox.write(file, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat());
}

fn set_marker(sandbox: &Sandbox, file: &str, tensor: &str, json: &[u8]) {
    let bytes = sandbox.read(file);
    let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
    let stored = SafeTensors::deserialize(&bytes).unwrap();
    let mut tensors = stored.tensors();
    tensors.retain(|(name, _)| name != tensor);
    tensors.push((tensor.into(), TensorView::new(Dtype::U8, vec![json.len()], json).unwrap()));
    sandbox.write(file, safetensors::serialize(tensors, header.metadata().clone()).unwrap());
}
