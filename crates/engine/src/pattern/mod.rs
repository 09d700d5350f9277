//! `PAT`: a glob on whole segments, or `re:` and a regex for the whole module name.

mod bounded;
mod glob;
mod shortlist;
mod sketch;

use std::cell::{Cell, OnceCell};

use ckptforge_store::clipped;
use fancy_regex::Regex;

pub use self::bounded::RegexBudget;
pub use self::shortlist::Shortlist;
pub use self::sketch::Sketch;
use crate::error::{Error, Result};
use crate::names;

#[derive(Debug, thiserror::Error)]
#[error("bad pattern `{pattern}`: {problem}")]
struct BadPattern {
    pattern: String,
    problem: String,
}

fn bad(pattern: &str, problem: impl std::error::Error) -> Error {
    Error::rejected(BadPattern { pattern: clipped(pattern), problem: problem.to_string() })
}

/// A compiled pattern or regex, which remembers whether it ever matched.
pub struct Pattern {
    pub text: String,
    regex: Regex,
    is_for_modules: bool,
    has_matched: Cell<bool>,
    /// The error from a match that ran out of steps. The regex is not run again, since it could be as
    /// slow on every other name.
    failure: OnceCell<fancy_regex::Error>,
}

impl Pattern {
    pub fn new(text: &str, budget: &mut RegexBudget) -> Result<Pattern> {
        match text.strip_prefix("re:") {
            Some(regex) => {
                Ok(Pattern { text: text.into(), is_for_modules: true, ..Pattern::full_match(regex, budget)? })
            }
            None => {
                let regex = glob::translate(text.trim_matches('.')).map_err(|problem| bad(text, problem))?;
                Pattern::compile(text, &format!(r"(?:\A|\.){regex}(?:\.|\z)"), budget)
            }
        }
    }

    /// A regex in Python's syntax that must match a whole name, as `re.fullmatch` does.
    pub fn full_match(regex: &str, budget: &mut RegexBudget) -> Result<Pattern> {
        // The regex is parsed alone first, so that a stray bracket cannot close the group around it.
        bounded::parse(regex).map_err(|error| bad(regex, error))?;
        Pattern::compile(regex, &format!(r"\A(?:{regex})\z"), budget)
    }

    /// Compiles an entry of a config's list of modules. The entry is either a regex anchored at the
    /// start, or a glob in which `*` crosses dots.
    pub fn from_config(entry: &str, budget: &mut RegexBudget) -> Result<Pattern> {
        match entry.strip_prefix("re:") {
            Some(regex) => Pattern::full_match(&format!("(?:{regex}).*"), budget),
            None => Pattern::new(&entry.replace('*', "**"), budget),
        }
    }

    fn compile(text: &str, regex: &str, budget: &mut RegexBudget) -> Result<Pattern> {
        let regex = budget.compile(regex).map_err(|error| bad(text, error))?;
        Ok(Pattern {
            text: text.into(),
            regex,
            is_for_modules: false,
            has_matched: Cell::new(false),
            failure: OnceCell::new(),
        })
    }

    pub fn matches(&self, name: &str) -> Result<bool> {
        let test = |name: &str| {
            if let Some(failure) = self.failure.get() {
                return Err(bad(&self.text, failure));
            }
            self.regex.is_match(name).map_err(|error| bad(&self.text, self.failure.get_or_init(|| error)))
        };
        let module = names::parent(name).filter(|_| self.is_for_modules);
        let matches = test(name)? || module.map_or(Ok(false), test)?;
        self.has_matched.set(self.has_matched.get() || matches);
        Ok(matches)
    }

    /// The regex that the pattern searches a name with.
    pub fn regex(&self) -> &str {
        self.regex.as_str()
    }

    pub fn has_matched(&self) -> bool {
        self.has_matched.get()
    }
}

/// A list of patterns, such as all those of one option.
pub struct Patterns {
    patterns: Vec<Pattern>,
    shortlist: Shortlist,
}

impl From<Vec<Pattern>> for Patterns {
    fn from(patterns: Vec<Pattern>) -> Patterns {
        Patterns { shortlist: Shortlist::of_regexes(&patterns, Pattern::regex), patterns }
    }
}

impl Patterns {
    pub fn new(texts: &[String]) -> Result<Patterns> {
        let mut budget = RegexBudget::default();
        let patterns = texts.iter().map(|text| Pattern::new(text, &mut budget));
        patterns.collect::<Result<Vec<_>>>().map(Patterns::from)
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// The indices of the patterns that match, in order.
    pub fn matching(&self, name: &str) -> Result<Vec<usize>> {
        let mut matching = Vec::new();
        for index in self.shortlist.of([name].into_iter().chain(names::parent(name))) {
            if self.patterns[index].matches(name)? {
                matching.push(index);
            }
        }
        Ok(matching)
    }

    /// Whether any pattern matches. Each one that does records it.
    pub fn matches(&self, name: &str) -> Result<bool> {
        Ok(!self.is_empty() && !self.matching(name)?.is_empty())
    }

    /// Whether `name` matches these patterns and not `exclude`. An empty list includes every name.
    pub fn admits(&self, exclude: &Patterns, name: &str) -> Result<bool> {
        let is_included = self.is_empty() || self.matches(name)?;
        Ok(!exclude.matches(name)? && is_included)
    }

    /// The patterns that have matched nothing so far.
    pub fn dead(&self) -> Vec<&str> {
        let dead = self.patterns.iter().filter(|pattern| !pattern.has_matched());
        dead.map(|pattern| pattern.text.as_str()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_segments() {
        let name = "model.layers.10.mlp.shared_experts.up_proj.weight";
        let matches = |pattern: &str| {
            Pattern::new(pattern, &mut RegexBudget::default()).unwrap().matches(name).unwrap()
        };
        for pattern in [
            "layers.10",
            "layers.*.mlp",
            "*_experts",
            "model.**.up_proj",
            "mlp.**.shared_experts",
            "layers.{2,8..11}",
            "{gate,up}_proj",
            "layers.1[0-9]",
            "mlp.",
            "weight",
            r"re:.*\.up_proj",
            r"re:(?!head).*",
        ] {
            assert!(matches(pattern), "{pattern}");
        }
        for pattern in [
            "layers.1",
            "experts",
            "model.*.mlp",
            "layers.?",
            "proj",
            "layers.{0..9}",
            "re:layers",
            "re:model",
        ] {
            assert!(!matches(pattern), "{pattern}");
        }
        for pattern in ["", "a{b", "{9..1}", r"a\.b", "re:(", "re:a)|(b"] {
            assert!(Pattern::new(pattern, &mut RegexBudget::default()).is_err(), "{pattern}");
        }
    }
}
