//! Whether a loader reads the files of tensor-parallel ranks, and these in particular.

use super::objection::{Judge, shown};
use super::verdict::{Cause, Obstacle, Storage, none_of, obstacle};

impl Judge<'_> {
    pub(super) fn check_ranks(&self, storage: &Storage) -> Result<(), Obstacle> {
        let unrelated =
            |text: &str, advice: &str| Err(obstacle(Cause::Unrelated, text).advising(advice.to_owned()));
        let takes = match (&self.profile.ranks, storage.has_ranks) {
            (None, false) => return Ok(()),
            (None, true) => {
                return unrelated("does not read a file for each rank", "`ckptforge rename` merges them");
            }
            (Some(_), false) => {
                return unrelated("reads a file for each rank", "`rename --ranks N` writes them");
            }
            (Some(takes), true) => takes,
        };
        if !self.model.weights.contains_key(&takes.needs) {
            return Err(obstacle(Cause::Unrelated, "is for another family of models"));
        }
        let has_part = |name: &str, parts: &[String]| parts.iter().any(|part| name.contains(part));
        let rejected = self.model.weights.keys().filter(|name| has_part(name, &takes.rejects));
        none_of(rejected, "has no module for some tensors")
            .map_err(|found| found.advising("--drop their whole layer".to_owned()))?;
        let is_quantized = self.model.quantized().next().is_some();
        let misfits = self.model.weights.iter().filter(|(name, weight)| {
            is_quantized
                && weight.shape().len() > 1
                && weight.quantized().is_some() != has_part(name, &takes.quantized)
        });
        none_of(
            misfits.map(|(name, _)| shown(name)),
            "has a fixed set of quantised weights, and these differ from it",
        )
        .map_err(|found| found.advising("for V4, `run --recipe dsv4-release` quantises that set".to_owned()))
    }
}
