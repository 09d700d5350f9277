//! What is learnt about the data while it streams.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ckptforge_store::some_of;
use serde::Serialize;

use crate::names;

#[derive(Default)]
struct Findings {
    warnings: BTreeMap<String, BTreeSet<String>>,
    /// By weight, the sums of its squared errors and of its squared values. Absent unless asked for.
    errors: Option<BTreeMap<String, [f64; 2]>>,
}

/// Shared by all that streams. Saying a thing twice is harmless.
#[derive(Clone, Default)]
pub struct RunDiagnostics(Arc<Mutex<Findings>>);

/// The weights of one format in a hybrid.
#[derive(Default)]
pub struct TierPlan {
    pub format: &'static str,
    pub weights: Vec<String>,
    pub values: u64,
    pub bytes: u64,
    /// The relative RMS beyond which a weight gets a warning.
    pub warn_above: Option<f64>,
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
}

impl RunDiagnostics {
    fn findings(&self) -> MutexGuard<'_, Findings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, remark: &str, name: &str) {
        self.findings().warnings.entry(remark.into()).or_default().insert(name.into());
    }

    pub fn take(&self) -> Vec<String> {
        let diagnostics = std::mem::take(&mut self.findings().warnings);
        diagnostics
            .iter()
            .map(|(remark, names)| format!("{remark}: {}", some_of(&names::fold(names))))
            .collect()
    }

    pub fn start_measuring(&self) {
        self.findings().errors.get_or_insert_default();
    }

    pub fn is_measuring(&self) -> bool {
        self.findings().errors.is_some()
    }

    pub fn measure(&self, weight: &str, [error, size]: [f64; 2]) {
        let mut findings = self.findings();
        let sums = findings.errors.get_or_insert_default().entry(weight.into()).or_default();
        *sums = [sums[0] + error, sums[1] + size];
    }

    /// Also warns of the weights whose error is too large.
    pub fn report(&self, tier: &TierPlan) -> TierReport {
        let relative_rms = |[error, size]: [f64; 2]| if error == 0.0 { 0.0 } else { (error / size).sqrt() };
        let mut total = None;
        for weight in &tier.weights {
            let Some(sums) = self.findings().errors.as_ref().and_then(|errors| errors.get(weight).copied())
            else {
                continue;
            };
            total = Some(total.map_or(sums, |[error, size]: [f64; 2]| [error + sums[0], size + sums[1]]));
            if let Some(limit) = tier.warn_above.filter(|limit| relative_rms(sums) > *limit) {
                self.add(&format!("the relative RMS error of {} passes {limit} in", tier.format), weight);
            }
        }
        let bits_per_weight = 8.0 * tier.bytes as f64 / tier.values as f64;
        TierReport {
            format: tier.format,
            weights: tier.weights.len(),
            bytes: tier.bytes,
            bits_per_weight,
            relative_rms: total.map(relative_rms),
        }
    }
}
