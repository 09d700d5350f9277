//! Compares the weights that two models have under one name.

use ckptforge_codec::compare::{Difference, Limit};
use ckptforge_engine::{Executor, Result};
use ckptforge_formats::{Model, Weight};
use rayon::prelude::*;

use crate::sides::{Side, Values};

pub(crate) struct Outcome<'a> {
    pub name: &'a String,
    /// The dtype or format on each side, if they differ.
    pub storage: Option<[String; 2]>,
    pub finding: Finding,
}

pub(crate) enum Finding {
    Equal,
    Shapes([Vec<usize>; 2]),
    Values {
        difference: Difference,
        /// Whether a cast from one side's dtype to the other's explains it.
        is_cast: bool,
    },
    /// The stored bytes differ, and there are no floats to measure that by.
    Unmeasured(String),
}

pub(crate) fn compare_shared<'a>(a: &'a Model, b: &Model, executor: Executor) -> Result<Vec<Outcome<'a>>> {
    let sides = [Side::new(a, b)?, Side::new(b, a)?];
    let shared: Vec<&String> = a.weights.keys().filter(|name| b.weights.contains_key(*name)).collect();
    executor.progress.expect(shared.iter().map(|name| a.weights[*name].bytes()).sum());
    shared.into_par_iter().with_max_len(4).map(|name| compare_one(name, &sides, executor)).collect()
}

fn compare_one<'a>(name: &'a String, [a, b]: &[Side; 2], executor: Executor) -> Result<Outcome<'a>> {
    let weights = [a, b].map(|side| &side.model.weights[name]);
    let storage = Some(weights.map(describe)).filter(|[a, b]| a != b);
    let outcome = |finding| Ok(Outcome { name, storage: storage.clone(), finding });
    if storage.is_none() && have_same_bytes(weights, executor)? {
        return outcome(Finding::Equal);
    }
    let values = [a, b].map(|side| side.values(name));
    let shape = |at: usize| {
        values[at].as_ref().map_or(weights[at].shape(), |values| &values.floats.spec.shape).to_vec()
    };
    match &values {
        _ if shape(0) != shape(1) => outcome(Finding::Shapes([shape(0), shape(1)])),
        [Ok(a), Ok(b)] => {
            let (difference, is_rounding) = measure(a, b, executor)?;
            let is_cast = is_rounding && storage.is_some();
            // Within one format, other bytes count even if no value is further off than 0 is from -0.
            let is_equal = storage.is_some() && difference.relative_rms() == 0.0;
            outcome(if is_equal { Finding::Equal } else { Finding::Values { difference, is_cast } })
        }
        _ if weights.iter().all(|weight| weight.quantized().is_none()) => {
            outcome(Finding::Unmeasured("they are not floats on both sides".into()))
        }
        [Err(why), _] | [_, Err(why)] => outcome(Finding::Unmeasured(why.to_string())),
    }
}

/// Such as `BF16`, or `fp8-block (F8_E4M3, F32)`.
fn describe(weight: &Weight) -> String {
    let dtypes: Vec<String> = weight.tensors().iter().map(|tensor| tensor.spec.dtype.to_string()).collect();
    let dtypes = dtypes.join(", ");
    weight.layout_name().map_or(dtypes.clone(), |layout| format!("{layout} ({dtypes})"))
}

fn have_same_bytes([a, b]: [&Weight; 2], executor: Executor) -> Result<bool> {
    a.tensors()
        .into_iter()
        .zip(b.tensors())
        .try_fold(true, |is_same, (a, b)| Ok(is_same && executor.are_same(a, b)?))
}

/// The error relative to `a`, or to `b` if only `a` is quantised, and whether it is no more than a cast's rounding.
fn measure(a: &Values, b: &Values, executor: Executor) -> Result<(Difference, bool)> {
    let floats = [a.float(), b.float()];
    let epsilon = floats[0].epsilon().max(floats[1].epsilon());
    let (found, original) = if a.decoded.is_some() && b.decoded.is_none() { (a, b) } else { (b, a) };
    // Counting the values beyond a limit is slow, so a quantised weight gets its format's own.
    let step = found.decoded.as_ref().map_or(epsilon, |decoded| decoded.budget.step);
    let limit = Limit { ceilings: None, step, floor: floats[0].least().max(floats[1].least()), clips: false };
    let blocks = found.differences_from(original, limit, executor)?;
    let difference = blocks.into_iter().fold(Difference::default(), Difference::merge);
    let is_close = found.decoded.is_none() || difference.relative_rms() <= f64::from(epsilon);
    Ok((difference, is_close && difference.strays == 0))
}
