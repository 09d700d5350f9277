//! Reads the demo's output back from disk, and compares it with the model that went in.

use std::path::Path;

use ckptforge_codec::{mxfp8, quanto};
use ckptforge_df11::Decompress;
use ckptforge_engine::layout::{self, Quantised};
use ckptforge_engine::{Checkpoint, Error, Executor, Notes, Progress, Result, Stage, Tensor};

use super::model;

#[derive(Debug, thiserror::Error)]
#[error("the demo's output is wrong: `{tensor}` {problem}")]
struct Wrong {
    tensor: String,
    problem: &'static str,
}

fn require(holds: bool, tensor: &str, problem: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::check_failed(Wrong { tensor: tensor.into(), problem })) }
}

/// Returns what was found true.
pub fn check(output: &Path) -> Result<Vec<String>> {
    let (mut found, origin) = Checkpoint::open(output)?;
    let (progress, stored) = (Progress::default(), found.tensors.len());
    for (name, tensor) in &found.tensors {
        let recorded = origin.manifest.as_ref().and_then(|manifest| manifest.crc32.get(name));
        require(
            recorded == Some(&Executor::new(&progress).checksum(tensor)?),
            name,
            "differs from its checksum",
        )?;
    }
    Decompress::default().apply(&mut found, &mut Notes::default())?;

    let (source, key_map) = model::generate();
    let weights = layout::recognise(&found.tensors);
    let mut worst = 0f64;
    for (old, new) in &key_map {
        let expected = &source.tensors[old];
        if let Some(weight) = weights.iter().find(|weight| weight.name == *new) {
            let (decoded, budget) = decode(weight, &found)?;
            let error = relative_rms(&decoded, &values(expected)?);
            require(error <= budget, new, "is too far from the source")?;
            worst = worst.max(error);
        } else {
            let actual = found.tensors.get(new).map(Tensor::to_vec).transpose()?;
            require(actual == Some(expected.to_vec()?), new, "is missing, or differs from the source")?;
        }
    }
    Ok(vec![
        format!("{stored} stored tensors match their checksums"),
        format!(
            "{} renamed or compressed tensors equal the source bit for bit",
            key_map.len() - weights.len()
        ),
        format!(
            "{} quantised weights decode to within {:.1}% of the source (relative RMS)",
            weights.len(),
            100.0 * worst
        ),
    ])
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor
        .spec
        .float()
        .map(|float| tensor.to_vec().map(|bytes| float.load(&bytes)))
        .transpose()?
        .unwrap_or_default())
}

/// The values of a weight, and its format's error budget.
fn decode(weight: &Quantised, checkpoint: &Checkpoint) -> Result<(Vec<f32>, f64)> {
    let [codes, scales] = [0, 1].map(|part| &checkpoint.tensors[&weight.parts[part].1]);
    Ok(if *weight.layout == layout::QUANTO {
        (quanto::decode_rows(&codes.to_vec()?, &values(scales)?), quanto::ERROR_BUDGET)
    } else {
        (mxfp8::decode(&codes.to_vec()?, &scales.to_vec()?), mxfp8::ERROR_BUDGET)
    })
}

fn relative_rms(actual: &[f32], expected: &[f32]) -> f64 {
    let error: f64 =
        actual.iter().zip(expected).map(|(actual, expected)| f64::from(actual - expected).powi(2)).sum();
    (error / expected.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>()).sqrt()
}
