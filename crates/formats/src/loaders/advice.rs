//! The command that would give a model which the loader opens.

use super::fit::Weights;
use super::objection::{Judge, Objection};
use super::profile::{Builds, Loader};

impl Judge<'_> {
    fn chosen(&self) -> Weights<'_> {
        self.quantized().map(|(name, weight)| (name.as_str(), weight.full_shape())).collect()
    }

    /// A format that the loader would take for the weights that are quantised now, or else another loader.
    pub(super) fn advise_format(&self) -> Option<String> {
        let chosen = self.chosen();
        let advise = |judge: &Judge| {
            Some(format!(
                "`quantize --loader {} {}` works",
                judge.loader,
                judge.best(&chosen, |_| true)?.options()?
            ))
        };
        let in_quanto = || advise(&Judge::new(Loader::Quanto, self.model, self.modules));
        advise(self)
            .or_else(|| (self.profile.builds == Builds::Pretrained).then(in_quanto)?)
            .filter(|_| !chosen.is_empty())
    }

    /// Says so if the loader would take the same layout with a few weights left plain.
    pub(super) fn advise_leaving(&self, objection: &Objection) -> Option<String> {
        let layout = self.quantized().next()?.1.layout;
        let is_enough = self.fit(&self.chosen(), &[], layout).is_good && objection.in_every_format;
        is_enough
            .then(|| format!("`quantize --loader {}` leaves them plain, unless you name them", self.loader))
    }
}
