//! Any quantised weight as lazy floats.

mod affine;
mod canonical;
mod cast;
mod coded;
mod decoded;
mod error;
mod integer;
mod levels;
mod output;
mod rows;
mod scaled;
mod transposed;
mod view;

use ckptforge_codec::Float;
use ckptforge_engine::{Dtype, RunDiagnostics, Spec, Tensor, limits};

pub use self::canonical::{Canonical, Form, Integers};
pub(crate) use self::coded::read_scales;
pub use self::coded::{Arithmetic, Coded, Grid, Reader};
pub use self::decoded::Decoded;
pub use self::error::Undecodable;
pub use self::output::Output;
use self::rows::number_of;
use self::scaled::Values;
pub(crate) use self::transposed::MAX_MATRIX_VALUES;
pub use self::view::View;
use self::view::times_columns;
use crate::layout::ScaleUse;
use crate::model::Model;
use crate::repack;
use crate::scheme::Element;
use crate::shapes::{Deducer, Shapes};
use crate::weight::Quantized;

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
        match weight.scheme.element {
            Element::Unsigned { .. } if weight.tensors_are_empty() => Err(Undecodable::Empty),
            Element::Unsigned { bits } => {
                affine::decode(weight, bits, output, |values| self.shape_of(name, weight, values))
            }
            _ => weight.canonical(name)?.decode(output),
        }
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

impl Canonical {
    /// Whether the tensors fit each other, so that every value can be decoded.
    pub(crate) fn is_sound(&self) -> bool {
        self.decode(Output { name: "".into(), float: Float::F32, diagnostics: RunDiagnostics::default() })
            .is_ok()
    }

    fn decode(&self, output: Output) -> Result<Decoded, Undecodable> {
        if self.view == View::Transposed {
            repack::check_stack(&self.shape)?;
        }
        // Only a cast looks for the harm that F16's narrow range can do to integers and levels.
        let may_underflow = output.float == Float::F16
            && self.scales.spec.dtype != Dtype::F16
            && !matches!(self.form, Form::Scaled { .. });
        let is_staged =
            may_underflow || self.column_scales.is_some() || matches!(self.view, View::Rotated(_));
        let staged = Output { float: if is_staged { Float::F32 } else { output.float }, ..output.clone() };
        let mut decoded = match &self.form {
            Form::Scaled { arithmetic, global } => {
                scaled::decode(self, *arithmetic, global.as_ref(), staged.clone())
            }
            Form::Integer(integers) => integer::decode(self, integers, staged.clone())?,
            Form::Levels { levels, group, ceilings } => {
                levels::decode(self, levels, ceilings, *group, staged.clone())
            }
        };
        if self.view != View::Plain {
            // A rotation stays within a row, and rotated weights have no finer scales than a row's.
            let turn = if self.view == View::Transposed { self.view } else { View::Plain };
            let direct = transposed::decode(self, staged.clone()).filter(|_| self.view == View::Transposed);
            decoded = Decoded {
                values: direct.unwrap_or_else(|| self.view.apply(&decoded.values)),
                ceilings: turn.apply(&decoded.ceilings),
                coded: None,
                unviewed: Some((self.view, decoded.clone().into())),
                ..decoded
            };
        }
        if let Some(factors) = &self.column_scales {
            let width = self.shape.last().copied().unwrap_or(1);
            limits::ROW_VALUES.check(width).map_err(Undecodable::TooWide)?;
            if self.view == View::Transposed
                || factors.spec.shape != [width]
                || factors.spec.float().is_none()
            {
                return Err(Undecodable::ColumnScales);
            }
            decoded = Decoded {
                values: times_columns(decoded.values, factors, staged.clone()),
                ceilings: times_columns(decoded.ceilings, factors, staged.clone()),
                coded: None,
                unviewed: None,
                ..decoded
            };
        }
        if staged.float != output.float {
            decoded.values = output.cast(&decoded.values);
        }
        Ok(decoded)
    }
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
