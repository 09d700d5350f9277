//! `gpu-check`: every kernel against the CPU, and then against the clock.

mod compare;
mod data;
mod df11;
mod scaled;
mod speed;

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{Progress, Result};
use serde::Serialize;

pub use self::speed::KernelSpeed;
use crate::df11::Df11Kernel;
use crate::lane::{Lane, Step};
use crate::verify::Gpu;

/// The result of [`Gpu::check`].
#[derive(Clone, Debug, Default, Serialize)]
pub struct GpuCheck {
    pub device: String,
    pub checks: Vec<KernelCheck>,
    /// Empty unless timings were asked for, and every check passed.
    pub speeds: Vec<KernelSpeed>,
    /// How many times as fast as dfloat11's kernel ours decodes.
    pub df11_speedup: Option<f64>,
    /// The device passed if there is nothing here.
    #[serde(skip)]
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

/// One job, such as encoding a format, compared with the CPU.
#[derive(Clone, Debug, Default, Serialize)]
pub struct KernelCheck {
    pub name: String,
    /// The kernels that it launched.
    pub kernels: BTreeSet<String>,
    pub cases: usize,
    /// The cases in which the device's result was not the CPU's.
    pub failed: Vec<String>,
}

struct Suite<'a> {
    lane: &'a mut Lane,
    progress: &'a Progress,
    df11_kernels: Vec<Df11Kernel>,
    checks: BTreeMap<String, KernelCheck>,
    /// While this is `Some`, cases are timed too.
    speeds: Option<Vec<KernelSpeed>>,
}

impl Suite<'_> {
    /// Runs one case of the check `name`. `agrees` says whether the device's result is the CPU's.
    fn case(
        &mut self,
        name: &str,
        case: String,
        agrees: impl FnOnce(&mut Lane) -> Result<bool>,
    ) -> Result<()> {
        self.progress.check()?;
        self.lane.release()?;
        let is_right = agrees(self.lane)?;
        let check = self.checks.entry(name.into()).or_default();
        (check.name, check.cases) = (name.into(), check.cases + 1);
        check.kernels.extend(self.lane.steps.iter().filter_map(Step::describe).map(|(kernel, _)| kernel));
        check.failed.extend((!is_right).then_some(case));
        if let Some(speeds) = &mut self.speeds {
            speeds.extend(speed::measure(self.lane, name)?);
        }
        Ok(())
    }

    fn problems(&self) -> Vec<String> {
        let problem = |KernelCheck { name, cases, failed, .. }: &KernelCheck| {
            let first = failed.first()?;
            Some(format!(
                "{name} differs from the CPU in {} of {cases} cases, first in: {first}",
                failed.len()
            ))
        };
        self.checks.values().filter_map(problem).collect()
    }
}

impl Gpu {
    /// Compares every kernel with the CPU on edge cases and random data. If `is_timed`, and all agree,
    /// compares and times them on a large tensor too.
    pub fn check(&self, is_timed: bool, progress: &Progress) -> Result<GpuCheck> {
        self.on_lane(|lane| {
            let df11_kernels = self.df11_kernels();
            let mut suite = Suite { lane, progress, df11_kernels, checks: BTreeMap::new(), speeds: None };
            let mut report = GpuCheck { device: self.name().into(), ..GpuCheck::default() };
            suite.scaled_edges()?;
            suite.grouped_edges()?;
            suite.decode_edges()?;
            suite.compare_edges()?;
            suite.df11_edges()?;
            if is_timed && suite.problems().is_empty() {
                suite.time(&mut report)?;
            }
            report.problems = suite.problems();
            report.checks = suite.checks.into_values().collect();
            Ok(report)
        })
    }
}
