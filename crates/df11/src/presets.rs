//! The pattern_dicts of published releases, from `mappings/df11/presets.toml`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use ckptforge_engine::{Checkpoint, Error, Input, Pattern, PlanContext, RegexBudget, Result, Spec};
use indexmap::IndexMap;
use serde::Deserialize;

use crate::error::Df11Error;
use crate::group::{modules_of, weight_name};
use crate::patterns::{Entry, PatternDict};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    prefixes: Vec<String>,
    members: BTreeMap<String, String>,
    presets: IndexMap<String, Definition>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Definition {
    #[serde(default)]
    comfyui: bool,
    caveat: Option<String>,
    extends: Option<String>,
    #[serde(default)]
    untied: Vec<String>,
    #[serde(default)]
    unless: Vec<String>,
    #[serde(default)]
    respell: BTreeMap<String, String>,
    groups: IndexMap<String, String>,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../mappings/df11/presets.toml")).expect("a valid built-in table")
});

#[derive(Clone, Copy)]
pub struct Preset {
    pub name: &'static str,
    definition: &'static Definition,
}

pub fn all() -> impl Iterator<Item = Preset> {
    TABLE.presets.iter().map(|(name, definition)| Preset { name, definition })
}

/// Reads a `--patterns` that is no preset: a file, or the contents that a recipe gives.
pub fn read_dict(input: &Input, context: &mut PlanContext) -> Result<PatternDict> {
    let is_bare_word = |name: &&str| !name.contains(['/', '\\', '.']);
    if let Some(name) = input.name().filter(is_bare_word)
        && input.path().is_some_and(|path| !path.exists())
    {
        let presets = all().map(|preset| preset.name).collect();
        return Err(Error::rejected(Df11Error::NoSuchPreset { name: name.into(), presets }));
    }
    PatternDict::parse(input.contents(context)?, input)
}

/// The preset that `--patterns` names. A preset takes precedence over a file of the same name.
pub fn named(patterns: &Input) -> Option<Preset> {
    all().find(|preset| Some(preset.name) == patterns.name())
}

/// The prefixes that a whole ComfyUI checkpoint may put before the names that a preset knows.
pub fn prefixes() -> &'static [String] {
    &TABLE.prefixes
}

/// The preset that fits the names after `prefix` and covers the most values, and how many those are.
pub fn best_for(checkpoint: &Checkpoint, prefix: &str, is_untied: bool) -> Option<(Preset, u64)> {
    let specs: BTreeMap<&str, &Spec> = (checkpoint.tensors.iter())
        .filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?, &tensor.spec)))
        .collect();
    let modules = modules_of(specs.keys().copied());
    let fitting = all().filter_map(|preset| Some((preset, preset.coverage(&specs, &modules, is_untied)?)));
    fitting.min_by_key(|(_, values)| std::cmp::Reverse(*values))
}

fn expand(members: &str) -> Vec<String> {
    let expand_word = |word: &str| match TABLE.members.get(word) {
        Some(members) => expand(members),
        None if word.contains('{') => bracoxide::explode(word).expect("valid built-in braces"),
        None => vec![word.into()],
    };
    members.split_whitespace().flat_map(expand_word).collect()
}

impl Preset {
    /// Whether ComfyUI's nodes load it, as one file with no config.
    pub fn is_for_comfyui(self) -> bool {
        self.definition.comfyui
    }

    pub fn caveat(self) -> Option<&'static str> {
        self.definition.caveat.as_deref()
    }

    /// The name under which ComfyUI holds the tensor `name`, if that is another.
    pub fn respelt(self, name: &str) -> Option<String> {
        let inherited = self.definition.extends.iter().flat_map(|base| &TABLE.presets[base].respell);
        let mut endings = inherited.chain(&self.definition.respell);
        endings.find_map(|(old, new)| Some(format!("{}{new}", name.strip_suffix(old)?)))
    }

    pub fn dict(self, is_untied: bool) -> PatternDict {
        PatternDict(self.entries(is_untied).collect())
    }

    /// The entries are compiled lazily, so a preset that does not fit costs only a regex or two.
    fn entries(self, is_untied: bool) -> impl Iterator<Item = Entry> {
        let Definition { extends, untied, groups, .. } = self.definition;
        let inherited = extends.iter().flat_map(|base| &TABLE.presets[base].groups);
        let ends = untied.iter().filter(move |_| is_untied).map(|regex| (regex, ""));
        let groups = inherited.chain(groups).map(|(regex, members)| (regex, members.as_str()));
        ends.chain(groups).map(|(regex, members)| Entry {
            pattern: Pattern::full_match(regex, &mut RegexBudget::default()).expect("a valid built-in regex"),
            members: expand(members),
        })
    }

    /// Counts the values in the preset's groups. Returns `None` unless every regex finds a group and
    /// every member is a float matrix.
    fn coverage(
        self,
        specs: &BTreeMap<&str, &Spec>,
        modules: &BTreeSet<&str>,
        is_untied: bool,
    ) -> Option<u64> {
        if self.definition.unless.iter().any(|module| modules.contains(module.as_str())) {
            return None;
        }
        let mut values = 0u64;
        for entry in self.entries(is_untied) {
            for group in modules.iter().filter(|module| entry.pattern.matches(module).unwrap_or(false)) {
                for member in entry.member_names() {
                    let spec = specs.get(weight_name(group, member).as_str())?;
                    if spec.shape.len() != 2 || spec.float().is_none() {
                        return None;
                    }
                    values += spec.values();
                }
            }
            if !entry.pattern.has_matched() {
                return None;
            }
        }
        Some(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_preset_expands_to_plain_names_in_pythons_syntax() {
        let mut context = PlanContext::default();
        for preset in all() {
            let dict = preset.dict(true);
            dict.check_python_syntax(&mut context);
            for members in dict.0.iter().map(|entry| &entry.members) {
                assert_eq!(BTreeSet::from_iter(members).len(), members.len(), "{}", preset.name);
                let is_plain = |member: &String| {
                    !member.contains(['{', '}', ',']) && !member.starts_with(char::is_uppercase)
                };
                assert!(members.iter().all(is_plain), "{members:?}");
            }
        }
        context.check().unwrap();
        assert_eq!(expand("{a,b}_x.{8..10}"), ["a_x.8", "a_x.9", "a_x.10", "b_x.8", "b_x.9", "b_x.10"]);
    }
}
