//! Each kernel's speed on a large BF16 weight, beside a copy on the device.

use ckptforge_codec::grouped::{Grouped, PowerRule};
use ckptforge_codec::scaled::Rule;
use ckptforge_codec::{Float, Number};
use ckptforge_engine::{Dtype, Result};
use serde::Serialize;

use super::data::{Sample, weights};
use super::scaled::{Shape, Stored, grouped_formats};
use super::{GpuCheck, Suite, df11};
use crate::lane::Lane;

const WIDTH: usize = 8192;

/// With these, the weight is 128 MiB, which is more than a GPU's cache holds.
const ROWS: usize = 8192;

/// Without a clock, the same jobs still run, on this few.
const UNTIMED_ROWS: usize = 4;

const ROUNDS: usize = 7;

/// The best of several runs of one kernel.
#[derive(Clone, Debug, Serialize)]
pub struct KernelSpeed {
    pub job: String,
    pub kernel: String,
    pub seconds: f64,
    /// Of the bytes read and written together.
    pub gb_per_second: f64,
    /// That, over a device-to-device copy's.
    pub share_of_copy: f64,
}

/// Times what the lane has just run. Nothing, if the driver has no clock.
pub(super) fn measure(lane: &Lane, job: &str) -> Result<Vec<KernelSpeed>> {
    let mut best = vec![f64::INFINITY; lane.steps.len()];
    for _ in 0..ROUNDS {
        let Some(round) = lane.time_steps()? else { return Ok(Vec::new()) };
        best.iter_mut().zip(round).for_each(|(best, seconds)| *best = best.min(seconds));
    }
    let speed = |((kernel, bytes), seconds): ((String, usize), f64)| KernelSpeed {
        job: job.into(),
        kernel,
        seconds,
        gb_per_second: bytes as f64 / seconds / 1e9,
        share_of_copy: 0.0,
    };
    Ok(lane
        .steps
        .iter()
        .zip(best)
        .filter_map(|(step, seconds)| Some((step.describe()?, seconds)))
        .map(speed)
        .collect())
}

/// Relates `speeds` to the first, which is the copy's.
fn conclude(mut speeds: Vec<KernelSpeed>, report: &mut GpuCheck) {
    // A DF11 decoder's output is checked by a kernel that has a row of its own.
    speeds.retain(|speed| !(speed.job.starts_with(df11::OURS) && speed.kernel == "compare_bytes"));
    let Some(copy) = speeds.first().map(|copy| copy.gb_per_second) else {
        return report.warnings.push("this driver has no clock, so there are no speeds".into());
    };
    speeds.iter_mut().for_each(|speed| speed.share_of_copy = speed.gb_per_second / copy);
    let seconds = |job| speeds.iter().find(|speed| speed.job == job).map(|speed| speed.seconds);
    report.df11_speedup =
        seconds(df11::OFFICIAL).zip(seconds(df11::OURS)).map(|(official, ours)| official / ours);
    report.speeds = speeds;
}

impl Suite<'_> {
    pub fn time(&mut self, report: &mut GpuCheck) -> Result<()> {
        let rows = if self.lane.time_steps()?.is_some() { ROWS } else { UNTIMED_ROWS };
        let sample = Sample::new("bell-shaped", Float::Bf16, &weights(rows * WIDTH));
        self.speeds = Some(Vec::new());
        self.case("copy", sample.to_string(), |lane| {
            let copy = lane.upload(&sample.bytes).and_then(|values| lane.copy(values))?;
            Ok(lane.download::<u8>(copy)? == sample.bytes)
        })?;

        let by_tensor = |rows: usize| Shape::new(1, rows * WIDTH, [1, rows * WIDTH]);
        let tiled = |rows, tile| Shape::new(rows, WIDTH, tile);
        self.encode_scaled("fp8 by row", &sample, Rule::CompressedTensors, tiled(rows, [1, WIDTH]))?;
        self.encode_scaled("fp8 by block", &sample, Rule::Transformers, tiled(rows, [128, 128]))?;
        self.encode_scaled("fp8 by tensor", &sample, Rule::Comfy, by_tensor(rows))?;
        for (name, format) in grouped_formats(&sample) {
            if !matches!(format, Grouped::Mxfp8(rule) | Grouped::Mxfp4(rule) if rule != PowerRule::Ceil) {
                self.encode_grouped(name, &sample, format)?;
            }
        }
        for (name, number, scales, shape) in [
            ("fp8 by row", Number::E4m3, Dtype::BF16, tiled(rows / 2, [1, WIDTH])),
            ("fp8 by block", Number::E4m3, Dtype::F32, tiled(rows / 2, [128, 128])),
            ("fp8 by tensor", Number::E4m3, Dtype::F32, by_tensor(rows / 2)),
            ("mxfp8", Number::E4m3, Dtype::U8, tiled(rows / 2, [1, 32])),
            ("mxfp4", Number::E2m1, Dtype::U8, tiled(rows / 2, [1, 32])),
            ("nvfp4", Number::E2m1, Dtype::F8_E4M3, tiled(rows / 2, [1, 16])),
            ("nf3", Number::Nf3, Dtype::F8_E4M3, tiled(rows / 2, [1, 32])),
        ] {
            self.decode(name, Stored::new(number, scales, shape), 0..sample.count(), Float::Bf16, false)?;
        }
        self.compare_bytes(&sample.bytes, &[sample.count()])?;
        self.compare_values(&sample, &sample, None)?;
        self.df11(sample.about, &sample.bytes, None)?;
        if self.problems().is_empty() {
            conclude(self.speeds.take().unwrap_or_default(), report);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn speeds_are_related_to_the_copy_and_to_the_official_kernel() {
        let rows = [
            ("copy", "copy", 1.0),
            (df11::OURS, "df11_decode", 2.0),
            (df11::OURS, "compare_bytes", 1.0),
            (df11::OFFICIAL, "decode", 8.0),
        ];
        let speed = |(job, kernel, seconds): (&str, &str, f64)| KernelSpeed {
            job: job.into(),
            kernel: kernel.into(),
            seconds,
            gb_per_second: 16.0 / seconds,
            share_of_copy: 0.0,
        };
        let mut report = GpuCheck::default();
        conclude(rows.map(speed).into(), &mut report);
        let shares: Vec<f64> = report.speeds.iter().map(|speed| speed.share_of_copy).collect();
        assert_eq!((shares, report.df11_speedup), (vec![1.0, 0.5, 0.125], Some(4.0)));
    }
}
