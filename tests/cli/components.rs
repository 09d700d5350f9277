//! Pipelines and all-in-one files as sources, and what diffusers, ComfyUI and mmgp are given.
//! The matrix in tests/interop runs such outputs in those loaders.

mod all_in_one;
mod for_loaders;
mod pipelines;
mod samples;
