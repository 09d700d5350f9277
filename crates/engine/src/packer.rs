//! Codecs whose output size is known only after a scan of their input.

use serde_json::Value;

use crate::error::Result;
use crate::tensor::{Spec, Tensor};

/// Takes `bytes` for the output with the given number, at an offset within it.
pub type Sink<'a> = &'a (dyn Fn(usize, u64, &[u8]) -> Result<()> + Sync);

/// A group of tensors to be stored as other tensors. Those cannot be read back before they are on
/// disk, so packing is the last thing that happens to a checkpoint.
pub trait Packer: Send + Sync {
    fn name(&self) -> &str;

    /// Which loaders open the output, if not those that open this format as a rule.
    fn loaders(&self, is_single_file: bool) -> Option<&'static str>;

    /// The tensors that go in, by name. They are written as they are if the scan declines them.
    fn inputs(&self) -> Vec<(String, Tensor)>;

    /// The outputs whose size is known. The scan writes them. They are numbered from 0.
    fn fixed_outputs(&self) -> Vec<(String, Spec)>;

    /// The other outputs, which are bytes: a name, the largest shape and a likely one for each.
    /// Their numbers follow those of the fixed outputs.
    fn scanned_outputs(&self) -> Vec<(String, Spec, Spec)>;

    /// Starts a run in pieces of about `block_bytes` of input.
    fn start(&self, block_bytes: u64) -> Box<dyn Packing + '_>;
}

/// One run of a [`Packer`]: every piece is scanned, then one conclusion, then every piece is written.
/// Pieces come in any order, from any thread.
pub trait Packing: Send + Sync {
    fn pieces(&self) -> usize;

    fn scan(&self, piece: usize, sink: Sink) -> Result<()>;

    fn conclude(&mut self) -> Result<Outcome>;

    fn write(&self, piece: usize, sink: Sink) -> Result<()>;

    /// What the file's header keeps about the group. No longer after the scan than before it.
    fn record(&self) -> Value;
}

pub enum Outcome {
    /// The shapes of the scanned outputs.
    Shapes(Vec<Spec>),
    /// The group cannot be packed.
    Declined,
}
