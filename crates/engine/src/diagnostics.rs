//! Warnings and measurements that arise while the data streams.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ckptforge_codec::Losses;
use ckptforge_codec::ruin::{Ruin, RuinCheck};
use ckptforge_store::some_of;

use crate::names;

#[derive(Default)]
struct Findings {
    /// The names that each warning is about.
    warnings: BTreeMap<String, BTreeSet<String>>,
    /// The evidence of ruined values, by the weight's name and the command that converts it.
    ruin_checks: BTreeMap<(Arc<str>, &'static str), RuinCheck>,
    /// The loss of each weight that was measured, or is to be.
    losses: BTreeMap<Arc<str>, Option<Losses>>,
    /// The findings of each part of the output, by its name.
    parts: Vec<(String, RunDiagnostics)>,
}

#[derive(Default)]
struct Shared {
    findings: Mutex<Findings>,
    /// Every block asks this, so it is outside the lock.
    is_measuring: AtomicBool,
}

/// Collects findings from every thread of a run. Clones share them.
#[derive(Clone, Default)]
pub struct RunDiagnostics(Arc<Shared>);

impl RunDiagnostics {
    fn findings(&self) -> MutexGuard<'_, Findings> {
        self.0.findings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Findings of their own for the part `name` of the output. Its warnings come with these, after its name.
    pub(crate) fn for_part(&self, name: &str) -> RunDiagnostics {
        let part = RunDiagnostics::default();
        self.findings().parts.push((name.into(), part.clone()));
        part
    }

    /// Adds `name` to the list that follows `warning`. Adding it twice is harmless.
    pub fn add(&self, warning: &str, name: &str) {
        self.findings().warnings.entry(warning.into()).or_default().insert(name.into());
    }

    /// Adds the evidence from one block of the weight `name`, which `command` converts.
    /// The weight has so many `values` in all.
    pub fn add_ruin_check(&self, name: &Arc<str>, command: &'static str, values: u64, check: RuinCheck) {
        // A small weight is one block, and if that is sound it needs no lock.
        if check.trusts_all(values) {
            return;
        }
        let key = (name.clone(), command);
        let checks = &mut self.findings().ruin_checks;
        let mut total = checks.remove(&key).unwrap_or_default();
        total += check;
        // A sound weight is forgotten once it is finished, so that memory does not grow with their number.
        if !total.trusts_all(values) {
            checks.insert(key, total);
        }
    }

    /// Returns the warnings so far, and forgets them.
    pub fn take(&self) -> Vec<String> {
        let checks = std::mem::take(&mut self.findings().ruin_checks);
        for ((name, command), check) in checks {
            let what = match check.ruin() {
                None => continue,
                Some(Ruin::Overflow) => "a finite value now decodes to infinity".into(),
                Some(Ruin::FlushedToZero) => "every value is now zero, being too small for the format".into(),
                Some(Ruin::BeyondBudget { budget, .. }) => {
                    format!("the error is beyond the {} budget", budget.name)
                }
            };
            self.add(&format!("{command} has ruined tensors, in which {what}"), &name);
        }
        let warnings = std::mem::take(&mut self.findings().warnings);
        let line = |(warning, names)| format!("{warning}: {}", some_of(&names::fold(names)));
        let mut lines: Vec<String> = warnings.iter().map(line).collect();
        for (name, part) in &self.findings().parts {
            lines.extend(part.take().iter().map(|warning| format!("{name}: {warning}")));
        }
        lines
    }

    /// Asks encoders to measure their loss, which costs time.
    pub fn start_measuring(&self) {
        self.0.is_measuring.store(true, Relaxed);
    }

    pub fn is_measuring(&self) -> bool {
        self.0.is_measuring.load(Relaxed)
    }

    /// Makes room for the losses of `weights`. A map that is built at once takes half the memory of one that is filled.
    pub fn expect_losses(&self, weights: &[Arc<str>]) {
        let losses = &mut self.findings().losses;
        let unknown = weights.iter().filter(|weight| !losses.contains_key(*weight));
        let mut room = unknown.map(|weight| (weight.clone(), None)).collect();
        losses.append(&mut room);
    }

    /// The name `weight`, in the memory that its encoder has it in, if it is to be measured.
    pub fn shared_name(&self, weight: &str) -> Arc<str> {
        self.findings().losses.get_key_value(weight).map_or_else(|| weight.into(), |(name, _)| name.clone())
    }

    /// Adds the loss of one block of `weight`.
    pub fn measure(&self, weight: &Arc<str>, loss: Losses) {
        *self.findings().losses.entry(weight.clone()).or_default().get_or_insert_default() += loss;
    }

    /// What [`RunDiagnostics::measure`] has summed for `weight`.
    pub fn measured(&self, weight: &str) -> Option<Losses> {
        self.findings().losses.get(weight).copied().flatten()
    }
}
