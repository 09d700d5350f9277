//! What one loader makes of a whole model.

use std::fmt;

use ckptforge_engine::{names, some_of};
use serde::Serialize;

use super::objection::{Judge, shown};
use crate::architecture;
use crate::modules::is_representative;
use crate::scheme::Element;
use crate::weight::Quantized;

/// The key, among a loader's layouts, of a model with no quantised weight.
pub const PLAIN: &str = "plain";

/// Whether a loader opens a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// This architecture, in this layout, ran right in that loader.
    Tested,
    /// No obstacle is known.
    Untested,
    /// It raises, or gives wrong results.
    No,
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Status::Tested => "tested",
            Status::Untested => "untested",
            Status::No => "no",
        })
    }
}

/// How a model is, or will be, stored.
#[derive(Default)]
pub struct Storage {
    pub is_single_file: bool,
    /// Whether there is a file for each tensor-parallel rank.
    pub has_ranks: bool,
    pub is_compressed: bool,
    /// The weights in DF11 groups, which the model lacks if it was not decompressed.
    pub compressed: Vec<String>,
    /// Parameters that a rename has left without a tensor.
    pub lost: Vec<String>,
}

/// Why a loader does not open a model.
#[derive(Clone, Debug)]
pub struct Obstacle {
    pub cause: Cause,
    /// What the loader does, in words that follow its name.
    pub text: String,
    /// The modules or keys concerned, folded.
    pub names: Vec<String>,
    /// What would work.
    pub advice: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The loader is not for such models, or not for this layout.
    Unrelated,
    /// Only the config is missing, or too thin.
    Config,
    Other,
}

/// A loader's verdict: the reason to believe that it opens the model, or the obstacle.
pub type Verdict = Result<(Status, String), Obstacle>;

pub(super) fn obstacle(cause: Cause, text: impl Into<String>) -> Obstacle {
    Obstacle { cause, text: text.into(), names: Vec::new(), advice: None }
}

impl Obstacle {
    pub fn new(text: impl Into<String>) -> Obstacle {
        obstacle(Cause::Other, text)
    }

    pub(super) fn advising(self, advice: impl Into<Option<String>>) -> Obstacle {
        Obstacle { advice: advice.into(), ..self }
    }

    /// The whole reason, in words that follow the loader's name.
    pub fn reason(&self) -> String {
        let names = if self.names.is_empty() { String::new() } else { format!(": {}", some_of(&self.names)) };
        let advice = self.advice.as_ref().map_or(String::new(), |advice| format!("; {advice}"));
        format!("{}{names}{advice}", self.text)
    }
}

/// Fails with `text` if there are any `names`.
pub(super) fn none_of(names: impl IntoIterator<Item = impl AsRef<str>>, text: &str) -> Result<(), Obstacle> {
    let names = names::fold(names);
    if names.is_empty() { Ok(()) } else { Err(Obstacle { names, ..Obstacle::new(text) }) }
}

impl Judge<'_> {
    pub fn verdict(&self, storage: &Storage) -> Verdict {
        self.check_ranks(storage)?;
        let layouts = self.check_layouts(storage)?;
        self.check_weights()?;
        self.check_config(storage)?;
        self.check_names(storage)?;
        self.check_diffusion_names(storage)?;
        self.check_diffusion_declarations()?;
        self.check_block()?;
        // The matrix records layouts, and it runs quanto's packed layout only with four bits.
        if self.quantized().any(|(_, weight)| weight.scheme.element == Element::Unsigned { bits: 2 }) {
            return Ok((Status::Untested, "no test has loaded qint2, and no obstacle is known".into()));
        }
        if self.profile.diffusion.is_some() {
            return Ok(self.diffusion_status(&layouts));
        }

        let class = architecture::class_name(&self.model.config).filter(|_| self.modules.has_facts());
        let is_tested =
            matches!((class, &layouts[..]), (Some(class), [layout]) if self.loader.is_tested(class, layout));
        let layouts = layouts.join(" with ");
        let strangers =
            names::fold(self.strangers(&storage.compressed).0.into_iter().map(|name| names::module_of(name)));
        Ok(match class {
            _ if !self.profile.builds_models() => (Status::Untested, "no test has run it".into()),
            _ if !self.modules.has_facts() => (
                Status::Untested,
                "there are no facts about this model, whose code must have these names".into(),
            ),
            Some(class) if is_tested && strangers.is_empty() => {
                (Status::Tested, format!("{class} in {layouts} passed a test {}", self.profile.tested_by))
            }
            _ if !strangers.is_empty() => {
                (Status::Untested, format!("the architecture's usual form has no {}", some_of(&strangers)))
            }
            _ => (
                Status::Untested,
                format!("no test has loaded this class in {layouts}, and no obstacle is known"),
            ),
        })
    }

    /// The quantised weights that stand for all.
    pub(super) fn quantized(&self) -> impl Iterator<Item = (&String, &Quantized)> {
        self.model.quantized().filter(|(name, _)| is_representative(name))
    }

    fn check_names(&self, storage: &Storage) -> Result<(), Obstacle> {
        if self.profile.builds_models() {
            none_of(&storage.lost, "finds no tensor for some parameters after the rename")?;
        }
        let doubled = self.aliases(&storage.compressed).into_iter().filter(|alias| alias.twin.is_some());
        none_of(doubled.map(|alias| alias.stored), "raises on the second copy of a tied parameter").map_err(
            |found| found.advising(format!("`--loader {}` leaves it out if the two are equal", self.loader)),
        )?;
        let misnamed = self.misnamed(&storage.compressed);
        let advice = || {
            (!self.renames().is_empty())
                .then(|| format!("`--loader {}` renames them where it can", self.loader))
        };
        none_of(
            misnamed.iter().map(|name| shown(name)),
            "has other names, or another arrangement, for some weights",
        )
        .map_err(|found| found.advising(advice()))
    }
}
