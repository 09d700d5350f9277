//! A faster way to the codes of a stack whose matrices are first transposed, as gpt-oss's are.
//!
//! The source is read in order and transposed within the cache. Only the codes, a quarter of its size, are scattered.

use std::ops::Range;

use ckptforge_codec::grouped::Grouped;
use ckptforge_codec::ruin::RuinCheck;
use ckptforge_codec::{Isa, transpose};
use ckptforge_engine::{Dtype, Prepared, Result, Spec, Tensor, Transform, Units};

use super::source::{Source, Unencoded};
use crate::decode::MAX_MATRIX_VALUES;

const GROUP: usize = 32;
const GROUP_BYTES: usize = GROUP / 2;

/// Returns the codes and the scales of MXFP4, or `None` if the weight must go the general way.
pub(super) fn encode(weight: &Unencoded, format: Grouped) -> Option<Vec<Tensor>> {
    let Unencoded { source, tensor } = weight;
    let &[count, width, rows] = &tensor.spec.shape[..] else { return None };
    if source.diagnostics.is_measuring() || !rows.is_multiple_of(GROUP) || rows * width > MAX_MATRIX_VALUES {
        return None;
    }
    let groups = width / GROUP;
    let units = Units { count: count as u64, cost: (rows * width * source.float.size()) as u64 };
    let codes = (Spec::new(Dtype::U8, [count, rows, groups, GROUP_BYTES]), (rows * width / 2) as u64);
    let scales = (Spec::new(Dtype::U8, [count, rows, groups]), (rows * groups) as u64);
    let matrices = Matrices { source: source.clone(), format, rows, groups };
    Some(Tensor::computed(matrices, [tensor.clone()], units, [codes, scales]).into())
}

/// Encodes one matrix for each unit.
struct Matrices {
    source: Source,
    format: Grouped,
    /// Of the result.
    rows: usize,
    groups: usize,
}

impl Transform for Matrices {
    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        /// The rows that are encoded together.
        const PIECE: usize = 512;
        let &Matrices { ref source, format, rows, groups } = self;
        let [codes, scales] = outputs else { unreachable!("two outputs") };
        let isa = Isa::current();
        let size = source.float.size();
        let band_values = (GROUP * rows) as u64;
        let mut values = vec![0; PIECE * GROUP * size];
        let mut own_codes = [[0; GROUP_BYTES]; PIECE];
        let mut own_scales = [0; PIECE];
        let outputs = codes.as_chunks_mut().0.chunks_mut(rows * groups).zip(scales.chunks_mut(rows * groups));
        for (matrix, (codes, scales)) in units.zip(outputs) {
            for (group, band) in (0..groups).zip(matrix * groups as u64..) {
                let band = inputs[0].read_values(band * band_values..(band + 1) * band_values)?;
                for first in (0..rows).step_by(PIECE) {
                    let count = PIECE.min(rows - first);
                    let values = &mut values[..count * GROUP * size];
                    transpose::tiles(
                        isa,
                        size,
                        [GROUP, count],
                        (&band[first * size..], rows * size),
                        (values, GROUP * size),
                    );
                    let packed = own_codes[..count].as_flattened_mut();
                    let exponents = &mut own_scales[..count];
                    format
                        .encode(isa, source.float, values, packed, exponents)
                        .map_err(|why| source.refuse(why))?;
                    source.report(RuinCheck::grouped(isa, format, source.block(values, packed), exponents));
                    for (index, place) in (first * groups + group..).step_by(groups).take(count).enumerate() {
                        codes[place] = own_codes[index];
                        scales[place] = own_scales[index];
                    }
                }
            }
        }
        Ok(())
    }
}
