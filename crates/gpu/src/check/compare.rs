//! Checks the kernels that compare bytes and values against the CPU's results.

use ckptforge_codec::compare::{Limit, compare};
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::Result;

use super::data::{Sample, edge_cases, noise, weights};
use super::outcome::of_results;
use super::suite::Suite;
use crate::compare::Mismatches;

impl Suite<'_> {
    pub fn compare_edges(&mut self) -> Result<()> {
        for len in [1, 15, 16, 4097, 10_000] {
            for changed in [vec![], vec![0], vec![len - 1], (len / 3..len).step_by(7).collect()] {
                self.compare_bytes(&noise(len), &changed)?;
            }
        }
        for (float, count) in Float::ALL.into_iter().flat_map(|float| [(float, 5), (float, 18_477)]) {
            let errors = weights(count + 1);
            // The ceilings are about as large as the values, so that some values are clipped and some stray.
            let ceilings = Float::F32.store(&weights(count + 2)[..count]);
            for original in edge_cases(float, count, 32) {
                let near = |(value, error): (f32, &f32)| value * (1.0 + 4.0 * error);
                let near: Vec<f32> = float.load(&original.bytes).into_iter().zip(&errors).map(near).collect();
                self.compare_values(&Sample::new("near", Float::F32, &near), &original, Some(&ceilings))?;
                self.compare_values(&Sample::new("near", Float::F16, &near), &original, None)?;
                self.compare_values(&original, &Sample::new("far", Float::Bf16, &errors[1..]), None)?;
            }
        }
        Ok(())
    }

    /// Flips one bit at each of the offsets `changed`, which must be in ascending order.
    pub fn compare_bytes(&mut self, original: &[u8], changed: &[usize]) -> Result<()> {
        let mut found = original.to_vec();
        changed.iter().for_each(|at| found[*at] ^= 1 << (at % 8));
        let expected =
            Mismatches { count: changed.len() as u64, first: changed.first().map(|at| *at as u64) };
        self.case("compare bytes", format!("{} bytes, {expected:?}", original.len()), |lane| {
            let found = lane.upload(&found)?;
            let original = lane.upload(original)?;
            Ok(of_results(&lane.compare_bytes(found, original, 0)?, &expected))
        })
    }

    pub fn compare_values(
        &mut self,
        found: &Sample,
        original: &Sample,
        ceilings: Option<&[u8]>,
    ) -> Result<()> {
        let limit = Limit { ceilings, step: 0.075, floor: 1e-6, clips: ceilings.is_some() };
        let expected =
            compare(Isa::current(), (found.float, &found.bytes), (original.float, &original.bytes), limit);
        self.case("compare values", format!("{found}, with {original}"), |lane| {
            let found = found.upload(lane)?;
            let original = original.upload(lane)?;
            let ceilings = ceilings.map(|ceilings| lane.upload(ceilings)).transpose()?;
            Ok(of_results(
                &lane.compare_values(found, original, ceilings, limit, found.count())?,
                &vec![expected],
            ))
        })
    }
}
