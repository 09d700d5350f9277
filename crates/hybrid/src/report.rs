//! The size and the error of each format in a hybrid.

use std::collections::BTreeMap;
use std::sync::Arc;

use ckptforge_codec::Losses;
use ckptforge_engine::RunDiagnostics;
use ckptforge_formats::conventions::modelopt::NF3;
use ckptforge_formats::{Element, Lossy, Model, Quantized};
use serde::Serialize;

/// Beyond this relative RMS error, a tensor's values are too small for NF3's scales.
const NF3_WARNING: f64 = 0.22;

/// The weights of one format in a hybrid.
#[derive(Default)]
pub struct TierPlan {
    format: &'static str,
    weights: Vec<Arc<str>>,
    /// Those of `weights` that the source had quantised.
    secondhand: Vec<Arc<str>>,
    values: u64,
    bytes: u64,
    /// Whether importance chose their scales.
    has_importance: bool,
}

/// The size and the error of one format in a hybrid.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TierReport {
    /// The layout's name.
    pub format: &'static str,
    /// How many weights have it.
    pub weights: usize,
    /// The bytes of their codes and scales.
    pub bytes: u64,
    /// Scales included.
    pub bits_per_weight: f64,
    /// Over the weights that this run encoded; absent if there were none.
    pub relative_rms: Option<f64>,
    /// The same with each column counted by its importance, if that chose the scales.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weighted_relative_rms: Option<f64>,
    /// Whether that is measured against weights that the source had quantised, and so understates the loss.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub source_is_lossy: bool,
}

/// The quantised weights of `model`, by format.
pub fn tiers(
    model: &Model,
    source: &Lossy,
    has_importance: bool,
    diagnostics: &RunDiagnostics,
) -> Vec<TierPlan> {
    let mut tiers: BTreeMap<&str, TierPlan> = BTreeMap::new();
    for (name, weight) in &model.weights {
        let Some(format) = weight.layout_name() else { continue };
        let is_searched = |weight: &Quantized| weight.scheme.element != Element::Byte;
        let has_importance = has_importance && weight.quantized().is_some_and(is_searched);
        let tier = tiers.entry(format).or_insert(TierPlan { format, has_importance, ..TierPlan::default() });
        tier.values += weight.shape().iter().product::<usize>() as u64;
        tier.bytes += weight.bytes();
        let name = diagnostics.shared_name(name);
        if source.includes(&name) {
            tier.secondhand.push(name.clone());
        }
        tier.weights.push(name);
    }
    tiers.into_values().collect()
}

impl TierPlan {
    /// Sums what the run has measured, and warns of the weights whose error is too large.
    pub fn report(&self, diagnostics: &RunDiagnostics) -> TierReport {
        let mut total: Option<Losses> = None;
        for weight in &self.weights {
            let Some(loss) = diagnostics.measured(weight) else { continue };
            *total.get_or_insert_default() += loss;
            if self.format == NF3.name && loss.weighted.relative_rms() > NF3_WARNING {
                diagnostics.add(
                    &format!("the relative RMS error of {} passes {NF3_WARNING} in", self.format),
                    weight,
                );
            }
        }
        TierReport {
            format: self.format,
            weights: self.weights.len(),
            bytes: self.bytes,
            bits_per_weight: 8.0 * self.bytes as f64 / self.values as f64,
            source_is_lossy: self.secondhand.iter().any(|weight| diagnostics.measured(weight).is_some()),
            relative_rms: total.map(|total| total.plain.relative_rms()),
            weighted_relative_rms: total
                .filter(|_| self.has_importance)
                .map(|total| total.weighted.relative_rms()),
        }
    }
}
