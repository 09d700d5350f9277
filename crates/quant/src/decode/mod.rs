//! Any layout's weight as lazy floats.

mod affine;
mod parts;
mod scaled;

use ckptforge_codec::compare::Budget;
use ckptforge_codec::{Float, Number};
use ckptforge_engine::layout::{self, Code, Family, Quantised, Tile};
use ckptforge_engine::shapes::{Deducer, Shapes};
use ckptforge_engine::{Checkpoint, Dtype, Result, RunDiagnostics, Spec, Tensor, limits};

pub use self::parts::{Grid, Parts};
use self::scaled::{Ceilings, Values};
use crate::target::Target;

/// The least E4M3 above zero.
const LEAST_NF3_SCALE: f32 = 1.0 / 512.0;

pub(crate) const BYTE_CODES: [(Dtype, Number); 4] = [
    (Dtype::F8_E4M3, Number::E4m3),
    (Dtype::F8_E5M2, Number::E5m2),
    (Dtype::F8_E4M3FNUZ, Number::E4m3Fnuz),
    (Dtype::I8, Number::Int8),
];

/// A weight's values, and what to judge them by.
pub struct Decoded {
    pub values: Tensor,
    /// In F32, the largest that each value's scale can reach.
    pub ceilings: Tensor,
    pub budget: Budget,
    /// What the smallest scale loses.
    pub floor: f32,
    /// Whether a value beyond its ceiling is clipped to it.
    pub clips: bool,
    /// What stores it, unless it has shifts too.
    pub parts: Option<Parts>,
}

/// Decodes the weights of one checkpoint.
pub struct Decoder<'a> {
    checkpoint: &'a Checkpoint,
    /// Shapes from elsewhere, for codes that do not tell theirs.
    shapes: Shapes,
    deducer: Option<Deducer<'a>>,
    diagnostics: RunDiagnostics,
}

impl<'a> Decoder<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        weights: &[Quantised],
        shapes: Shapes,
        diagnostics: RunDiagnostics,
    ) -> Decoder<'a> {
        let needs_shapes = weights.iter().any(|weight| *weight.layout == layout::QUANTO_PACKED);
        let deducer = needs_shapes
            .then(|| Deducer::new(checkpoint, weights.iter().map(|weight| weight.name.clone()).collect()));
        Decoder { checkpoint, shapes, deducer, diagnostics }
    }

    /// The weight in `float`, or why it cannot be read.
    pub fn decode(&self, weight: &Quantised, float: Float) -> Result<Decoded, String> {
        let target = Target { name: weight.name.clone(), float, diagnostics: self.diagnostics.clone() };
        let [codes, scales] = [0, 1].map(|part| weight.tensor(part, self.checkpoint).clone());
        if codes.spec.values() == 0 || scales.spec.values() == 0 {
            return Err("it is empty".into());
        }
        let number = match weight.layout.code {
            Code::Opaque if weight.layout.family == Family::Quanto => {
                return self.affine(weight, target, codes, scales);
            }
            Code::Opaque => return Err(format!("ckptforge does not read {}", weight.layout.name)),
            Code::Byte => number_of(codes.spec.dtype)?,
            Code::Fp4 => Number::E2m1,
            Code::Nf3 => Number::Nf3,
        };
        let least_scale = scales
            .spec
            .float()
            .map_or(if number == Number::Nf3 { LEAST_NF3_SCALE } else { 0.0 }, Float::least);
        let global =
            (weight.layout.tile == Tile::Group(16)).then(|| weight.tensor(2, self.checkpoint).clone());
        if global.as_ref().is_some_and(|global| global.spec.values() != 1) {
            return Err("its global scale is not one number".into());
        }
        let grid = self.grid(weight, &scales.spec)?;
        let (family, unit) = (weight.layout.family, weight.layout.code.packing().0);
        let parts = Parts {
            number,
            codes,
            scales,
            grid,
            global,
            global_divides: family == Family::CompressedTensors,
        };
        let values =
            Values { target: target.clone(), parts: parts.clone(), rounds_scales: family == Family::Comfy };
        let values = target.tensor(values, &weight.shape, unit);
        let ceilings =
            Target { float: Float::F32, ..target }.tensor(Ceilings(parts.clone()), &weight.shape, unit);
        Ok(Decoded {
            values,
            ceilings,
            budget: Budget::of_number(number),
            floor: least_scale * number.max(),
            clips: true,
            parts: Some(parts),
        })
    }

    fn grid(&self, weight: &Quantised, scales: &Spec) -> Result<Grid, String> {
        let values = Spec::new(Dtype::U8, weight.shape.clone()).values();
        let (Tile::Block, 2.., Some((stack, &[rows, width]))) =
            (weight.layout.tile, scales.values(), weight.shape.split_last_chunk())
        else {
            return Ok(Grid::Span(values / scales.values()));
        };
        // The scales' shape does not give the block's: 192 rows have two of 128 or two of 96.
        let stated = layout::block_size(&self.checkpoint.config);
        let fits = |block: &[usize; 2]| {
            scales.shape == [stack, &[rows.div_ceil(block[0]), width.div_ceil(block[1])]].concat()
        };
        let block = [stated, [1, 32]].into_iter().find(fits);
        let block = block.ok_or_else(|| {
            format!("its scales do not fit blocks of {stated:?}, and no config gives another size")
        })?;
        limits::ROW_VALUES
            .check(width.div_ceil(block[1]))
            .map_err(|limit| format!("its scales have {limit}"))?;
        Ok(Grid::Blocks { rows: rows as u64, width: width as u64, block: block.map(|size| size as u64) })
    }
}

/// FP8 that was cast with no scale.
pub(crate) fn unscaled(codes: &Tensor, target: Target) -> Result<Tensor, String> {
    let parts = Parts {
        number: number_of(codes.spec.dtype)?,
        codes: codes.clone(),
        scales: Tensor::inline(Spec::new(Dtype::F32, []), 1f32.to_le_bytes()),
        grid: Grid::Span(codes.spec.values().max(1)),
        global: None,
        global_divides: false,
    };
    let values = Values { target: target.clone(), parts, rounds_scales: false };
    Ok(target.tensor(values, &codes.spec.shape, 1))
}

fn number_of(dtype: Dtype) -> Result<Number, String> {
    BYTE_CODES
        .iter()
        .find(|(known, _)| *known == dtype)
        .map(|(_, number)| *number)
        .ok_or_else(|| format!("ckptforge does not read {dtype}"))
}
