//! A scan for the largest values of a weight, where they are too far apart to find in one block.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{Result, Scan, Visit};

use super::source::{Unencoded, refuse_to_encode};
use crate::spans::split_at_spans;

/// The largest absolute value of each run of `span` values.
pub(super) struct Amax(Scan<Search>);

struct Search {
    name: Arc<str>,
    float: Float,
    span: u64,
    /// The bits of the first run's amax. Positive floats order as their bits do.
    first: AtomicU32,
    /// The same for the other runs. Most weights are one run, and then this allocates nothing.
    others: Box<[AtomicU32]>,
}

impl Search {
    fn found(&self, index: usize) -> &AtomicU32 {
        index.checked_sub(1).map_or(&self.first, |other| &self.others[other])
    }
}

impl Visit for Search {
    fn visit(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let size = self.float.size();
        let first = offset / size as u64;
        split_at_spans(first..first + (bytes.len() / size) as u64, self.span).try_for_each(|(index, part)| {
            let amax = self.float.amax(Isa::current(), &bytes[part.start * size..part.end * size]);
            let amax = amax.map_err(|why| refuse_to_encode(&self.name, why.into()))?;
            self.found(index).fetch_max(amax.to_bits(), Relaxed);
            Ok(())
        })
    }
}

impl Amax {
    pub fn new(Unencoded { source, tensor }: &Unencoded, span: u64) -> Amax {
        let others = (1..tensor.spec.values() / span).map(|_| AtomicU32::new(0)).collect();
        let search =
            Search { name: source.name.clone(), float: source.float, span, first: AtomicU32::new(0), others };
        Amax(Scan::new(tensor.clone(), search))
    }

    pub fn scan(&self) -> &Scan {
        &self.0
    }

    pub fn of_span(&self, index: usize) -> f32 {
        f32::from_bits(self.0.visitor.found(index).load(Relaxed))
    }
}
