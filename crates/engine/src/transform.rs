//! Tensors that are computed from others, a block at a time.

use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;

use crate::buffer::Buffer;
use crate::error::Result;
use crate::tensor::Tensor;

/// The input that a thread takes at a time: small enough that it stays in the L2 cache with its output.
/// `CKPTFORGE_BLOCK_BYTES` sets another size, for tuning and for tests.
pub(crate) fn block_bytes() -> u64 {
    static BYTES: LazyLock<u64> = LazyLock::new(|| {
        let wanted = std::env::var("CKPTFORGE_BLOCK_BYTES").ok().and_then(|bytes| bytes.parse().ok());
        wanted.unwrap_or(256u64 << 10).clamp(64, 16 << 20).next_multiple_of(64)
    });
    *BYTES
}

/// A codec over tensors, whose outputs have sizes known in advance.
///
/// Its work comes in independent units, such as rows. Any range of them may be asked for, from any
/// thread, any number of times.
pub trait Transform: Send + Sync {
    fn inputs(&self) -> Vec<&Tensor>;

    /// What must look at the data before any unit can run.
    fn scans(&self) -> Vec<&Scan> {
        Vec::new()
    }

    /// How many times the usual size its blocks should have.
    fn block_factor(&self) -> u64 {
        1
    }

    /// Fills each of `outputs` with the bytes that `units` add to it.
    fn run(&self, units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()>;
}

/// How a transform's work divides.
#[derive(Clone, Copy, Debug)]
pub struct Units {
    pub count: u64,
    /// The bytes that one unit works through, which sets how many make a block.
    pub cost: u64,
}

impl Units {
    pub(crate) fn per_block(self, block_bytes: u64) -> u64 {
        (block_bytes / self.cost.max(1)).max(1)
    }
}

type Visit = dyn Fn(u64, &[u8]) -> Result<()> + Send + Sync;

/// A read-only pass over one tensor, run just before the first transform that needs it.
pub struct Scan {
    pub(crate) input: Tensor,
    pub(crate) visit: Box<Visit>,
    pub(crate) is_done: AtomicBool,
}

impl Scan {
    /// `visit` gets whole values with their byte offset, in any order, and maybe more than once.
    pub fn new(input: Tensor, visit: impl Fn(u64, &[u8]) -> Result<()> + Send + Sync + 'static) -> Scan {
        Scan { input, visit: Box::new(visit), is_done: AtomicBool::new(false) }
    }
}

/// A transform with its geometry. Its outputs share it, so it runs once for all of them.
pub(crate) struct Computation {
    pub transform: Box<dyn Transform>,
    pub units: Units,
    /// For each output, the bytes of one unit and of all. The last unit may be short.
    pub sizes: Vec<(u64, u64)>,
}

impl Computation {
    /// The bytes of `output` that `units` make.
    pub fn span(&self, output: usize, units: &Range<u64>) -> Range<u64> {
        let (unit_bytes, total) = self.sizes[output];
        (units.start * unit_bytes).min(total)..(units.end * unit_bytes).min(total)
    }

    pub fn run(&self, units: &Range<u64>) -> Result<Vec<Buffer>> {
        let spans = (0..self.sizes.len()).map(|output| self.span(output, units));
        let mut buffers: Vec<Buffer> =
            spans.map(|span| Buffer::new((span.end - span.start) as usize)).collect();
        self.transform
            .run(units.clone(), &mut buffers.iter_mut().map(|buffer| &mut **buffer).collect::<Vec<_>>())?;
        Ok(buffers)
    }

    pub fn read_into(&self, output: usize, offset: u64, out: &mut [u8]) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let (unit_bytes, end) = (self.sizes[output].0, offset + out.len() as u64);
        // A few bytes of scales stand for much input, so even one read goes in blocks.
        for units in
            pieces(offset / unit_bytes..end.div_ceil(unit_bytes), self.units.per_block(4 * block_bytes()))
        {
            let span = self.span(output, &units);
            let (from, to) = (span.start.max(offset), span.end.min(end));
            let wanted = &mut out[(from - offset) as usize..(to - offset) as usize];
            if self.sizes.len() == 1 && span == (from..to) {
                self.transform.run(units, &mut [wanted])?;
            } else {
                wanted.copy_from_slice(
                    &self.run(&units)?[output][(from - span.start) as usize..][..wanted.len()],
                );
            }
        }
        Ok(())
    }
}

fn pieces(whole: Range<u64>, size: u64) -> impl Iterator<Item = Range<u64>> {
    whole.clone().step_by(size as usize).map(move |start| start..whole.end.min(start + size))
}
