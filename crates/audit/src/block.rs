//! A quantisation block, and the comparison that every kind of block shares.

use serde::Deserialize;
use serde_json::Value;

use crate::findings::{Fault, Findings, Reason, clipped};
use crate::matcher::{Matcher, Rule};
use crate::model::{Model, Module};
use crate::roles::{self, Role};
use crate::weight::Weight;

/// Which part of the model a block speaks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Whole,
    /// The language model of a multimodal one, as under `text_config`.
    Text,
    /// Another part, as under `vision_config`. Only the model's code knows its tensors.
    OtherPart,
}

/// A `quantization_config`, or its like under another name or in another file.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    /// Where it is, for messages.
    pub place: String,
    /// Its `quant_method`, or the one that its file or its other keys imply.
    pub method: Option<String>,
    pub scope: Scope,
    /// Whether ModelOpt exported it, as the `producer` key or the file's name shows.
    pub is_modelopt_export: bool,
    pub value: Value,
}

/// What a block says of one module.
pub(crate) enum Declared<S> {
    Plain,
    /// Quantised by this scheme, if the loader takes the module for a Linear.
    IfLinear(S),
    /// Quantised by this scheme: the block names the module itself.
    ByName(S),
    NotChecked(Reason),
}

/// Reads JSON into `T`. The fault names the key that does not fit.
pub(crate) fn parse<'a, T: Deserialize<'a>>(value: &'a Value) -> Result<T, Fault> {
    serde_path_to_error::deserialize(value).map_err(Fault::malformed)
}

/// Lists the keys of `object` that are not `known` and that say something.
pub(crate) fn skip_unknown_keys(object: &Value, known: &[&str], place: &str, findings: &mut Findings) {
    for (key, value) in object.as_object().into_iter().flatten() {
        let is_empty = value.is_null() || value.as_object().is_some_and(|inner| inner.is_empty());
        if !is_empty && !known.contains(&key.as_str()) {
            findings.skip_name(&format!("keys in {place}"), Reason::UnknownKeys, &clipped(key));
        }
    }
}

impl Block {
    /// Compares what `declared` says of each module with what is stored. `fits` judges a scheme.
    pub fn compare<S>(
        &self,
        model: &Model,
        declared: impl Fn(&Module) -> Declared<S>,
        fits: impl Fn(S, &Weight) -> Result<(), Fault>,
    ) -> Findings {
        let mut findings = Findings::default();
        findings.note_compared(&self.place);
        let modules_in_place = format!("what {} says of some modules", self.place);
        for module in &model.modules {
            let is_out_of_scope = self.scope == Scope::Text && roles::is_in_tower(module.name);
            let verdict = match (declared(module), &module.weight) {
                (Declared::NotChecked(why), _) => {
                    findings.skip_name(&modules_in_place, why, module.name);
                    Ok(())
                }
                (Declared::Plain, None) => Ok(()),
                (Declared::Plain, Some(weight)) => Err(Fault::LeftOut(weight.layout.name())),
                (Declared::IfLinear(scheme) | Declared::ByName(scheme), Some(weight)) => fits(scheme, weight),
                (Declared::IfLinear(_), None) if matches!(module.role, Role::Embedding | Role::Other) => {
                    Ok(())
                }
                (Declared::IfLinear(_), None) if module.role == Role::Uncertain || is_out_of_scope => {
                    findings.skip_name(&modules_in_place, Reason::DependsOnModelCode, module.name);
                    Ok(())
                }
                (Declared::IfLinear(_) | Declared::ByName(_), None) => Err(Fault::NotQuantized),
            };
            if let Err(fault) = verdict {
                findings.fault_in(&self.place, fault, module.name);
            }
        }
        findings
    }

    /// `findings`, unless the matcher behind them gave up. Then the block counts as not checked.
    pub fn unless_given_up(&self, has_given_up: bool, findings: Findings) -> Findings {
        if !has_given_up {
            return findings;
        }
        let mut skipped = Findings::default();
        skipped.skip(&self.place, Reason::CostlyPatterns);
        skipped
    }
}

/// A list of modules to leave plain, whose entries a loader may also find inside longer names.
pub(crate) struct SkipList<'a>(Matcher<&'a str>);

impl<'a> SkipList<'a> {
    /// `rules_of` gives the ways in which the loader matches one entry.
    pub fn new(entries: &[&'a str], rules_of: impl Fn(&str) -> Vec<Rule>) -> SkipList<'a> {
        let labelled = |entry: &&'a str| {
            let entry = *entry;
            rules_of(entry).into_iter().map(move |rule| (rule, entry))
        };
        SkipList(Matcher::new(entries.iter().flat_map(labelled).collect()))
    }

    /// What the list says of `module`, or `None` if it does not name it.
    pub fn declared<S>(&self, module: &Module, model: &Model) -> Option<Declared<S>> {
        let spellings = module.spellings();
        let entries: Vec<&str> = spellings.iter().flat_map(|name| self.0.matches(name)).copied().collect();
        // The entry `proj_out` is meant for the plain module of that name, yet it ends `blocks.0.proj_out`.
        let names_another = |entry: &&str| {
            *entry != module.name && model.module(entry).is_some_and(|other| other.weight.is_none())
        };
        if entries.is_empty() {
            None
        } else if module.weight.is_some() && entries.iter().all(names_another) {
            Some(Declared::NotChecked(Reason::LoadersDiffer))
        } else {
            Some(Declared::Plain)
        }
    }

    pub fn has_given_up(&self) -> bool {
        self.0.has_given_up()
    }
}
