//! Compares one weight's values with its original's.

use std::collections::BTreeSet;

use ckptforge_codec::compare::{Budget, Difference, Limit, Precision};
use ckptforge_engine::{ErrorKind, Executor, Result, Tensor};
use ckptforge_formats::Weight;
use ckptforge_formats::imatrix::Statistics;
use ckptforge_formats::stacks::{Stack, stack};
use ckptforge_quant::precision_of;
use rayon::prelude::*;

use super::data::Groups;
use super::device::Cuda;
use super::findings::Measured;
use crate::sides::{Side, Values};

pub(super) enum Verdict {
    Same,
    Wrong(String),
    Lossy(Measured),
}

/// Sorted by name.
pub(super) type Verdicts<'a> = Vec<(&'a String, Verdict)>;

impl Verdict {
    pub fn is_ok(&self) -> bool {
        matches!(self, Verdict::Same | Verdict::Lossy(Measured { ok: true, .. }))
    }
}

/// The error that a tensor's format allows it.
pub(super) struct Allowance {
    pub name: &'static str,
    pub relative_rms: f64,
    /// For a float, each value's own limit says all; one that underflows can have any relative error.
    pub is_for_float: bool,
}

impl Allowance {
    /// Judges the tensor `name` by this allowance, or by `max_error` if the user gave that.
    pub fn judge(
        self,
        name: &str,
        format: String,
        shape: &[usize],
        difference: Difference,
        max_error: Option<f64>,
    ) -> Measured {
        let relative_rms = difference.relative_rms();
        let Difference { largest_error, saturated, strays, .. } = difference;
        let is_within = strays == 0 && (self.is_for_float || relative_rms <= self.relative_rms);
        let (budget, limit, ok) = match max_error {
            Some(limit) => ("--max-error", limit, relative_rms <= limit),
            None => (self.name, self.relative_rms, is_within),
        };
        Measured {
            name: name.into(),
            format,
            relative_rms,
            weighted_relative_rms: None,
            largest_error,
            values: shape.iter().product::<usize>() as u64,
            saturated,
            strays,
            budget,
            limit,
            ok,
        }
    }
}

/// What importance means for a comparison.
#[derive(Default)]
pub(super) struct Weighting {
    /// Whether it chose the output's scales.
    pub chose_scales: bool,
    /// What to weigh errors by.
    pub statistics: Vec<Statistics>,
}

pub(super) struct Comparison<'a> {
    pub found: Side<'a>,
    pub original: Side<'a>,
    /// The types that the recipe casts to, in turn.
    pub casts: &'a [Precision],
    /// Whether a weight that is quantised on both sides must have the same numbers.
    pub keeps_numbers: bool,
    /// The weights to which another tool added an adapter. It rounds in its own way, which `max_error` allows for.
    pub merged_elsewhere: &'a BTreeSet<String>,
    pub weighting: &'a Weighting,
    pub max_error: Option<f64>,
    /// The DF11 groups of `found`.
    pub groups: &'a Groups,
    pub cuda: Option<&'a Cuda>,
    pub executor: Executor<'a>,
}

impl Comparison<'_> {
    /// Both sides must have all of `names`.
    pub fn judge_all<'n>(&self, names: Vec<&'n String>) -> Result<Verdicts<'n>> {
        self.executor
            .progress
            .expect(names.iter().map(|name| self.original.model.weights[*name].bytes()).sum());
        // The list is filled in place, since collecting results that may fail would hold them twice. A weight
        // counts as wrong until it is judged.
        let unjudged = |name| (name, Verdict::Wrong(String::new()));
        let mut verdicts = Verdicts::from_iter(names.into_iter().map(unjudged));
        verdicts.par_iter_mut().with_max_len(4).try_for_each(|(name, verdict)| -> Result<()> {
            *verdict = match self.judge(name) {
                Err(error) if error.kind() < ErrorKind::Io => Verdict::Wrong(error.to_string()),
                verdict => verdict?,
            };
            Ok(())
        })?;
        Ok(verdicts)
    }

    fn judge(&self, name: &str) -> Result<Verdict> {
        self.groups.check_around(name);
        let weight = &self.found.model.weights[name];
        let found = weight.tensors();
        let source = &self.original.model.weights[name];
        let original = source.tensors();
        // Another layout may have the same tensors in another order.
        let is_reordered = weight.layout_name() != source.layout_name()
            && [weight, source]
                .iter()
                .filter_map(|weight| weight.quantized())
                .any(|weight| weight.unpacker.is_some());
        if !is_reordered
            && found.iter().map(|tensor| &tensor.spec).eq(original.iter().map(|tensor| &tensor.spec))
        {
            if self.are_same(&found, &original)? {
                return Ok(Verdict::Same);
            }
            // Only casts there and back, or quantising anew, may change values and keep their form.
            let may_differ = match weight {
                Weight::Quantized(_) => {
                    self.max_error.is_some()
                        || (self.keeps_numbers && weight.layout_name() != source.layout_name())
                }
                _ if self.merged_elsewhere.contains(name) && self.max_error.is_some() => true,
                _ if self.merged_elsewhere.contains(name) => {
                    let why = "merged tensors differ from ckptforge's own merge; allow for another tool's rounding with --max-error";
                    return Ok(Verdict::Wrong(why.into()));
                }
                _ => self.casts.len() > 1 && precision_of(found[0].spec.dtype).is_some(),
            };
            if !may_differ {
                return Ok(Verdict::Wrong("tensors that should be the source's bit for bit are not".into()));
            }
        }
        match (self.found.values(name), self.original.values(name)) {
            (Ok(found), Ok(original)) if found.floats.spec.shape != original.floats.spec.shape => {
                Ok(Verdict::Wrong("tensors have another shape than the source's".into()))
            }
            (Ok(found), Ok(original)) => {
                let format = weight.layout_name().map_or(found.stored.spec.dtype.to_string(), str::to_owned);
                self.measure(name, format, &found, &original).map(Verdict::Lossy)
            }
            (Err(why), _) | (_, Err(why)) => {
                Ok(Verdict::Wrong(format!("a tensor cannot be compared, since {why}")))
            }
        }
    }

    fn are_same(&self, found: &[&Tensor], original: &[&Tensor]) -> Result<bool> {
        // The blocks are large, since a read of DF11 decodes more than it is asked for at both ends.
        let in_large_blocks = Executor { block_bytes: 2 * self.executor.block_bytes, ..self.executor };
        for (found, original) in found.iter().zip(original) {
            let is_same = match self.cuda {
                Some(cuda) => {
                    let found = self.executor.prepare(found)?;
                    let original = self.executor.prepare(original)?;
                    cuda.gpu.mismatches(&found, &original, self.executor)?.count == 0
                }
                None => in_large_blocks.are_same(found, original)?,
            };
            if !is_same {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn measure(&self, name: &str, format: String, found: &Values, original: &Values) -> Result<Measured> {
        let weighted_relative_rms = self.weighted_error(name, found, original)?;
        let is_moved = self.keeps_numbers && found.decoded.is_some() && original.decoded.is_some();
        let unviewed = found.unviewed(original);
        let (found, original) =
            unviewed.as_ref().map_or((found, original), |(found, original)| (found, original));

        // A cast on the way adds its own loss, also before a quantisation.
        let own = precision_of(found.stored.spec.dtype).unwrap_or(Precision::of_float(found.float()));
        let mut precisions = self.casts.to_vec();
        if found.decoded.is_none() {
            precisions.push(own);
        }
        let cast_floor = precisions.iter().map(|precision| precision.least).fold(0.0, f32::max);
        let coarsest =
            precisions.into_iter().max_by(|a, b| a.budget.step.total_cmp(&b.budget.step)).unwrap_or(own);
        let decoded = found.decoded.as_ref();
        let budget = match decoded {
            Some(_) if is_moved => Budget::MOVED,
            Some(decoded) if self.weighting.chose_scales => decoded.budget.with_importance(),
            Some(decoded) => decoded.budget,
            None => coarsest.budget,
        };
        let limit = Limit {
            ceilings: None,
            step: budget.step,
            floor: decoded.map_or(0.0, |decoded| decoded.floor) + cast_floor,
            clips: decoded.is_some_and(|decoded| decoded.clips),
        };

        let difference = self
            .differences(name, found, original, limit)?
            .into_iter()
            .fold(Difference::default(), Difference::merge);
        let allowance = Allowance {
            name: budget.name,
            relative_rms: budget.relative_rms,
            is_for_float: decoded.is_none(),
        };
        let measured = allowance.judge(name, format, &original.floats.spec.shape, difference, self.max_error);
        Ok(Measured { weighted_relative_rms, ..measured })
    }

    fn weighted_error(&self, name: &str, found: &Values, original: &Values) -> Result<Option<f64>> {
        let shape = &original.floats.spec.shape;
        // Such a stack decodes with its columns on another axis than the one that was encoded.
        if matches!(stack(name, shape, &self.original.model.config), Some(Stack::Interleaved)) {
            return Ok(None);
        }
        for statistics in &self.weighting.statistics {
            if let Ok(columns) = statistics.columns(name, shape)? {
                let losses = columns.losses(&found.floats, &original.floats, self.executor)?;
                return Ok(Some(losses.weighted.relative_rms()));
            }
        }
        Ok(None)
    }

    /// The difference in each block of values.
    fn differences(
        &self,
        name: &str,
        found: &Values,
        original: &Values,
        limit: Limit,
    ) -> Result<Vec<Difference>> {
        let executor = self.executor;
        let Some(cuda) = self.cuda else { return found.differences_from(original, limit, executor) };
        let count = found.floats.spec.values();
        let value_bytes = original.float().size() as u64;
        let decoded = found.decoded.as_ref();
        let found_floats = executor.prepare(&found.floats)?;
        let original_floats = executor.prepare(&original.floats)?;
        let ceilings = decoded.map(|decoded| executor.prepare(&decoded.ceilings)).transpose()?;
        let found = cuda.operand(name, &found.stored, &found_floats, ceilings.as_ref(), decoded, executor)?;
        let original = cuda.operand(
            name,
            &original.stored,
            &original_floats,
            None,
            original.decoded.as_ref(),
            executor,
        )?;
        cuda.gpu.differences([&found, &original], count, value_bytes, limit, executor)
    }
}
