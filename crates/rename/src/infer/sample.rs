//! The few values by which a tensor is recognised.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use ckptforge_codec::Float;
use ckptforge_engine::{Dtype, Prepared, Progress, Result, Spec, Tensor};
use ckptforge_formats::Model;
use rayon::prelude::*;

/// A tensor of up to so many values is sampled whole. That takes in norms, which may differ in only a few.
const WHOLE: usize = 1 << 14;
const RUN: usize = 256;
/// How many first values find a tensor within a larger one.
pub const HEAD: usize = 4;

/// One of the two copies.
pub struct Subject<'a> {
    pub model: &'a Model,
    /// Each weight's values: as floats if it has any, and otherwise as it is stored.
    pub values: BTreeMap<&'a str, Tensor>,
    /// Whether it is a folder, so that its weights files have the names that its loader looks for.
    pub is_folder: bool,
}

pub struct Sample<'a> {
    /// 0 for A, and 1 for B.
    pub side: usize,
    pub name: &'a str,
    tensor: Prepared,
    /// A hash of the shape and of the sampled values, which a cast does not change.
    pub signature: u64,
    /// Whether the sampled values are all the same, so that no rearrangement would show.
    pub is_constant: bool,
    /// The first values: [`HEAD`] of them if the first row has so many, and else one.
    pub head: Vec<f32>,
}

/// The bits of `value` in BF16. Rounding to F16 first can give another result, so it is done on both sides or neither.
pub fn rounded(value: f32, by_way_of_f16: bool) -> u32 {
    let value = if by_way_of_f16 { Float::F16.round(value) } else { value };
    // Adding zero turns -0 into 0.
    (Float::Bf16.round(value) + 0.0).to_bits()
}

impl<'a> Sample<'a> {
    /// The samples of A's tensors, and then of B's. Elsewhere, a tensor's id is its place in this list.
    pub fn take_all(subjects: &[Subject<'a>; 2], progress: &Progress) -> Result<Vec<Sample<'a>>> {
        let of_side =
            |side: usize| subjects[side].values.iter().map(move |(name, tensor)| (side, *name, tensor));
        let tensors: Vec<_> = of_side(0).chain(of_side(1)).collect();
        let has_f16 = tensors.iter().any(|(_, _, tensor)| tensor.spec.dtype == Dtype::F16);
        let take =
            |(side, name, tensor)| progress.check().and_then(|()| Sample::take(side, name, tensor, has_f16));
        tensors.into_par_iter().map(take).collect()
    }

    fn take(side: usize, name: &'a str, tensor: &Tensor, has_f16: bool) -> Result<Sample<'a>> {
        let mut tensor = tensor.clone();
        if !tensor.spec.dtype.bitsize().is_multiple_of(8) {
            tensor.spec = Spec::new(Dtype::U8, [tensor.spec.bytes() as usize]);
        }
        let count = tensor.spec.values() as usize;
        let row = count / tensor.spec.shape.first().map_or(1, |rows| (*rows).max(1));
        let mut sample = Sample {
            side,
            name,
            tensor: tensor.prepared()?,
            signature: 0,
            is_constant: true,
            head: Vec::new(),
        };
        let mut values = Vec::new();
        if count <= WHOLE {
            values = sample.read(0..count)?;
        } else {
            // A rope permute leaves the first and the last row in place, and moves the second.
            for start in [0, row, count / 100 * 37, count / 100 * 71, count] {
                let start = start.min(count - RUN);
                values.extend(sample.read(start..start + RUN)?);
            }
        }
        let mut hasher = DefaultHasher::new();
        sample.shape().hash(&mut hasher);
        values.iter().map(|value| rounded(*value, has_f16)).collect::<Vec<_>>().hash(&mut hasher);
        sample.signature = hasher.finish();
        sample.is_constant = values.iter().all(|value| *value == values[0]);
        sample.head = values.iter().take(if row >= HEAD { HEAD } else { 1 }).copied().collect();
        Ok(sample)
    }

    pub fn shape(&self) -> &[usize] {
        &self.tensor.spec().shape
    }

    pub fn values(&self) -> usize {
        self.shape().iter().product()
    }

    /// Integers become the nearest float, which is enough to recognise them by.
    pub fn read(&self, values: Range<usize>) -> Result<Vec<f32>> {
        let spec = self.tensor.spec();
        let bytes = self.tensor.read_values(values.start as u64..values.end as u64)?;
        let integer = |bytes: &[u8]| {
            bytes.iter().take(4).rev().fold(0u32, |value, byte| value << 8 | u32::from(*byte)) as f32
        };
        Ok(match spec.float() {
            Some(float) => float.load(&bytes),
            None => bytes.chunks(spec.dtype.bitsize() / 8).map(integer).collect(),
        })
    }

    /// Whether `own`, a value of this tensor, is `other` or what a cast makes of it.
    pub fn has_cast(&self, own: f32, other: f32) -> bool {
        let is_cast =
            self.tensor.spec().float().is_some_and(|float| float.store(&[other]) == float.store(&[own]));
        own == other || is_cast || (own.is_nan() && other.is_nan())
    }
}
