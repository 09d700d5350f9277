//! Reads the codes and scales of a weight, for any range of its values.

use std::ops::Range;

use ckptforge_codec::decode::{Run, face_values};
use ckptforge_codec::{Isa, Number, power_of_two};
use ckptforge_engine::{Buffer, Dtype, Executor, Prepared, Result, Tensor};

use crate::layout::ScaleUse;
use crate::spans::split_at_spans;

/// Which scale each value has.
#[derive(Clone, Copy, PartialEq)]
pub enum Grid {
    /// One scale for each run of so many values.
    Span(u64),
    Blocks {
        rows: u64,
        width: u64,
        block: [u64; 2],
    },
}

/// A weight whose values are codes times scales, computed in F32.
#[derive(Clone)]
pub struct Coded {
    pub arithmetic: Arithmetic,
    /// The codes, the scales, and the global scale if there is one.
    pub(super) tensors: Vec<Tensor>,
    /// One I8 for each scale, which is subtracted from its codes. A [`Reader`] knows nothing of them.
    pub zero_points: Option<Tensor>,
}

/// How the tensors of a [`Coded`] combine.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub number: Number,
    pub grid: Grid,
    pub scale_use: ScaleUse,
}

impl Coded {
    /// Prepares the tensors, for [`Arithmetic::reader`].
    pub fn prepare(&self, executor: Executor) -> Result<Vec<Prepared>> {
        self.tensors.iter().map(|tensor| executor.prepare(tensor)).collect()
    }
}

impl Arithmetic {
    /// `tensors` are those of the [`Coded`], prepared.
    pub fn reader(self, tensors: &[Prepared]) -> Reader<'_> {
        Reader { arithmetic: self, codes: &tensors[0], scales: &tensors[1], global: tensors.get(2) }
    }
}

pub struct Reader<'a> {
    arithmetic: Arithmetic,
    pub codes: &'a Prepared,
    pub scales: &'a Prepared,
    global: Option<&'a Prepared>,
}

impl Reader<'_> {
    pub fn global_scale(&self) -> Result<Option<f32>> {
        self.global.map(|global| Ok(read_scales(global, 0..1)?[0])).transpose()
    }

    /// The packed codes of `values`, which must start and end with a byte.
    pub fn read_codes(&self, values: Range<u64>) -> Result<Buffer> {
        let bits = self.arithmetic.number.bits() as u64;
        self.codes.read(values.start * bits / 8..values.end * bits / 8)
    }

    /// The scales of `values`, with the global scale worked in.
    pub fn runs(&self, values: Range<u64>) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        match self.arithmetic.grid {
            Grid::Span(span) => {
                let scales = read_scales(self.scales, values.start / span..values.end.div_ceil(span))?;
                add_runs(&mut runs, values, span, &scales);
            }
            Grid::Blocks { rows, width, block } => {
                let across = width.div_ceil(block[1]);
                let first_of =
                    |row: u64| (row / rows * rows.div_ceil(block[0]) + row % rows / block[0]) * across;
                let first = first_of(values.start / width);
                let scales = read_scales(self.scales, first..first_of((values.end - 1) / width) + across)?;
                for (row, part) in split_at_spans(values.clone(), width) {
                    let column = (values.start + part.start as u64) % width;
                    let scales = &scales[(first_of(row as u64) - first + column / block[1]) as usize..];
                    add_runs(&mut runs, column..column + part.len() as u64, block[1], scales);
                }
            }
        }
        match self.global_scale()? {
            Some(global) if self.arithmetic.scale_use == ScaleUse::DivideByGlobal => {
                runs.iter_mut().for_each(|run| run.scale /= global)
            }
            Some(global) => runs.iter_mut().for_each(|run| run.scale *= global),
            None => {}
        }
        Ok(runs)
    }
}

/// Adds a run for each `span` that `values` reach into. `scales` begins with that of the first.
fn add_runs(runs: &mut Vec<Run>, values: Range<u64>, span: u64, scales: &[f32]) {
    let first = runs.len();
    let count = (values.end.div_ceil(span) - values.start / span) as usize;
    // Only the two at the ends can be short, and a loop without them is much faster.
    runs.extend(scales[..count].iter().map(|scale| Run { values: span as u32, scale: *scale }));
    let all = values.end - values.start;
    runs[first + count - 1].values = ((values.end - 1) % span + 1).min(all) as u32;
    runs[first].values = (span - values.start % span).min(all) as u32;
}

/// The values of `scales` at `range`. A scale stored as U8 or E8M0 is a power of two, and I8 is an integer.
pub(crate) fn read_scales(scales: &Prepared, range: Range<u64>) -> Result<Vec<f32>> {
    let bytes = scales.read_values(range)?;
    Ok(match (scales.spec().float(), scales.spec().dtype) {
        (Some(float), _) => float.load(&bytes),
        (None, Dtype::F8_E4M3) => face_values(Isa::current(), Number::E4m3, &bytes),
        (None, Dtype::I8) => bytes.iter().map(|byte| f32::from(byte.cast_signed())).collect(),
        _ => bytes.iter().map(|byte| power_of_two(*byte)).collect(),
    })
}
