//! Drives the binary as a user would. Output is read with the safetensors crate, not with our reader.

mod bad_input;
mod cast;
mod destination;
mod df11;
mod df11_foreign;
mod df11_grouping;
mod dsv4;
mod formats;
mod gpu;
mod hybrid;
mod inspect;
mod key_maps;
mod overlay;
mod quantize;
mod recipe;
mod rename;
mod restructure;
mod samples;
mod support;
mod verify;
