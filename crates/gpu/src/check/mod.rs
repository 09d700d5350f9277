//! `gpu-check` compares every kernel with the CPU, and then times it.

mod compare;
mod data;
mod df11;
mod outcome;
mod report;
mod scaled;
mod speed;
mod suite;

use std::collections::BTreeMap;

use ckptforge_engine::{Error, Progress, Result};

pub use self::report::{GpuCheck, KernelCheck, KernelSpeed};
use self::suite::Suite;
use crate::verify::Gpu;

impl Suite<'_> {
    fn edges(&mut self) -> Result<()> {
        self.scaled_edges()?;
        self.grouped_edges()?;
        self.decode_edges()?;
        self.compare_edges()?;
        self.df11_edges()
    }
}

impl Gpu {
    /// Compares every kernel with the CPU on edge cases and random data. If `is_timed`, compares and times
    /// them on a large tensor too.
    pub fn check(&self, is_timed: bool, progress: &Progress) -> Result<GpuCheck> {
        self.on_lane(|lane| {
            let df11_kernels = self.df11_kernels();
            let mut suite = Suite {
                lane,
                progress,
                df11_kernels,
                checks: BTreeMap::new(),
                current_case: String::new(),
                speeds: None,
            };
            let mut report = GpuCheck { device: self.name().into(), ..GpuCheck::default() };
            match suite.edges().and_then(|()| if is_timed { suite.time(&mut report) } else { Ok(()) }) {
                // After a fault in a kernel, CUDA refuses all further work.
                Err(Error::System(failure)) => {
                    report.device_failure = Some(format!("{failure}; the case was {}", suite.current_case));
                }
                ended => ended?,
            }
            report.problems = suite.problems();
            report.checks = suite.checks.into_values().collect();
            Ok(report)
        })
    }
}
