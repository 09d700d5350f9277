//! The pattern_dict: regexes for the groups, each with its members in the order of their values.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::LazyLock;

use ckptforge_engine::{Error, Input, Pattern, PlanContext, RegexBudget, Result, Shortlist};
use ckptforge_formats::df11::CONFIG_KEY;
use fancy_regex::Regex;
use indexmap::IndexMap;
use serde_json::{Value, json};

use crate::error::Df11Error;

const EXPECTED: &str = r#"a config.json with `dfloat11_config`, or a pattern_dict, {"regex": ["member"]}"#;

pub struct PatternDict(pub Vec<Entry>);

pub struct Entry {
    pub pattern: Pattern,
    /// The members as the dict lists them. The list is empty if the group is itself the only member.
    pub members: Vec<String>,
}

impl Entry {
    /// The members, with the empty name for the group itself.
    pub fn member_names(&self) -> Vec<&str> {
        if self.members.is_empty() { vec![""] } else { self.members.iter().map(String::as_str).collect() }
    }
}

impl PatternDict {
    /// Parses a config, its `dfloat11_config`, or a bare pattern_dict. Errors name `origin`.
    pub fn parse(value: &Value, origin: &Input) -> Result<PatternDict> {
        let block = value.get(CONFIG_KEY).unwrap_or(value);
        for (key, fixed) in [("threads_per_block", json!([512])), ("bytes_per_thread", json!(8))] {
            if let Some(other) = block.get(key).filter(|given| **given != fixed) {
                return Err(origin.wrong(
                    format!("`{key}` is {other}"),
                    "threads_per_block [512] and bytes_per_thread 8, as in every release",
                ));
            }
        }
        PatternDict::new(origin.parse(block.get("pattern_dict").unwrap_or(block), EXPECTED)?)
    }

    pub fn new(dict: IndexMap<String, Vec<String>>) -> Result<PatternDict> {
        let mut budget = RegexBudget::default();
        let entry = |(pattern, members): (String, Vec<String>)| {
            let mut seen = BTreeSet::new();
            match members.iter().find(|member| !seen.insert(*member)) {
                Some(member) => {
                    Err(Error::rejected(Df11Error::RepeatedMember { pattern, member: member.clone() }))
                }
                None => Ok(Entry { pattern: Pattern::full_match(&pattern, &mut budget)?, members }),
            }
        };
        dict.into_iter().map(entry).collect::<Result<_>>().map(PatternDict)
    }

    /// The loader gives the regexes to Python, which lacks some of the syntax that ours reads.
    pub fn check_python_syntax(&self, context: &mut PlanContext) {
        for pattern in self.0.iter().map(|entry| &entry.pattern.text) {
            if let Some(syntax) = foreign_syntax(pattern) {
                context.problem(Df11Error::NotPython { pattern: pattern.clone(), syntax: syntax.into() });
            }
        }
    }

    /// The entry for each of `modules` that has one.
    pub fn assign<'a>(
        &self,
        modules: impl IntoIterator<Item = &'a str>,
    ) -> Result<BTreeMap<&'a str, &Entry>> {
        let mut groups = BTreeMap::new();
        let shortlist = Shortlist::of_regexes(&self.0, |entry| entry.pattern.regex());
        for module in modules {
            for entry in shortlist.of([module]).map(|index| &self.0[index]) {
                if entry.pattern.matches(module)?
                    && let Some(first) = groups.insert(module, entry)
                {
                    let first = first.pattern.text.clone();
                    let second = entry.pattern.text.clone();
                    return Err(Error::rejected(Df11Error::Overlap { group: module.into(), first, second }));
                }
            }
        }
        Ok(groups)
    }

    /// Renders the `dfloat11_config`. `made` has the groups that were made, each with its members.
    ///
    /// An entry whose groups all have the same members keeps its regex. Otherwise each group gets its own.
    pub fn render(&self, assigned: &BTreeMap<&str, &Entry>, made: &BTreeMap<&str, Vec<&str>>) -> Value {
        let mut dict: IndexMap<String, Vec<&str>> = IndexMap::new();
        let mut by_regex: HashMap<&str, Vec<&str>> = HashMap::new();
        for (group, entry) in assigned {
            by_regex.entry(&entry.pattern.text).or_default().push(group);
        }
        for entry in &self.0 {
            let own = by_regex.get(entry.pattern.text.as_str()).into_iter().flatten();
            let groups: Vec<(&str, Option<&Vec<&str>>)> =
                own.map(|group| (*group, made.get(group))).collect();
            let is_uniform = groups.iter().all(|(_, members)| *members == groups[0].1);
            for (group, members) in groups.iter().filter_map(|(group, members)| Some((group, (*members)?))) {
                let regex = if is_uniform {
                    entry.pattern.text.clone()
                } else {
                    fancy_regex::escape(group).into_owned()
                };
                dict.insert(regex, members.iter().copied().filter(|member| !member.is_empty()).collect());
            }
        }
        json!({"version": "0.5.0", "threads_per_block": [512], "bytes_per_thread": 8, "pattern_dict": dict})
    }
}

/// The first construct in `regex` that Python's `re` refuses, or reads otherwise.
fn foreign_syntax(regex: &str) -> Option<&str> {
    // The last alternative consumes any other escape, so that an escaped `(` is not taken for a group.
    static FOREIGN: LazyLock<Regex> = LazyLock::new(|| {
        let escapes = r"\\[xuU]\{|\\[ceghijklmopqyzCE-MO-RTVXY<>]";
        let groups = r"\(\?<(?![=!])|\(\?'|\(\?P>|(?<=.)\(\?[a-zA-Z]+\)|\[:\^?[a-z]+:\]";
        Regex::new(&format!(r"({escapes}|{groups})|\\.")).expect("a valid regex")
    });
    FOREIGN.captures_iter(regex).find_map(|found| Some(found.ok()?.get(1)?.as_str()))
}
