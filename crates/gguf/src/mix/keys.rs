//! The keys that say how a file's tensors are stored.

use std::path::Path;

use ckptforge_formats::imatrix::Imatrix;
use ckptforge_store::gguf::{Keys, Value};

pub(super) const FILE_TYPE: &str = "general.file_type";
pub(super) const QUANTIZATION_VERSION: &str = "general.quantization_version";

/// The version of the blocks' layouts.
pub(super) const BLOCKS_VERSION: u32 = 2;

const IMATRIX: &str = "quantize.imatrix.";

/// llama-quantize cuts the names of an imatrix and of its dataset to so many bytes.
const LONGEST_NAME: usize = 127;

/// Sets the key and makes it the last, as llama-quantize does.
pub(super) fn append(keys: &mut Keys, name: &str, value: impl Into<Value>) {
    keys.shift_remove(name);
    keys.insert(name.into(), value.into());
}

pub(super) fn forget_imatrix(keys: &mut Keys) {
    keys.retain(|name, _| !name.starts_with(IMATRIX));
}

pub(super) fn describe_imatrix(keys: &mut Keys, imatrix: &Imatrix) {
    forget_imatrix(keys);
    let mut add = |name: &str, value: Value| keys.insert(format!("{IMATRIX}{name}"), value);
    add("file", file_name(imatrix.path()));
    if let Some(dataset) = &imatrix.dataset {
        add("dataset", file_name(Path::new(dataset)));
    }
    add("entries_count", Value::U32(imatrix.entry_count() as u32));
    if imatrix.chunks > 0 {
        add("chunks_count", Value::U32(imatrix.chunks));
    }
}

/// A published file should not tell of its maker's folders.
fn file_name(path: &Path) -> Value {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name[..name.floor_char_boundary(LONGEST_NAME)].into()
}
