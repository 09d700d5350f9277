//! Rebuilds the crate when a built-in recipe is added or removed.

fn main() {
    println!("cargo::rerun-if-changed=../../mappings/recipes");
}
