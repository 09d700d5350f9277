//! Reads the files of the workspace's crates.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// The text of each file, by its relative path with forward slashes.
pub type Sources = BTreeMap<String, String>;

/// The folder of each crate, by the crate's name.
pub fn crates() -> BTreeMap<String, PathBuf> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("crates")).unwrap();
    entries
        .map(Result::unwrap)
        .map(|entry| (entry.file_name().into_string().unwrap(), entry.path()))
        .collect()
}

/// Reads every file under `folder`.
pub fn read(folder: &Path) -> Sources {
    let mut sources = Sources::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            let nested = read(&entry.path());
            sources.extend(nested.into_iter().map(|(path, text)| (format!("{name}/{path}"), text)));
        } else {
            sources.insert(name, String::from_utf8_lossy(&fs::read(entry.path()).unwrap()).into());
        }
    }
    sources
}

pub fn inline(files: &[(&str, &str)]) -> Sources {
    files.iter().map(|(path, text)| (path.to_string(), text.to_string())).collect()
}
