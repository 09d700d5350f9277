//! What `gpu-check` reports.

use std::collections::BTreeSet;

use serde::Serialize;

/// The result of [`Gpu::check`](crate::Gpu::check).
#[derive(Clone, Debug, Default, Serialize)]
pub struct GpuCheck {
    pub device: String,
    pub checks: Vec<KernelCheck>,
    /// The timings. There are none unless they were asked for.
    pub speeds: Vec<KernelSpeed>,
    /// The speed of ckptforge's DF11 decoder divided by that of dfloat11's.
    pub df11_speedup: Option<f64>,
    /// The checks that have a failed case.
    #[serde(skip)]
    pub problems: Vec<String>,
    /// The failure of the device that ended the run early. The report covers the cases before it.
    #[serde(skip)]
    pub device_failure: Option<String>,
    pub warnings: Vec<String>,
}

/// One job, such as encoding a format, compared with the CPU.
#[derive(Clone, Debug, Default, Serialize)]
pub struct KernelCheck {
    pub name: String,
    /// The kernels that the job launched.
    pub kernels: BTreeSet<String>,
    pub cases: usize,
    /// The cases in which the device's result was not the CPU's, each with its first difference.
    pub failed: Vec<String>,
}

/// The best of several runs of one kernel.
#[derive(Clone, Debug, Serialize)]
pub struct KernelSpeed {
    pub job: String,
    pub kernel: String,
    pub seconds: f64,
    /// The throughput, counting both the bytes read and the bytes written.
    pub gb_per_second: f64,
    /// The throughput divided by that of a device-to-device copy.
    pub share_of_copy: f64,
}
