//! Any quantised weight as lazy floats.

mod affine;
mod coded;
mod decoded;
mod output;
mod scaled;

use ckptforge_codec::compare::Budget;
use ckptforge_codec::{Float, Number};
use ckptforge_engine::{Dtype, RunDiagnostics, Spec, Tensor, limits, rearrange};

pub use self::coded::{Arithmetic, Coded, Grid, Reader};
pub use self::decoded::{Decoded, Undecodable};
pub use self::output::Output;
use self::scaled::{Ceilings, Values};
use crate::encode::BYTE_CODES;
use crate::layout::{Purpose, ScaleUse};
use crate::model::Model;
use crate::scheme::{Element, Granularity, Scheme, is_grid_of};
use crate::shapes::{Deducer, Shapes};
use crate::weight::Quantized;

/// The least E4M3 above zero.
const LEAST_NF3_SCALE: f32 = 1.0 / 512.0;

/// Decodes the weights of one model. The values are right only if the model is understood, which
/// [`Model::require_understood`] tells.
pub struct Decoder<'a> {
    /// Shapes from elsewhere, for codes that do not tell theirs.
    shapes: Shapes,
    deducer: Option<Deducer<'a>>,
    diagnostics: RunDiagnostics,
}

impl<'a> Decoder<'a> {
    pub fn new(model: &'a Model, shapes: Shapes, diagnostics: RunDiagnostics) -> Decoder<'a> {
        let quantized = || model.quantized().map(|(name, _)| name.clone()).collect();
        let deducer =
            Decoder::needs_shapes(model).then(|| Deducer::new(&model.config, model.plain(), quantized()));
        Decoder { shapes, deducer, diagnostics }
    }

    /// Whether some weight of `model` has codes that do not tell its shape.
    pub fn needs_shapes(model: &Model) -> bool {
        model.quantized().any(|(_, weight)| matches!(weight.scheme.element, Element::Unsigned { .. }))
    }

    /// The values of the weight `name`, in `float`.
    pub fn decode(&self, name: &str, weight: &Quantized, float: Float) -> Result<Decoded, Undecodable> {
        let output = Output { name: name.into(), float, diagnostics: self.diagnostics.clone() };
        if weight.codes().spec.values() == 0 || weight.scales().spec.values() == 0 {
            return Err(Undecodable::Empty);
        }
        let number = match weight.scheme.element {
            Element::Unsigned { bits } => {
                let shape = |values| self.shape_of(name, weight, values);
                return affine::decode(weight, bits, output, shape);
            }
            Element::Fp4Transposed => return self.decode_transposed(name, weight, float),
            Element::Fp4 => Number::E2m1,
            Element::Nf3 => Number::Nf3,
            Element::Byte | Element::Foreign => number_of(weight.codes().spec.dtype)?,
        };
        let global = weight.piece(Purpose::GlobalScale);
        if global.is_some_and(|global| global.spec.values() != 1) {
            return Err(Undecodable::GlobalScale);
        }
        let arithmetic = Arithmetic { number, grid: grid(weight)?, scale_use: weight.layout.scale_use };
        let tensors: Vec<Tensor> =
            [weight.codes(), weight.scales()].into_iter().chain(global).cloned().collect();
        let unit = weight.scheme.element.packing().values;
        let least_scale = match weight.scales().spec.float() {
            Some(float) => float.least(),
            None if number == Number::Nf3 => LEAST_NF3_SCALE,
            None => 0.0,
        };
        Ok(Decoded {
            values: output.tensor(
                Values { output: output.clone(), arithmetic },
                tensors.clone(),
                &weight.shape,
                unit,
            ),
            ceilings: Output { float: Float::F32, ..output }.tensor(
                Ceilings(arithmetic),
                tensors.clone(),
                &weight.shape,
                unit,
            ),
            budget: Budget::of_number(number),
            floor: least_scale * number.max(),
            clips: true,
            coded: Some(Coded { arithmetic, tensors }),
        })
    }

    /// The codes hold the stack with each matrix transposed, and are ordinary FP4 of that.
    fn decode_transposed(
        &self,
        name: &str,
        weight: &Quantized,
        float: Float,
    ) -> Result<Decoded, Undecodable> {
        let &[experts, rows, columns] = &weight.shape[..] else { return Err(Undecodable::Mismatch) };
        limits::EXPERTS.check(experts).map_err(Undecodable::TooWide)?;
        let scheme = Scheme::new(Element::Fp4, Granularity::Any);
        let upright = Quantized { scheme, shape: vec![experts, columns, rows], ..weight.clone() };
        let decoded = self.decode(name, &upright, float)?;
        Ok(Decoded {
            values: rearrange::transpose_each(&decoded.values),
            ceilings: rearrange::transpose_each(&decoded.ceilings),
            coded: None,
            ..decoded
        })
    }

    /// The shape of a packed weight of so many values: as recorded, as given, or as its name implies.
    fn shape_of(&self, name: &str, weight: &Quantized, values: u64) -> Option<Vec<usize>> {
        let deduced = || {
            let (shape, _) = self.deducer.as_ref().filter(|_| !name.contains("conv"))?.shape(name, values)?;
            Some(shape)
        };
        let recorded = weight.unpacked_shape.as_deref().map(<[usize]>::to_vec);
        recorded.or_else(|| self.shapes.get(name).cloned()).or_else(deduced)
    }
}

fn grid(weight: &Quantized) -> Result<Grid, Undecodable> {
    let scales = &weight.scales().spec;
    let (Granularity::Block(block), 2.., Some(&[rows, width])) =
        (weight.scheme.granularity, scales.values(), weight.shape.last_chunk())
    else {
        return Ok(Grid::Span(Spec::new(Dtype::U8, weight.shape.clone()).values() / scales.values()));
    };
    if !is_grid_of(block, &weight.shape, &scales.shape) {
        return Err(Undecodable::BlockSize(block));
    }
    limits::ROW_VALUES.check(width.div_ceil(block[1])).map_err(Undecodable::TooWide)?;
    Ok(Grid::Blocks { rows: rows as u64, width: width as u64, block: block.map(|size| size as u64) })
}

/// The face values of FP8 that was cast with no scale.
pub fn unscaled(codes: &Tensor, output: Output) -> Result<Tensor, Undecodable> {
    let number = number_of(codes.spec.dtype)?;
    let arithmetic =
        Arithmetic { number, grid: Grid::Span(codes.spec.values().max(1)), scale_use: ScaleUse::Multiply };
    let one = Tensor::inline(Spec::new(Dtype::F32, []), 1f32.to_le_bytes());
    Ok(output.tensor(
        Values { output: output.clone(), arithmetic },
        vec![codes.clone(), one],
        &codes.spec.shape,
        1,
    ))
}

fn number_of(dtype: Dtype) -> Result<Number, Undecodable> {
    let known = BYTE_CODES.iter().find(|(known, _)| *known == dtype);
    known.map(|(_, number)| *number).ok_or(Undecodable::Dtype(dtype))
}
