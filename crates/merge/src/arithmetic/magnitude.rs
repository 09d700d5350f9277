//! DoRA's last step, which scales each row or column of a merged weight to a trained length.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use ckptforge_engine::{Error, Prepared, Result, Tensor, Transform};
use ckptforge_formats::decode::Output;

use super::values::{Floats, Named};
use crate::error::MergeError;

/// How many values are read at a time for the lengths of columns.
const SURVEY_VALUES: usize = 1 << 17;

/// What has one length each.
#[derive(Clone, Copy)]
pub(crate) enum Axis {
    Rows,
    /// Runs of so many columns. The kernel of one input channel of a convolution is such a run.
    Columns(usize),
}

#[derive(Clone)]
pub(crate) struct Magnitude {
    pub lengths: Named,
    pub axis: Axis,
    /// The values in a row of the weight.
    pub width: usize,
    /// Whether a row is divided by its length before the merge, and not by that after it.
    pub measures_original: bool,
    /// What is added to each divisor.
    pub epsilon: f32,
    /// At 0 the result is the original weight, and at 1 the scaled one.
    pub strength: f32,
}

impl Magnitude {
    /// `merged` is `original` plus the adapter's product.
    pub fn apply(&self, original: &Tensor, merged: Tensor, output: &Output) -> Tensor {
        let transform =
            Rescale { magnitude: self.clone(), columns: Mutex::default(), output: output.clone() };
        let inputs = vec![original.clone(), merged, self.lengths.tensor.clone()];
        output.tensor(transform, inputs, &original.spec.shape, self.width)
    }
}

/// Its units are rows.
struct Rescale {
    magnitude: Magnitude,
    /// The factor of each column, once a block has needed them. One thread sums the rows in their order, so that the
    /// factors do not depend on the number of threads.
    columns: Mutex<Option<Arc<[f32]>>>,
    output: Output,
}

impl Rescale {
    fn factor(&self, length: f32, squares: f64) -> Result<f32> {
        let divisor = squares.sqrt() as f32 + self.magnitude.epsilon;
        if divisor == 0.0 {
            return Err(Error::rejected(MergeError::ZeroNorm(self.output.name.to_string())));
        }
        Ok(length / divisor)
    }

    fn column_factors(&self, merged: &Prepared, lengths: &Prepared, run: usize) -> Result<Arc<[f32]>> {
        let mut known = self.columns.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(factors) = &*known {
            return Ok(factors.clone());
        }
        let width = self.magnitude.width;
        let count = merged.spec().values();
        let step = SURVEY_VALUES.next_multiple_of(width);
        let mut squares = vec![0.0; width];
        for start in (0..count).step_by(step) {
            for row in Floats::read(merged, start..count.min(start + step as u64))?.values().chunks(width) {
                for (sum, value) in squares.iter_mut().zip(row) {
                    *sum += f64::from(*value) * f64::from(*value);
                }
            }
        }
        let lengths = Floats::read_finite(lengths, &self.magnitude.lengths.name, 0..(width / run) as u64)?;
        let mut factors = Vec::with_capacity(width);
        for (length, squares) in lengths.values().iter().zip(squares.chunks(run)) {
            factors.extend(std::iter::repeat_n(self.factor(*length, squares.iter().sum())?, run));
        }
        Ok(known.insert(factors.into()).clone())
    }
}

impl Transform for Rescale {
    fn run(&self, inputs: &[Prepared], rows: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let Magnitude { width, measures_original, strength, .. } = self.magnitude;
        let range = rows.start * width as u64..rows.end * width as u64;
        let mut merged = Floats::read(&inputs[1], range.clone())?;
        let needs_original = measures_original || strength != 1.0;
        let original = needs_original.then(|| Floats::read(&inputs[0], range)).transpose()?;

        match self.magnitude.axis {
            Axis::Rows => {
                let lengths = Floats::read_finite(&inputs[2], &self.magnitude.lengths.name, rows)?;
                for (index, row) in merged.values_mut().chunks_mut(width).enumerate() {
                    let measured = match &original {
                        Some(original) if measures_original => &original.values()[index * width..][..width],
                        _ => &*row,
                    };
                    let factor = self.factor(lengths.values()[index], sum_of_squares(measured))?;
                    row.iter_mut().for_each(|value| *value *= factor);
                }
            }
            Axis::Columns(run) => {
                let factors = self.column_factors(&inputs[1], &inputs[2], run)?;
                merged.had_not_finite |= factors.iter().any(|factor| factor.is_nan());
                for row in merged.values_mut().chunks_mut(width) {
                    row.iter_mut().zip(&*factors).for_each(|(value, factor)| *value *= factor);
                }
            }
        }
        if let Some(original) = original.filter(|_| strength != 1.0) {
            for (value, original) in merged.values_mut().iter_mut().zip(original.values()) {
                *value = original + strength * (*value - original);
            }
        }
        merged.store(&self.output, outputs[0])
    }
}

/// The sum runs in several lanes, which the compiler turns into vectors.
fn sum_of_squares(values: &[f32]) -> f64 {
    const LANES: usize = 8;
    let square = |value: &f32| f64::from(*value) * f64::from(*value);
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for chunk in chunks {
        for (sum, value) in sums.iter_mut().zip(chunk) {
            *sum += square(value);
        }
    }
    sums.into_iter().chain(rest.iter().map(square)).sum()
}
