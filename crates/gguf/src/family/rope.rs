//! Llama 3's rope scaling, which a GGUF holds as a tensor with a divisor for each frequency.

use std::f64::consts::TAU;

use ckptforge_codec::Float;
use ckptforge_engine::{Dtype, Result, Spec, Tensor, limits};
use serde_json::{Value, json};

use super::error::FamilyError;
use super::scope::Scope;

pub const TENSOR: &str = "rope_freqs.weight";

/// How far two divisors may differ, as a share of their size. Writers compute them in different precisions.
const TOLERANCE: f32 = 1e-4;

/// The rope before any scaling.
#[derive(Clone, Copy)]
struct Rope {
    theta: f64,
    head_size: usize,
}

#[derive(Clone, Copy)]
struct Scaling {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_context: f64,
}

fn positive(scope: &Scope, formula: &str) -> Result<f64, FamilyError> {
    scope.read(formula, "a number above 0", |value| value.as_f64().filter(|number| *number > 0.0))
}

impl Rope {
    fn of(scope: &Scope) -> Result<Rope, FamilyError> {
        let is_usable = |size: &usize| *size > 1 && limits::ROW_VALUES.check(*size).is_ok();
        let head_size = scope.read("head_size", "from 2 to 2^20", |value| {
            usize::try_from(value.as_u64()?).ok().filter(is_usable)
        })?;
        Ok(Rope { theta: positive(scope, "rope_theta")?, head_size })
    }

    /// The arithmetic here and in `divisors` rounds where PyTorch's does, so that the bytes equal the converter's.
    fn wavelengths(self) -> impl Iterator<Item = f32> {
        (0..self.head_size).step_by(2).map(move |index| {
            let exponent = index as f32 / self.head_size as f32;
            let frequency = (self.theta.powf(exponent.into()) as f32).recip();
            frequency.recip() * TAU as f32
        })
    }

    fn divisors(self, scaling: Scaling) -> Vec<f32> {
        let Scaling { factor, low_freq_factor, high_freq_factor, original_context } = scaling;
        let divisor = |wavelength: f32| {
            if wavelength < (original_context / high_freq_factor) as f32 {
                return 1.0;
            }
            if wavelength > (original_context / low_freq_factor) as f32 {
                return factor as f32;
            }
            let turns = wavelength.recip() * original_context as f32;
            let smooth = (turns - low_freq_factor as f32) / (high_freq_factor - low_freq_factor) as f32;
            ((1.0 - smooth) / factor as f32 + smooth).recip()
        };
        self.wavelengths().map(divisor).collect()
    }

    /// The scaling that the first and last of the `divisors` between 1 and `factor` imply.
    ///
    /// Between those ends, the smoothing is linear in the frequency. A line has two parameters and the config three,
    /// so the low factor is taken to be 1, as in every release.
    fn solve(self, divisors: &[f32], factor: f64) -> Option<Scaling> {
        let between = self.wavelengths().zip(divisors).filter(|(_, divisor)| {
            **divisor > 1.0 + TOLERANCE && **divisor < factor as f32 * (1.0 - TOLERANCE)
        });
        let mut points = between.map(|(wavelength, divisor)| {
            let smooth = (factor / f64::from(*divisor) - 1.0) / (factor - 1.0);
            (f64::from(wavelength).recip(), smooth)
        });
        let (first_frequency, first_smooth) = points.next()?;
        let (last_frequency, last_smooth) = points.last()?;
        let slope = (first_smooth - last_smooth) / (first_frequency - last_frequency);
        let offset = slope * last_frequency - last_smooth;
        Some(Scaling {
            factor,
            low_freq_factor: 1.0,
            high_freq_factor: ((1.0 + offset.recip()) * 1e3).round() / 1e3,
            original_context: (slope / offset).round(),
        })
    }
}

/// The divisors that the config calls for, if its rope is Llama 3's.
fn divisors(scope: &Scope) -> Result<Option<Vec<f32>>, FamilyError> {
    if !scope.holds("rope_type == 'llama3'")? {
        return Ok(None);
    }
    let scaling = Scaling {
        factor: positive(scope, "rope.factor")?,
        low_freq_factor: positive(scope, "rope.low_freq_factor")?,
        high_freq_factor: positive(scope, "rope.high_freq_factor")?,
        original_context: positive(scope, "original_context")?,
    };
    Ok(Some(Rope::of(scope)?.divisors(scaling)))
}

pub fn tensor(scope: &Scope) -> Result<Option<Tensor>, FamilyError> {
    let inline =
        |values: Vec<f32>| Tensor::inline(Spec::new(Dtype::F32, [values.len()]), Float::F32.store(&values));
    Ok(divisors(scope)?.map(inline))
}

/// The values of a GGUF's tensor of divisors.
pub fn read(tensor: &Tensor, scope: &Scope) -> Result<Vec<f32>> {
    let has_its_shape = tensor.spec.shape == [Rope::of(scope)?.head_size.div_ceil(2)];
    let float = tensor.spec.float().filter(|_| has_its_shape).ok_or_else(|| FamilyError::Dtype {
        name: TENSOR.into(),
        spec: tensor.spec.clone(),
        wanted: "a float for each pair of a head's rows",
    })?;
    Ok(float.load(&tensor.prepared()?.to_vec()?))
}

fn are_close(ours: &[f32], theirs: &[f32]) -> bool {
    ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() <= TOLERANCE * ours.abs())
}

/// The `rope_scaling` of a config that gives the `stored` divisors.
pub fn fit(stored: &[f32], scope: &Scope) -> Result<Value, FamilyError> {
    let rope = Rope::of(scope)?;
    let factor = stored.last().copied().map_or(1.0, f64::from);
    let released = Scaling { factor, low_freq_factor: 1.0, high_freq_factor: 4.0, original_context: 8192.0 };
    let mut candidates = [released].into_iter().chain(rope.solve(stored, factor));
    let scaling = candidates.find(|scaling| are_close(&rope.divisors(*scaling), stored));
    let scaling = scaling.ok_or(FamilyError::RopeNotFitted)?;
    Ok(json!({
        "rope_type": "llama3",
        "factor": scaling.factor,
        "low_freq_factor": scaling.low_freq_factor,
        "high_freq_factor": scaling.high_freq_factor,
        "original_max_position_embeddings": scaling.original_context as u64,
    }))
}

/// Fails unless the config gives the `stored` divisors, or none if none are stored.
pub fn check(stored: Option<&[f32]>, scope: &Scope) -> Result<(), FamilyError> {
    match (divisors(scope)?, stored) {
        (None, None) => Ok(()),
        (Some(computed), Some(stored)) if are_close(&computed, stored) => Ok(()),
        _ => Err(FamilyError::RopeDisagrees),
    }
}
