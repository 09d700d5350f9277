//! Drives the binary as a user would. Output is read with the safetensors crate, not with our reader.

mod api;
mod architectures;
mod bad_input;
mod batch;
#[cfg(unix)]
mod boundaries;
mod card;
mod cast;
mod components;
mod declarations;
mod destination;
mod df11;
mod df11_foreign;
mod df11_grouping;
mod diff;
mod diffusion_maps;
mod distributed;
mod documents;
mod dsv4;
#[cfg(target_os = "linux")]
mod faults;
mod folders;
mod formats;
mod gates;
mod gguf_families;
mod gguf_files;
mod gguf_mixes;
mod gguf_recipes;
mod gguf_tokenizers;
mod gpu;
#[cfg(target_os = "linux")]
mod growth;
mod guard;
mod hub;
mod hub_mock;
mod hub_requests;
mod hybrid;
mod hybrid_overlays;
mod imatrix;
mod importance;
mod infer_map;
mod inspect;
mod keep_shards;
mod key_maps;
mod layers;
#[cfg(target_os = "linux")]
mod limits;
mod loaders;
mod manual;
mod many_tensors;
mod merge;
mod mutations;
mod not_understood;
#[cfg(target_os = "linux")]
mod oddities;
mod overlay;
mod parts;
mod properties;
mod published;
mod pytorch;
mod quantize;
mod ranks;
#[cfg(target_os = "linux")]
mod reads;
mod recipe;
mod rename;
mod restructure;
#[cfg(target_os = "linux")]
mod resume;
mod ruin;
mod samples;
mod snapshots;
mod stale;
mod stored_formats;
mod support;
mod terminal;
mod verify;
mod verify_recipes;
