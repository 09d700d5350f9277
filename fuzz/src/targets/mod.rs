//! What is fuzzed. A target takes an input as far as it is accepted: through planning, writing and verifying.

mod adapters;
mod cards;
mod df11;
mod distributed;
mod documents;
mod gguf;
mod imatrix;
mod maps;
mod overlays;
mod pipelines;
mod published;
mod pytorch;
mod recipes;
mod safetensors;
mod tokenizer;

use crate::runs::Outcome;

pub struct Target {
    pub name: &'static str,
    /// Inputs that are accepted to the end.
    pub seeds: fn() -> Vec<Vec<u8>>,
    pub run: fn(&[u8]) -> Outcome,
}

macro_rules! targets {
    ($($name:ident),*) => { &[$(Target { name: stringify!($name), seeds: $name::seeds, run: $name::run }),*] };
}

pub const ALL: &[Target] = targets![
    safetensors,
    pytorch,
    distributed,
    documents,
    maps,
    recipes,
    df11,
    overlays,
    imatrix,
    gguf,
    tokenizer,
    adapters,
    pipelines,
    cards,
    published
];
