//! The canonical form of a weight whose codes and scales are plain rows.

use ckptforge_codec::integer::Storage;
use ckptforge_codec::{Float, Number};
use ckptforge_engine::{Dtype, Spec, Tensor, limits};

use super::canonical::{Canonical, Form, Integers};
use super::coded::{Arithmetic, Grid, read_scales};
use super::error::Undecodable;
use crate::encode::BYTE_CODES;
use crate::layout::{Purpose, ScaleUse};
use crate::repack;
use crate::scheme::{Element, Granularity, is_grid_of, is_one_for_each_matrix};
use crate::weight::{Quantized, Unpacker};

impl Quantized {
    /// The codes and scales in plain order.
    pub fn canonical(&self, name: &str) -> Result<Canonical, Undecodable> {
        if self.tensors_are_empty() {
            return Err(Undecodable::Empty);
        }
        let canonical = match &self.unpacker {
            Some(Unpacker(unpack)) => unpack(name, self)?,
            None => Canonical::as_stored(self)?,
        };
        Ok(Canonical { column_scales: self.piece(Purpose::ColumnScales).cloned(), ..canonical })
    }
}

impl Canonical {
    /// For a weight whose pieces are plain rows.
    pub(crate) fn as_stored(weight: &Quantized) -> Result<Canonical, Undecodable> {
        Canonical::of_rows(weight, &weight.shape, weight.codes().clone(), weight.scales().clone())
    }

    /// For a weight whose `codes` and `scales` have been brought into plain rows, of values of this `shape`.
    pub(crate) fn of_rows(
        weight: &Quantized,
        shape: &[usize],
        codes: Tensor,
        mut scales: Tensor,
    ) -> Result<Canonical, Undecodable> {
        let grid = grid(weight.scheme.granularity, shape, &scales.spec)?;
        let zero_points = weight.piece(Purpose::ZeroPoints);
        let number = match weight.scheme.element {
            Element::Fp4 | Element::Fp4Transposed => Number::E2m1,
            Element::Nf3 => Number::Nf3,
            Element::Integer { bits, .. } => {
                return signed_bytes(shape, codes, scales, grid, bits, zero_points);
            }
            _ if zero_points.is_some() => return signed_bytes(shape, codes, scales, grid, 8, zero_points),
            _ => number_of(codes.spec.dtype)?,
        };
        let scale_use = weight.layout.scale_use;
        let mut global = weight.piece(Purpose::GlobalScale).cloned();
        if let Some(each) = global.take_if(|global| global.spec.values() != 1) {
            if !is_one_for_each_matrix(shape, &each.spec.shape) {
                return Err(Undecodable::GlobalScale);
            }
            scales = with_global_scales(scales, each, scale_use);
        }
        let arithmetic = Arithmetic { number, grid, scale_use };
        Ok(Canonical::new(shape, codes, scales, Form::Scaled { arithmetic, global }))
    }
}

/// Integers of so many `bits`, one in each I8.
fn signed_bytes(
    shape: &[usize],
    codes: Tensor,
    scales: Tensor,
    grid: Grid,
    bits: u32,
    zero_points: Option<&Tensor>,
) -> Result<Canonical, Undecodable> {
    let width = shape.last().copied().unwrap_or(1);
    let Grid::Span(span) = grid else { return Err(Undecodable::Mismatch) };
    let is_whole = width.is_multiple_of(span as usize) || span.is_multiple_of(width as u64);
    if !is_whole || codes.spec.dtype != Dtype::I8 {
        return Err(Undecodable::Mismatch);
    }
    let integers = Integers::new(Storage::Signed, width.min(span as usize));
    Ok(Canonical::of_integers(
        shape,
        codes,
        scales,
        Integers { bits, zero_points: zero_points.cloned(), ..integers },
    ))
}

/// The scales of a stack in F32, with each matrix's global scale worked in.
fn with_global_scales(scales: Tensor, globals: Tensor, scale_use: ScaleUse) -> Tensor {
    let span = scales.spec.values() / globals.spec.values();
    let spec = Spec::new(Dtype::F32, scales.spec.shape.clone());
    repack::computed(spec, 1, vec![scales, globals], move |inputs, range, out| {
        let mut scales = read_scales(&inputs[0], range.clone())?;
        for (matrix, part) in crate::spans::split_at_spans(range, span) {
            let global = read_scales(&inputs[1], matrix as u64..matrix as u64 + 1)?[0];
            for scale in &mut scales[part] {
                *scale =
                    if scale_use == ScaleUse::DivideByGlobal { *scale / global } else { *scale * global };
            }
        }
        out.copy_from_slice(&Float::F32.store(&scales));
        Ok(())
    })
}

fn grid(granularity: Granularity, shape: &[usize], scales: &Spec) -> Result<Grid, Undecodable> {
    let values = Spec::new(Dtype::U8, shape).values();
    let is_shared = Granularity::Tensor.admits(shape, &scales.shape);
    let (Granularity::Block(block), false, Some(&[rows, width])) =
        (granularity, is_shared, shape.last_chunk())
    else {
        let span =
            Some(values / scales.values()).filter(|span| span * scales.values() == values && *span > 0);
        return span.map(Grid::Span).ok_or(Undecodable::Mismatch);
    };
    if !is_grid_of(block, shape, &scales.shape) {
        return Err(Undecodable::BlockSize(block));
    }
    limits::ROW_VALUES.check(width.div_ceil(block[1])).map_err(Undecodable::TooWide)?;
    Ok(Grid::Blocks { rows: rows as u64, width: width as u64, block: block.map(|size| size as u64) })
}

pub(super) fn number_of(dtype: Dtype) -> Result<Number, Undecodable> {
    let known = BYTE_CODES.iter().find(|(known, _)| *known == dtype);
    known.map(|(_, number)| *number).ok_or(Undecodable::Dtype(dtype))
}
