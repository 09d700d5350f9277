//! Denoisers as ComfyUI-GGUF reads them.

mod error;
mod export;
mod header;
mod import;
mod native;
mod reshape;

use ckptforge_formats::Model;
use ckptforge_formats::diffusion::Diffusion;

pub use self::export::export;
pub use self::import::import;
use crate::mix::denoisers::DENOISERS;

/// Whether `model` is a denoiser or holds one, so that it is for [`export`] to convert or to refuse.
pub fn is_denoiser(model: &Model) -> bool {
    Diffusion::of(model).has_denoiser() || native::find(model).is_some()
}

/// Whether this `general.architecture` is a denoiser's.
pub fn is_architecture(name: &str) -> bool {
    DENOISERS.architecture.contains_key(name)
}
