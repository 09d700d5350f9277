//! A scan for the largest values of a weight, where they are too far apart to find in one block.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use ckptforge_codec::Isa;
use ckptforge_engine::Scan;

use super::source::Unencoded;
use crate::spans::split_at_spans;

/// The largest absolute value of each run of `span` values.
pub(super) struct Amax {
    pub scan: Scan,
    /// The bits of each amax. Positive floats order as their bits do.
    found: Arc<[AtomicU32]>,
}

impl Amax {
    pub fn new(weight: &Unencoded, span: u64) -> Amax {
        let found: Arc<[AtomicU32]> =
            (0..weight.tensor.spec.values() / span).map(|_| AtomicU32::new(0)).collect();
        let shared = found.clone();
        let source = weight.source.clone();
        let size = source.float.size();
        let scan = Scan::new(weight.tensor.clone(), move |offset, bytes| {
            let first = offset / size as u64;
            split_at_spans(first..first + (bytes.len() / size) as u64, span).try_for_each(|(index, part)| {
                let amax = source.float.amax(Isa::current(), &bytes[part.start * size..part.end * size]);
                shared[index].fetch_max(amax.map_err(|why| source.refuse(why))?.to_bits(), Relaxed);
                Ok(())
            })
        });
        Amax { scan, found }
    }

    pub fn of_span(&self, index: usize) -> f32 {
        f32::from_bits(self.found[index].load(Relaxed))
    }
}
