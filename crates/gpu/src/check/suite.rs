//! Runs the cases of `gpu-check` and records their results. The other files of this folder add the cases.

use std::collections::BTreeMap;

use ckptforge_engine::{Progress, Result};

use super::outcome::Disagreement;
use super::report::{KernelCheck, KernelSpeed};
use crate::df11::Df11Kernel;
use crate::lane::{Lane, Step, Traffic};

/// Each kernel is timed this many times, and its best time counts.
const ROUNDS: usize = 7;

pub(super) struct Suite<'a> {
    pub lane: &'a mut Lane,
    pub progress: &'a Progress,
    pub df11_kernels: Vec<Df11Kernel>,
    pub checks: BTreeMap<String, KernelCheck>,
    pub current_case: String,
    /// While this is `Some`, cases are timed too.
    pub speeds: Option<Vec<KernelSpeed>>,
}

impl Suite<'_> {
    /// Runs one case of the check `name`. `run` compares the device's result with the CPU's.
    pub fn case(
        &mut self,
        name: &str,
        case: String,
        run: impl FnOnce(&mut Lane) -> Result<Disagreement>,
    ) -> Result<()> {
        self.progress.check()?;
        self.current_case = format!("{name}: {case}");
        self.lane.release()?;
        let disagreement = run(self.lane)?;
        let check = self.checks.entry(name.into()).or_default();
        check.name = name.into();
        check.cases += 1;
        check.kernels.extend(self.lane.steps.iter().filter_map(Step::traffic).map(|traffic| traffic.kernel));
        if let Some(how) = disagreement {
            check.failed.push(format!("{case}: {how}"));
        }
        if let Some(speeds) = &mut self.speeds {
            speeds.extend(measure(self.lane, name)?);
        }
        Ok(())
    }

    /// Describes each check that has a failed case.
    pub fn problems(&self) -> Vec<String> {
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

/// Times the steps that the lane has just run. Returns no speeds if the driver has no clock.
fn measure(lane: &Lane, job: &str) -> Result<Vec<KernelSpeed>> {
    let mut best = vec![f64::INFINITY; lane.steps.len()];
    for _ in 0..ROUNDS {
        let Some(round) = lane.time_steps()? else { return Ok(Vec::new()) };
        for (best, seconds) in best.iter_mut().zip(round) {
            *best = best.min(seconds);
        }
    }
    let mut speeds = Vec::new();
    for (step, seconds) in lane.steps.iter().zip(best) {
        if let Some(Traffic { kernel, bytes }) = step.traffic() {
            let gb_per_second = bytes as f64 / seconds / 1e9;
            speeds.push(KernelSpeed { job: job.into(), kernel, seconds, gb_per_second, share_of_copy: 0.0 });
        }
    }
    Ok(speeds)
}
