//! Compares an output's values with the original's, weight by weight.

use std::collections::BTreeMap;
use std::ops::Range;

use ckptforge_codec::compare::{Budget, Difference, Limit, compare as compare_values, compare_coded};
use ckptforge_codec::decode::Coded;
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::layout::{self, COMFY_MARKER, Quantised};
use ckptforge_engine::{Checkpoint, ErrorKind, Executor, Result, RunDiagnostics, Tensor, some_of};
use ckptforge_quant::{Decoded, Decoder};
use rayon::prelude::*;
use serde::Serialize;

use super::Verification;
use super::device::Cuda;
use super::original::Expected;
use super::structure::{about, compare_lists};

/// How far one tensor is from its original.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Measured {
    /// For a quantised weight, the name that it has unquantised.
    pub name: String,
    /// Its layout, or its dtype.
    pub format: String,
    /// The RMS of the error over the RMS of the original. In JSON, `null` if that is infinite.
    pub relative_rms: f64,
    /// The largest error of one value.
    pub largest_error: f32,
    /// How many values were clipped, since their scale could not reach them.
    pub saturated: u64,
    /// How many values are further off than rounding and clipping explain.
    pub strays: u64,
    /// The name of the budget, or `--max-error`.
    pub budget: &'static str,
    /// The most relative RMS that it allows.
    pub limit: f64,
    /// Whether the tensor is within it.
    pub ok: bool,
}

/// One side of the comparison.
struct Side<'a> {
    checkpoint: &'a Checkpoint,
    weights: BTreeMap<&'a str, &'a Quantised>,
    decoder: Decoder<'a>,
}

impl<'a> Side<'a> {
    fn new(checkpoint: &'a Checkpoint, weights: &'a [Quantised], other: &Checkpoint) -> Side<'a> {
        let is_packed = weights.iter().any(|weight| *weight.layout == layout::QUANTO_PACKED);
        let shapes = if is_packed { layout::logical_shapes(&other.tensors) } else { BTreeMap::new() };
        let decoder = Decoder::new(checkpoint, weights, shapes, RunDiagnostics::default());
        Side {
            checkpoint,
            weights: weights.iter().map(|weight| (weight.name.as_str(), weight)).collect(),
            decoder,
        }
    }

    /// The tensors that store `name`.
    fn stored(&self, name: &str) -> Vec<&'a Tensor> {
        let tensors = &self.checkpoint.tensors;
        self.weights.get(name).map_or_else(
            || vec![&tensors[name]],
            |weight| weight.tensor_names().map(|part| &tensors[&part]).collect(),
        )
    }

    fn format(&self, name: &str) -> String {
        self.weights.get(name).map_or_else(
            || self.checkpoint.tensors[name].spec.dtype.to_string(),
            |weight| weight.layout.name.into(),
        )
    }

    /// The values as floats, and if they are decoded, what to judge them by.
    fn floats(&self, name: &str) -> Result<(Tensor, Option<Decoded>), String> {
        match self.weights.get(name) {
            Some(weight) => {
                self.decoder.decode(weight, Float::F32).map(|decoded| (decoded.values.clone(), Some(decoded)))
            }
            None => Ok((
                ckptforge_quant::as_floats(name, &self.checkpoint.tensors[name])
                    .ok_or("its dtype differs from the source's")?,
                None,
            )),
        }
    }
}

enum Verdict {
    Same,
    Wrong(String),
    Lossy(Measured),
}

struct Comparison<'a> {
    found: Side<'a>,
    original: Side<'a>,
    casts: &'a [Float],
    max_error: Option<f64>,
    cuda: Option<&'a Cuda>,
    executor: Executor<'a>,
}

pub(super) fn compare(
    output: &Checkpoint,
    expected: &Expected,
    max_error: Option<f64>,
    cuda: Option<&Cuda>,
    executor: Executor,
    verification: &mut Verification,
) -> Result<()> {
    let [found_weights, original_weights] =
        [output, &expected.original].map(|side| layout::recognise(&side.tensors));
    let (found, original) = (
        Side::new(output, &found_weights, &expected.original),
        Side::new(&expected.original, &original_weights, output),
    );
    let comparison = Comparison { found, original, casts: &expected.casts, max_error, cuda, executor };

    let [mut found, mut wanted] =
        [output, &expected.original].map(|side| layout::logical_shapes(&side.tensors));
    [&mut found, &mut wanted]
        .into_iter()
        .for_each(|names| names.retain(|name, _| !name.ends_with(COMFY_MARKER)));
    let mut problems =
        expected.unplanned.clone().unwrap_or_else(|| compare_lists(&found, &wanted, |_, _| true));
    executor.progress.expect(expected.original.bytes());
    let judge = |name: &String| match wanted.contains_key(name).then(|| comparison.judge(name)) {
        Some(Err(error)) if error.kind() < ErrorKind::Io => Ok(Verdict::Wrong(error.to_string())),
        verdict => verdict.unwrap_or(Ok(Verdict::Wrong("the source has no tensor to compare with".into()))),
    };
    let is_reported = |name: &String| !wanted.contains_key(name) && !problems.is_empty();
    let names: Vec<&String> = found.keys().filter(|name| !is_reported(name)).collect();
    let verdicts: Vec<Verdict> =
        names.par_iter().with_max_len(4).map(|name| judge(name)).collect::<Result<_>>()?;

    let (mut same, mut wrong) = (0, BTreeMap::<String, Vec<&String>>::new());
    for (name, verdict) in names.into_iter().zip(verdicts) {
        match verdict {
            Verdict::Same => same += 1,
            Verdict::Wrong(why) => wrong.entry(why).or_default().push(name),
            Verdict::Lossy(measured) => verification.lossy.push(measured),
        }
    }
    problems.extend(wrong.into_iter().filter_map(|(why, names)| about(&why, names)));
    verification
        .conclude(format!("{same} tensors equal the source's bit for bit, and none is missing"), problems);
    verification.lossy.sort_by(|a, b| a.ok.cmp(&b.ok).then(b.relative_rms.total_cmp(&a.relative_rms)));
    conclude_lossy(verification);
    Ok(())
}

fn conclude_lossy(verification: &mut Verification) {
    let mut by_format: BTreeMap<(&str, &str), Vec<&Measured>> = BTreeMap::new();
    verification.lossy.iter().for_each(|measured| {
        by_format.entry((&measured.format, measured.budget)).or_default().push(measured)
    });
    let describe = |measured: &&Measured| {
        format!(
            "{} (relative RMS {:.4}, {} stray values)",
            measured.name, measured.relative_rms, measured.strays
        )
    };
    let conclusion = |((format, budget), tensors): (&(&str, &str), &Vec<&Measured>)| {
        let (limit, failed) = (
            tensors[0].limit,
            tensors.iter().filter(|measured| !measured.ok).map(describe).collect::<Vec<_>>(),
        );
        let (worst, saturated) =
            (tensors[0].relative_rms, tensors.iter().map(|measured| measured.saturated).sum::<u64>());
        let largest = tensors.iter().map(|measured| measured.largest_error).fold(0.0, f32::max);
        let figures = format!(
            "relative RMS at most {worst:.4} of {limit:.4}, largest error {largest:.3e}, {saturated} values saturated"
        );
        let problem = (!failed.is_empty()).then(|| {
            format!("{format} tensors are beyond the {budget} budget of {limit:.4}: {}", some_of(&failed))
        });
        (
            format!("{} {format} tensors are within the {budget} budget: {figures}", tensors.len()),
            Vec::from_iter(problem),
        )
    };
    for (claim, problems) in by_format.iter().map(conclusion).collect::<Vec<_>>() {
        verification.conclude(claim, problems);
    }
}

impl Comparison<'_> {
    fn judge(&self, name: &str) -> Result<Verdict> {
        let (found, original) = (self.found.stored(name), self.original.stored(name));
        let is_quantised = self.found.weights.contains_key(name);
        if found.iter().map(|tensor| &tensor.spec).eq(original.iter().map(|tensor| &tensor.spec)) {
            let is_same = found
                .iter()
                .zip(&original)
                .try_fold(true, |all, (a, b)| Ok::<_, ckptforge_engine::Error>(all && self.is_same(a, b)?))?;
            // Only casts there and back, or quantising anew, may change values and keep their form.
            let may_differ = if is_quantised {
                self.max_error.is_some()
            } else {
                self.casts.len() > 1 && found[0].spec.float().is_some()
            };
            match (is_same, may_differ) {
                (true, _) => return Ok(Verdict::Same),
                (false, false) => {
                    return Ok(Verdict::Wrong(
                        "tensors that should be the source's bit for bit are not".into(),
                    ));
                }
                (false, true) => {}
            }
        }
        match (self.found.floats(name), self.original.floats(name)) {
            (Ok((found, _)), Ok((original, _))) if found.spec.shape != original.spec.shape => {
                Ok(Verdict::Wrong("tensors have another shape than the source's".into()))
            }
            (Ok((found, decoded)), Ok((original, original_decoded))) => {
                self.measure(name, &found, decoded, &original, original_decoded).map(Verdict::Lossy)
            }
            (Err(why), _) | (_, Err(why)) => {
                Ok(Verdict::Wrong(format!("a tensor cannot be compared, since {why}")))
            }
        }
    }

    fn is_same(&self, found: &Tensor, original: &Tensor) -> Result<bool> {
        [found, original].into_iter().try_for_each(|tensor| self.executor.prepare(tensor))?;
        if let Some(cuda) = self.cuda {
            return Ok(cuda.gpu.mismatches(found, original, self.executor)?.count == 0);
        }
        // Large, since a read of DF11 decodes more than it is asked for at both ends.
        let executor = Executor { block_bytes: 4 * self.executor.block_bytes, ..self.executor };
        let blocks = executor.survey(found.spec.bytes(), 1, |bytes| {
            Ok(*found.read(bytes.clone())? == *original.read(bytes)?)
        })?;
        Ok(!blocks.contains(&false))
    }

    fn measure(
        &self,
        name: &str,
        found: &Tensor,
        decoded: Option<Decoded>,
        original: &Tensor,
        original_decoded: Option<Decoded>,
    ) -> Result<Measured> {
        let [found_float, original_float] =
            [found, original].map(|tensor| tensor.spec.float().unwrap_or(Float::F32));
        // A cast on the way adds its own loss, also before a quantisation.
        let floats = || self.casts.iter().copied().chain(decoded.is_none().then_some(found_float));
        let cast_floor = floats().map(Float::least).fold(0.0, f32::max);
        let coarsest = floats().max_by(|a, b| a.epsilon().total_cmp(&b.epsilon())).unwrap_or(found_float);
        let (budget, floor, clips) =
            decoded.as_ref().map_or((Budget::of_float(coarsest), 0.0, false), |decoded| {
                (decoded.budget, decoded.floor, decoded.clips)
            });

        let ceilings = decoded.as_ref().map(|decoded| &decoded.ceilings);
        [found, original].into_iter().chain(ceilings).try_for_each(|tensor| self.executor.prepare(tensor))?;
        let read = |tensor: &Tensor, values: &Range<u64>| {
            let size = tensor.spec.dtype.bitsize() as u64 / 8;
            tensor.read(values.start * size..values.end * size)
        };
        let limit = Limit { ceilings: None, step: budget.step, floor: floor + cast_floor, clips };
        let (count, value_bytes) = (found.spec.values(), original_float.size() as u64);
        let blocks = if let Some(cuda) = self.cuda {
            let found = cuda.operand(name, self.found.stored(name)[0], found, decoded.as_ref())?;
            let original =
                cuda.operand(name, self.original.stored(name)[0], original, original_decoded.as_ref())?;
            cuda.gpu.differences([&found, &original], count, value_bytes, limit, self.executor)?
        } else if let Some(parts) = decoded.as_ref().and_then(|decoded| decoded.parts.as_ref()) {
            self.executor.survey(count, value_bytes, |values| {
                let (packed, runs) = (parts.read_codes(values.clone())?, parts.runs(values.clone())?);
                let coded = Coded { number: parts.number, packed: &packed, runs: &runs };
                Ok(compare_coded(Isa::current(), coded, (original_float, &read(original, &values)?), limit))
            })?
        } else {
            self.executor.survey(count, value_bytes, |values| {
                let ceilings = ceilings.map(|ceilings| read(ceilings, &values)).transpose()?;
                Ok(compare_values(
                    Isa::current(),
                    (found_float, &read(found, &values)?),
                    (original_float, &read(original, &values)?),
                    Limit { ceilings: ceilings.as_deref(), ..limit },
                ))
            })?
        };
        let difference = blocks.into_iter().fold(Difference::default(), Difference::merge);

        let (relative_rms, Difference { largest_error, saturated, strays, .. }) =
            (difference.relative_rms(), difference);
        // For a float, each value's own limit says all; one that underflows can have any relative error.
        let is_within_budget = strays == 0 && (decoded.is_none() || relative_rms <= budget.relative_rms);
        let (budget, limit, ok) =
            self.max_error.map_or((budget.name, budget.relative_rms, is_within_budget), |limit| {
                ("--max-error", limit, relative_rms <= limit)
            });
        Ok(Measured {
            name: name.into(),
            format: self.found.format(name),
            relative_rms,
            largest_error,
            saturated,
            strays,
            budget,
            limit,
            ok,
        })
    }
}
