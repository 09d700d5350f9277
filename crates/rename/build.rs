//! Rebuilds the crate when a built-in map is added or removed.

fn main() {
    println!("cargo::rerun-if-changed=../../mappings/keys");
}
