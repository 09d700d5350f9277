//! Models on the Hugging Face Hub, read in place by range requests.
//!
//! To the rest of ckptforge, `hf://org/model/config.json` is a path like any other: it can be listed,
//! opened and read. A model on the Hub is therefore found by the same rules as one in a folder.

mod address;
mod client;
mod dns;
mod failure;
mod path;
mod proxy;
mod repository;
mod resolver;
mod retry;
mod settings;

pub use self::address::hub_model;
pub(crate) use self::path::HubPath;
