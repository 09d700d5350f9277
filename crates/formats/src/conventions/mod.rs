//! The conventions that ckptforge knows. Each owns its tensor names, its config block and its side files.

mod awq;
mod bitsandbytes;
pub mod comfy;
pub mod compressed_tensors;
pub mod deepseek;
pub mod fine_grained;
pub mod foreign;
pub mod gpt_oss;
mod gptq;
pub mod kv_cache;
mod mistral;
mod mlx;
pub mod modelopt;
pub mod quanto;
mod quark;
mod torchao;

use crate::block::Block;
use crate::convention::{Convention, Reading};
use crate::layout::Layout;

/// In the order in which their layouts are tried: the first that fits a weight is the one.
pub(crate) static ALL: &[&dyn Convention] = &[
    &quanto::Quanto,
    &comfy::Comfy,
    &quark::Quark,
    &compressed_tensors::CompressedTensors,
    &fine_grained::FineGrained,
    &deepseek::DeepSeek,
    &modelopt::ModelOpt,
    &gpt_oss::GptOss,
    &awq::Awq,
    &gptq::Gptq,
    &bitsandbytes::Bitsandbytes,
    &mlx::Mlx,
    &torchao::TorchAo,
    &mistral::Mistral,
    &foreign::Foreign,
];

pub(crate) fn layouts() -> impl Iterator<Item = &'static Layout> {
    ALL.iter().flat_map(|convention| convention.layouts()).copied()
}

/// The layout that `mappings/loaders` calls `key`.
pub(crate) fn layout_by_key(key: &str) -> Option<&'static Layout> {
    layouts().chain([&modelopt::MXFP8]).find(|layout| layout.key() == key)
}

pub(crate) fn of(layout: &Layout) -> &'static dyn Convention {
    let owner = ALL.iter().find(|convention| convention.name() == layout.convention);
    *owner.expect("every layout names a convention in the list")
}

/// The convention that `block` belongs to, and what the block says.
pub(crate) fn read(block: &Block) -> Option<(&'static dyn Convention, Reading)> {
    ALL.iter().find_map(|convention| Some((*convention, convention.read_block(block)?)))
}
