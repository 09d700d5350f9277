//! Times each kernel on a large BF16 weight, and compares it with a copy on the device.

use ckptforge_codec::grouped::{Grouped, PowerRule};
use ckptforge_codec::scaled::Rule;
use ckptforge_codec::{Float, Number};
use ckptforge_engine::{Dtype, Result};

use super::data::{Sample, weights};
use super::df11;
use super::outcome::of_arrays;
use super::report::{GpuCheck, KernelSpeed};
use super::scaled::{Shape, Stored, grouped_formats};
use super::suite::Suite;

/// As in most models, the width is no power of two, so finding a value's row takes a division.
const WIDTH: usize = 7168;

/// With this many rows the weight is 126 MiB, which is more than a GPU's cache holds.
const ROWS: usize = 9216;

/// If the driver has no clock, the same jobs still run, but on only this many rows.
const UNTIMED_ROWS: usize = 4;

/// Adds `speeds` to the report, each with its share of the first, which is the speed of a copy.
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
            Ok(of_arrays("bytes", &lane.download(copy)?, &sample.bytes))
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
        conclude(self.speeds.take().unwrap_or_default(), report);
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
        assert_eq!(shares, [1.0, 0.5, 0.125]);
        assert_eq!(report.df11_speedup, Some(4.0));
    }
}
