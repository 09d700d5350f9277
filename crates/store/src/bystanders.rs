//! Files that people and their systems add to a folder, and that no loader reads.

/// What file managers leave behind. Nobody misses one.
pub(crate) fn is_litter(name: &str) -> bool {
    let name = name.rsplit('/').next().unwrap_or(name);
    [".DS_Store", "Thumbs.db", "desktop.ini"].contains(&name) || name.starts_with("._")
}

/// Whether the file `name` may stay in a folder whose model is replaced. It cannot be stale for the new model in a way
/// that a loader would notice, as a tokenizer can.
pub(crate) fn is_bystander(name: &str) -> bool {
    let upper = name.to_ascii_uppercase();
    let is_prose = ["README", "LICENSE", "LICENCE", "NOTICE"].iter().any(|start| upper.starts_with(start));
    is_litter(name)
        || (!name.contains('/') && (is_prose || upper.ends_with(".MD") || name == ".gitattributes"))
}
