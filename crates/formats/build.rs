//! Rebuilds the crate when a built-in table is added, changed or removed.

fn main() {
    println!("cargo::rerun-if-changed=../../mappings/models");
    println!("cargo::rerun-if-changed=../../mappings/loaders");
}
