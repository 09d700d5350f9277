//! Rebuilds the crate when a family's file is added or removed.

fn main() {
    println!("cargo::rerun-if-changed=../../mappings/gguf");
}
