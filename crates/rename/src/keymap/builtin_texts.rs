//! The files in `mappings/keys`.

use ckptforge_engine::document;
use include_dir::{Dir, include_dir};
use serde_json::Value;

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../mappings/keys");

pub fn names() -> Vec<&'static str> {
    let mut names: Vec<_> =
        FILES.files().filter_map(|file| file.path().to_str()?.strip_suffix(".toml")).collect();
    names.sort_unstable();
    names
}

pub fn text(name: &str) -> Option<&'static str> {
    FILES.get_file(format!("{name}.toml"))?.contents_utf8()
}

pub fn contents(name: &str) -> Option<Value> {
    Some(document::toml_from_str(text(name)?).expect("built-in maps are TOML").value)
}
