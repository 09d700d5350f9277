//! Codecs whose output size is known only after a scan of their input.

use crate::error::Result;
use crate::execute::Executor;
use crate::spec::Spec;
use crate::tensor::Tensor;

/// Receives a packer's output. The arguments are the output's number, an offset within it, and the bytes.
pub type Sink<'a> = &'a (dyn Fn(usize, u64, &[u8]) -> Result<()> + Sync);

/// An output of a [`Packer`] whose size is known only after the scan. Its elements are bytes.
pub struct ScannedOutput {
    pub name: String,
    /// The largest shape that it can have, for which room is reserved.
    pub largest: Spec,
    /// The shape to assume in estimates.
    pub likely: Spec,
}

/// A group of tensors to be stored as other tensors. The outputs cannot be read before they are on
/// disk, so packing is the last thing that happens to a checkpoint.
pub trait Packer: Send + Sync {
    fn name(&self) -> &str;

    /// The name under which the manifest lists the group.
    fn layout(&self) -> &'static str;

    /// The tensors that go in, by name. They are written as they are if the scan declines them.
    fn inputs(&self) -> Vec<(String, Tensor)>;

    /// The bytes of all inputs.
    fn input_bytes(&self) -> u64;

    /// The outputs whose size is known. The scan writes them. They are numbered from 0.
    fn fixed_outputs(&self) -> Vec<(String, Spec)>;

    /// The other outputs. Their numbers follow those of the fixed outputs.
    fn scanned_outputs(&self) -> Vec<ScannedOutput>;

    /// The longest [record](Packing::record) that the group can have, so that the header has room for it.
    fn longest_record(&self) -> String;

    /// Prepares the inputs, and starts a run in pieces of about the executor's block size.
    fn start(&self, executor: Executor) -> Result<Box<dyn Packing + '_>>;
}

/// One run of a [`Packer`]. It scans every piece, concludes once, and then writes every piece.
/// Pieces come in any order, from any thread.
pub trait Packing: Send + Sync {
    fn pieces(&self) -> usize;

    fn scan(&self, piece: usize, sink: Sink) -> Result<()>;

    fn conclude(&mut self) -> Result<Outcome>;

    fn write(&self, piece: usize, sink: Sink) -> Result<()>;

    /// The description of the group that goes into the file's header, as JSON.
    fn record(&self) -> String;
}

pub enum Outcome {
    /// The shapes of the scanned outputs.
    Shapes(Vec<Spec>),
    /// The group cannot be packed.
    Declined,
}
