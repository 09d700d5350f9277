//! Tied parameters, for a loader that finds each under only one of its names.

use ckptforge_engine::names;

use super::objection::Judge;
use crate::architecture::{Architecture, is_unnumbered};

/// A tied parameter that is stored under a name which the loader raises on.
pub(super) struct Alias<'a> {
    pub stored: &'a String,
    /// The name under which the loader finds the parameter.
    pub listed: String,
    /// The tensor that has that name already, if there is one.
    pub twin: Option<&'a String>,
}

impl Judge<'_> {
    /// `compressed` has the weights in DF11 groups. A weight that is compressed is no longer tied.
    pub(super) fn aliases(&self, compressed: &[String]) -> Vec<Alias<'_>> {
        let is_affected =
            |architecture: &&Architecture| self.profile.one_name_each && self.model.is_tied(architecture);
        let Some(architecture) = self.architecture().filter(is_affected) else { return Vec::new() };
        let unnumbered = self.model.weights.keys().filter(|name| is_unnumbered(name));
        let located: Vec<(&String, String)> =
            unnumbered.map(|name| (name, architecture.locate(name).name)).collect();
        let mut aliases = Vec::new();
        for (stored, name) in &located {
            let Some(listed) = listed_as(architecture, name).filter(|listed| !compressed.contains(listed))
            else {
                continue;
            };
            let twin = located.iter().find(|(_, other)| *other == listed).map(|(twin, _)| *twin);
            aliases.push(Alias { stored, listed, twin });
        }
        aliases
    }

    /// The aliases that are only copies of their twins. This reads both.
    pub(super) fn copies(&self) -> Vec<&String> {
        let is_copy = |alias: &Alias| {
            let twin = alias.twin.and_then(|twin| self.model.tensor(twin));
            let pair = self.model.tensor(alias.stored).zip(twin);
            pair.is_some_and(|(tensor, twin)| tensor.equals(twin).is_ok_and(|is_equal| is_equal))
        };
        self.aliases(&[]).into_iter().filter(is_copy).map(|alias| alias.stored).collect()
    }
}

/// The name under which `named_parameters` lists the class's parameter `name`, if that is another.
fn listed_as(architecture: &Architecture, name: &str) -> Option<String> {
    let class = &architecture.class;
    let embedding = || class.tied.get(names::module_of_weight(name)?).map(|module| names::weight_of(module));
    class
        .aliases
        .get(name)
        .cloned()
        .or_else(|| embedding().filter(|embedding| !class.aliases.contains_key(embedding)))
}
