//! Codes and scales in another order, as lazy tensors.

use std::ops::Range;

use ckptforge_codec::Isa;
use ckptforge_codec::packing::{self, ColumnPacking, TILE_COLUMNS, TILE_ROWS};
use ckptforge_engine::rearrange::{by_units, each_matrix};
use ckptforge_engine::{Dtype, Error, Prepared, Result, Scan, Spec, Tensor, Transform, Units, limits};

use crate::decode::Undecodable;
use crate::error::FormatError;

/// A tensor of `spec` that `fill` computes from `inputs`. `fill` gets a range of its values, which is whole units of
/// `unit` values but for the tensor's end.
pub(crate) fn computed(
    spec: Spec,
    unit: usize,
    inputs: Vec<Tensor>,
    fill: impl Fn(&[Prepared], Range<u64>, &mut [u8]) -> Result<()> + Send + Sync + 'static,
) -> Tensor {
    let unit = unit as u64;
    let values = spec.values();
    let unit_bytes = unit * spec.dtype.bitsize() as u64 / 8;
    let units = Units { count: values.div_ceil(unit), cost: unit_bytes };
    let [tensor] = Tensor::computed(Filled { unit, values, fill }, inputs, units, [(spec, unit_bytes)]);
    tensor
}

struct Filled<F> {
    unit: u64,
    values: u64,
    fill: F,
}

impl<F: Fn(&[Prepared], Range<u64>, &mut [u8]) -> Result<()> + Send + Sync> Transform for Filled<F> {
    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        (self.fill)(inputs, units.start * self.unit..self.values.min(units.end * self.unit), outputs[0])
    }
}

/// `tensor` itself, but reading it fails unless `is_sound` accepts every block of `witness`, with its byte offset.
/// That puts off the check of a small tensor until its weight is read, where planning would need a request for each.
pub(crate) fn checked(
    tensor: &Tensor,
    witness: &Tensor,
    is_sound: impl Fn(u64, &[u8]) -> bool + Send + Sync + 'static,
    refusal: impl Fn() -> FormatError + Send + Sync + 'static,
) -> Tensor {
    let visit = move |offset, bytes: &[u8]| {
        if is_sound(offset, bytes) { Ok(()) } else { Err(Error::rejected(refusal())) }
    };
    let size = tensor.spec.dtype.bitsize() as u64 / 8;
    let units = Units { count: tensor.spec.values(), cost: size };
    let transform = Checked(Box::new(Scan::new(witness.clone(), visit)));
    let [checked] = Tensor::computed(transform, [tensor.clone()], units, [(tensor.spec.clone(), size)]);
    checked
}

struct Checked(Box<Scan>);

impl Transform for Checked {
    fn scans(&self) -> Vec<&Scan> {
        vec![&*self.0]
    }

    fn run(&self, inputs: &[Prepared], values: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        inputs[0].read_into(values.start * inputs[0].spec().dtype.bitsize() as u64 / 8, outputs[0])
    }
}

/// The same bytes in another shape.
pub(crate) fn reshaped(tensor: &Tensor, shape: impl Into<Vec<usize>>) -> Tensor {
    tensor.clone().viewed_as(Spec::new(tensor.spec.dtype, shape.into()))
}

/// The same bytes as another dtype. Only the last axis changes its length.
pub(crate) fn retyped(tensor: &Tensor, dtype: Dtype) -> Tensor {
    let mut shape = tensor.spec.shape.clone();
    if let Some(last) = shape.last_mut() {
        *last = *last * tensor.spec.dtype.bitsize() / dtype.bitsize();
    }
    tensor.clone().viewed_as(Spec::new(dtype, shape))
}

/// Changes each byte on its own.
pub(crate) fn map_bytes(tensor: &Tensor, change: impl Fn(&mut [u8]) + Send + Sync + 'static) -> Tensor {
    by_units(tensor, tensor.spec.clone(), [4, 4], move |from, to| {
        to.copy_from_slice(from);
        change(to);
    })
}

pub(crate) fn swap_nibbles(codes: &Tensor) -> Tensor {
    map_bytes(codes, |bytes| packing::swap_nibbles(Isa::current(), bytes))
}

/// Turns INT4 in two's complement into INT4 plus 8, or back.
pub(crate) fn flip_signs(codes: &Tensor) -> Tensor {
    map_bytes(codes, |bytes| bytes.iter_mut().for_each(|byte| *byte ^= 0x88))
}

/// The shape of a matrix of scales once it is padded to whole tiles.
pub(crate) fn tiled_shape([rows, width]: [usize; 2]) -> [usize; 2] {
    [rows.next_multiple_of(TILE_ROWS), width.next_multiple_of(TILE_COLUMNS)]
}

/// Whether `scales` are as many as the tiles of a matrix of this shape hold.
pub(crate) fn is_tiled(scales: &Spec, shape: [usize; 2]) -> bool {
    let is_sized = shape.iter().all(|side| (1..=u32::MAX as usize / 2).contains(side));
    is_sized && scales.values() == tiled_shape(shape).iter().map(|side| *side as u64).product::<u64>()
}

/// A matrix of scales in the tiles that cuBLAS reads.
pub(crate) fn tile(scales: &Tensor, shape: [usize; 2]) -> Tensor {
    let tiled = tiled_shape(shape);
    let band = [shape[1], tiled[1]].map(|width| (TILE_ROWS * width) as u64);
    by_units(scales, Spec::new(scales.spec.dtype, tiled), band, move |from, to| {
        packing::tile(from, shape[1], to)
    })
}

/// The inverse of [`tile`].
pub(crate) fn untile(scales: &Tensor, shape: [usize; 2]) -> Tensor {
    let band = [tiled_shape(shape)[1], shape[1]].map(|width| (TILE_ROWS * width) as u64);
    by_units(scales, Spec::new(scales.spec.dtype, shape), band, move |from, to| {
        packing::untile(from, shape[1], to)
    })
}

/// Unpacks matrices of words or bytes, whose codes run down the columns, to so many `rows` of I8 each.
pub(crate) fn unpack_columns(packed: &Tensor, rows: usize, packing: ColumnPacking) -> Tensor {
    each_matrix(packed, |matrix| {
        let width = matrix.spec.shape[1];
        let word_bits = matrix.spec.dtype.bitsize();
        // A band is the fewest rows that end with a word.
        let band = word_bits >> packing.bits.trailing_zeros();
        let units = [band * packing.bits as usize / 8, band].map(|bytes| (bytes * width) as u64);
        by_units(matrix, Spec::new(Dtype::I8, [rows, width]), units, move |from, to| {
            if word_bits == 8 {
                packing.unpack_bytes(Isa::current(), from, width, to);
            } else {
                packing.unpack_words(Isa::current(), from, width, to);
            }
        })
    })
}

/// How many 32-bit words hold `count` codes.
pub(crate) fn words_for(count: usize, bits: u32) -> usize {
    count.saturating_mul(bits as usize).div_ceil(32)
}

/// Fails if a stack has so many matrices that a lazy tensor for each would cost too much.
pub(crate) fn check_stack(shape: &[usize]) -> Result<(), Undecodable> {
    let matrices = shape.iter().rev().skip(2).fold(1usize, |count, size| count.saturating_mul(*size));
    limits::EXPERTS.check(matrices).map_err(Undecodable::TooWide)
}
