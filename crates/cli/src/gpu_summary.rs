//! What `gpu-check` found, as lines for people.

use ckptforge_pipeline::{ErrorKind, GpuCheck, KernelCheck, KernelSpeed};

use crate::output::Failure;

pub fn lines(report: &GpuCheck) -> Vec<String> {
    let mut lines = vec![format!("device    {}", report.device)];
    for KernelCheck { name, cases, failed, .. } in &report.checks {
        let verdict = if failed.is_empty() { "checked" } else { "FAILED" };
        lines.push(format!("{verdict:10}{name}: {} of {cases} cases equal the CPU", cases - failed.len()));
    }
    if !report.speeds.is_empty() {
        lines.push(String::new());
        lines.push(format!("{:24}{:20}{:>8}{:>10}", "job", "kernel", "GB/s", "of copy"));
        for KernelSpeed { job, kernel, gb_per_second, share_of_copy, .. } in &report.speeds {
            lines.push(format!("{job:24}{kernel:20}{gb_per_second:8.1}{:9.0}%", 100.0 * share_of_copy));
        }
        if let Some(times) = report.df11_speedup {
            lines.push(format!("DF11 decodes at {times:.2} times the official kernel's speed"));
        }
        lines.push(String::new());
    }
    let has_passed = report.problems.is_empty() && report.device_failure.is_none();
    lines.push(if has_passed { "passed" } else { "FAILED" }.into());
    lines
}

pub fn failure(report: &GpuCheck) -> Failure {
    let mut failure = Failure::of_problems(&report.problems);
    if let Some(message) = &report.device_failure {
        failure.add(ErrorKind::Io, [message.clone()]);
    }
    failure
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The stand-in driver of the other tests has no clock, so only this test sees the table.
    #[test]
    fn speeds_make_a_table() {
        let job = "decode df11".into();
        let kernel = "df11_decode".into();
        let speeds =
            vec![KernelSpeed { job, kernel, seconds: 1.0, gb_per_second: 12.34, share_of_copy: 0.5 }];
        let lines = lines(&GpuCheck { speeds, df11_speedup: Some(1.5), ..GpuCheck::default() });
        assert_eq!(lines[3], "decode df11             df11_decode             12.3       50%");
        assert!(lines[2].len() == lines[3].len() && lines[4].contains("1.50 times"));
    }
}
