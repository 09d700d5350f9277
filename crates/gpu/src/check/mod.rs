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

use ckptforge_engine::{Progress, Result};

pub use self::report::{GpuCheck, KernelCheck, KernelSpeed};
use self::suite::Suite;
use crate::verify::Gpu;

impl Gpu {
    /// Compares every kernel with the CPU on edge cases and random data. If `is_timed`, compares and times
    /// them on a large tensor too.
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
            if is_timed {
                suite.time(&mut report)?;
            }
            report.problems = suite.problems();
            report.checks = suite.checks.into_values().collect();
            Ok(report)
        })
    }
}
