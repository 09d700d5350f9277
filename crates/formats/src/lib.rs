//! Models as weights, and the conventions by which loaders store them.
//!
//! [`lift`] recognises the weights in a checkpoint, stages change the [`Model`], and [`lower`] turns
//! it back into tensors, a config and side files.
//!
//! Internal to ckptforge: this API may change in any release.

mod architecture;
mod as_loaded;
mod block;
mod clues;
mod companions;
mod component;
pub mod config;
mod convention;
pub mod conventions;
mod declare;
pub mod decode;
pub mod df11;
pub mod diffusion;
mod embedded_config;
pub mod encode;
mod error;
mod follow;
mod homes;
pub mod imatrix;
mod layout;
mod lift;
pub mod loaders;
mod lossy;
mod lower;
mod model;
mod modules;
mod moves;
mod recognise;
mod repack;
pub mod roles;
mod scheme;
pub mod shapes;
mod spans;
pub mod stacks;
mod stage;
mod tied;
mod tied_map;
mod understood;
mod unquantized;
mod weight;

pub use component::Component;
pub use error::{FormatError, Unknown};
pub use follow::Renaming;
pub use layout::{Layout, Purpose, ScaleUse, Slot, Spelling};
pub use lift::{lift, open};

pub use lossy::Lossy;
pub use lower::lower;
pub use model::Model;
pub use modules::{Modules, is_representative, representative};
pub use moves::Moves;
pub use scheme::{Element, Granularity, Packing, Scheme, is_one_for_each_matrix};
pub use spans::split_at_spans;
pub use stage::Stage;
pub use tied::TiedHead;
pub use weight::{Cause, Opaque, Piece, Quantized, Unpacker, Weight};
