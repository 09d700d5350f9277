//! The merge stage, which adds LoRA adapters to a model's weights.
//!
//! An adapter's tensors are read as changes to modules. The model is then viewed under the names that the adapter
//! uses, through a key map if need be, and each change becomes a lazy tensor.
//!
//! Internal to ckptforge: this API may change in any release.

mod adapter;
mod arithmetic;
mod base;
mod changes;
mod edit;
mod error;
mod fit;
mod index;
mod options;
mod peft;
mod place;
mod source;
mod spellings;
mod stage;
mod tied;
mod view;
mod vocabulary;

pub use adapter::Record;
pub use options::{Lora, Merge};
pub use peft::{CONFIG_FILE, WEIGHTS_STEM};
pub use source::refuse_adapter;
