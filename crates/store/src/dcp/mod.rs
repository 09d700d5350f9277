//! Checkpoints that `torch.distributed.checkpoint` (DCP) wrote from any number of processes.
//!
//! `.metadata` is a pickle that lists each tensor's shards, and where each shard lies in the `.distcp` files. A shard
//! is an archive of `torch.save`. The model's tensors are presented as one file that holds them end to end, in
//! row order, so nothing outside this module sees a shard.

mod detect;
mod instance;
mod joined;
mod metadata;
mod model;
mod open;
mod pieces;
mod shards;
mod tiling;
mod wrappers;

pub(crate) use self::detect::is_meant;
pub(crate) use self::open::open;
pub(crate) use self::pieces::check_whole;
