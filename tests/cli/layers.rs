//! Imports between the crates point down only.

use std::fs;
use std::path::Path;

/// From the top. Crates in one layer do not know of each other.
const LAYERS: [&[&str]; 8] = [
    &["cli"],
    &["pipeline"],
    &["hybrid"],
    &["rename", "quant", "df11"],
    &["gpu"],
    &["engine"],
    &["store"],
    &["codec"],
];

#[test]
fn a_crate_depends_only_on_those_below_it() {
    let depth = |name: &str| {
        LAYERS
            .iter()
            .position(|layer| layer.contains(&name))
            .unwrap_or_else(|| panic!("{name} is in no layer"))
    };
    let mut imports = 0;
    for entry in
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("crates")).unwrap().map(Result::unwrap)
    {
        let name = entry.file_name().into_string().unwrap();
        let manifest: toml::Table =
            fs::read_to_string(entry.path().join("Cargo.toml")).unwrap().parse().unwrap();
        let tables = manifest.iter().filter(|(key, _)| key.ends_with("dependencies"));
        let dependencies = tables.flat_map(|(_, table)| table.as_table().unwrap().keys());
        for dependency in dependencies.filter_map(|key| key.strip_prefix("ckptforge-")) {
            assert!(depth(dependency) > depth(&name), "{name} imports {dependency}");
            imports += 1;
        }
    }
    assert!(imports >= LAYERS.len());
}
