//! A scaled weight as it is stored.

use std::ops::Range;

use ckptforge_codec::decode::{Run, face_values};
use ckptforge_codec::{Isa, Number, power_of_two};
use ckptforge_engine::{Buffer, Dtype, Result, Tensor};

use crate::encode::split_at_spans;

/// Which scale each value has.
#[derive(Clone, Copy)]
pub enum Grid {
    /// One for so many values in turn.
    Span(u64),
    Blocks {
        rows: u64,
        width: u64,
        block: [u64; 2],
    },
}

/// In F32, a value is its code times its scale.
#[derive(Clone)]
pub struct Parts {
    pub number: Number,
    pub codes: Tensor,
    pub scales: Tensor,
    pub grid: Grid,
    pub(crate) global: Option<Tensor>,
    /// Whether the global scale divides the others, or multiplies them.
    pub global_divides: bool,
}

impl Parts {
    pub fn global_scale(&self) -> Result<Option<f32>> {
        self.global.as_ref().map(|global| Ok(read_scales(global, 0..1)?[0])).transpose()
    }

    pub(super) fn tensors(&self) -> Vec<&Tensor> {
        [&self.codes, &self.scales].into_iter().chain(&self.global).collect()
    }

    /// The packed codes of `values`, which must start and end with a byte.
    pub fn read_codes(&self, values: Range<u64>) -> Result<Buffer> {
        let bits = self.number.bits() as u64;
        self.codes.read(values.start * bits / 8..values.end * bits / 8)
    }

    /// The scales of `values`, with the global scale worked in.
    pub fn runs(&self, values: Range<u64>) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        match self.grid {
            Grid::Span(span) => {
                let scales = read_scales(&self.scales, values.start / span..values.end.div_ceil(span))?;
                add_runs(&mut runs, values, span, &scales);
            }
            Grid::Blocks { rows, width, block } => {
                let across = width.div_ceil(block[1]);
                let first_of =
                    |row: u64| (row / rows * rows.div_ceil(block[0]) + row % rows / block[0]) * across;
                let first = first_of(values.start / width);
                let scales = read_scales(&self.scales, first..first_of((values.end - 1) / width) + across)?;
                for (row, part) in split_at_spans(values.clone(), width) {
                    let column = (values.start + part.start as u64) % width;
                    let scales = &scales[(first_of(row as u64) - first + column / block[1]) as usize..];
                    add_runs(&mut runs, column..column + part.len() as u64, block[1], scales);
                }
            }
        }
        match self.global_scale()? {
            Some(global) if self.global_divides => runs.iter_mut().for_each(|run| run.scale /= global),
            Some(global) => runs.iter_mut().for_each(|run| run.scale *= global),
            None => {}
        }
        Ok(runs)
    }
}

/// Adds a run for each `span` that `values` reach into. `scales` begins with that of the first.
fn add_runs(runs: &mut Vec<Run>, values: Range<u64>, span: u64, scales: &[f32]) {
    let (first, count) = (runs.len(), (values.end.div_ceil(span) - values.start / span) as usize);
    // Only the two at the ends can be short, and a loop without them is much faster.
    runs.extend(scales[..count].iter().map(|scale| Run { values: span as u32, scale: *scale }));
    let all = values.end - values.start;
    runs[first + count - 1].values = ((values.end - 1) % span + 1).min(all) as u32;
    runs[first].values = (span - values.start % span).min(all) as u32;
}

/// The values of `scales` at `range`. A whole byte is an exponent.
pub(super) fn read_scales(scales: &Tensor, range: Range<u64>) -> Result<Vec<f32>> {
    let size = scales.spec.dtype.bitsize() as u64 / 8;
    let bytes = scales.read(range.start * size..range.end * size)?;
    Ok(match (scales.spec.float(), scales.spec.dtype) {
        (Some(float), _) => float.load(&bytes),
        (None, Dtype::F8_E4M3) => face_values(Isa::current(), Number::E4m3, &bytes),
        _ => bytes.iter().map(|byte| power_of_two(*byte)).collect(),
    })
}
