//! A crate depends only on crates in the layers below its own.

use std::fs;

use super::sources;

/// The crates from the top down. Crates in one layer do not depend on each other.
///
/// `audit` judges what `formats` and the stages wrote. It lies beside `formats`, so that it cannot take
/// its answers from their code.
const LAYERS: [&[&str]; 9] = [
    &["cli"],
    &["pipeline"],
    &["hybrid", "merge", "gguf"],
    &["rename", "quant", "df11"],
    &["gpu"],
    &["formats", "audit"],
    &["engine"],
    &["store"],
    &["codec"],
];

fn depth(name: &str) -> usize {
    let depth = LAYERS.iter().position(|layer| layer.contains(&name));
    depth.unwrap_or_else(|| panic!("the crate {name} is in no layer"))
}

/// Lists the workspace's crates that a manifest depends on, for any target and in tests too.
fn dependencies(manifest: &toml::Table) -> Vec<&str> {
    let mut found = Vec::new();
    for (key, value) in manifest {
        let Some(table) = value.as_table() else { continue };
        if key.ends_with("dependencies") {
            found.extend(table.keys().filter_map(|name| name.strip_prefix("ckptforge-")));
        } else {
            found.extend(dependencies(table));
        }
    }
    found
}

/// Describes each dependency of the crate `name` that does not point down.
fn violations(name: &str, manifest: &toml::Table) -> Vec<String> {
    let own_depth = depth(name);
    let wrong = dependencies(manifest).into_iter().filter(|dependency| depth(dependency) <= own_depth);
    wrong.map(|dependency| format!("{name} depends on {dependency}")).collect()
}

#[test]
fn a_crate_depends_only_on_those_below_it() {
    let mut found = Vec::new();
    let mut checked = 0;
    for (name, folder) in sources::crates() {
        let manifest = fs::read_to_string(folder.join("Cargo.toml")).unwrap().parse().unwrap();
        checked += dependencies(&manifest).len();
        found.extend(violations(&name, &manifest));
    }
    assert!(found.is_empty(), "these dependencies do not point down:\n{}", found.join("\n"));
    assert!(checked >= LAYERS.len());
}

#[test]
fn a_dependency_on_a_writer_is_allowed_for_the_gpu_but_not_for_the_audit() {
    let manifest = |text: &str| text.parse::<toml::Table>().unwrap();
    let formats = manifest("[dependencies]\nckptforge-engine = '1'\nckptforge-formats = '1'");
    assert_eq!(violations("gpu", &formats), [""; 0]);
    assert_eq!(violations("audit", &formats), ["audit depends on formats"]);
    let hidden = manifest("[target.'cfg(unix)'.dev-dependencies]\nckptforge-quant = '1'");
    assert_eq!(violations("audit", &hidden), ["audit depends on quant"]);
}
