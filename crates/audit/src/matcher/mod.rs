//! Matches names against a list of any length, in time that does not depend on that length.
//!
//! Each rule has a text that all its matches contain. One pass of Aho-Corasick over a name finds the few
//! rules whose text it holds, and only those are tried.

mod rule;
#[cfg(test)]
mod tests;
mod wildcard;

use std::cell::{Cell, OnceCell};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use fancy_regex::{Regex, RegexBuilder};

pub(crate) use self::rule::Rule;

/// These bound the memory and the time that a hostile list can take. Real lists stay far below them.
const MOST_REGEXES: usize = 1024;
const MOST_REGEX_MEMORY: usize = 1 << 18;
const MOST_BACKTRACKS: usize = 100_000;
const MOST_CANDIDATES: usize = 1024;

struct Entry<T> {
    rule: Rule,
    label: T,
    /// The compiled regex, which is made when a name first needs it.
    regex: OnceCell<Option<Regex>>,
}

/// Rules, each with a label of type `T`.
pub(crate) struct Matcher<T> {
    entries: Vec<Entry<T>>,
    index: Option<AhoCorasick>,
    compiled: Cell<usize>,
    has_given_up: Cell<bool>,
}

impl<T> Matcher<T> {
    pub fn new(rules: Vec<(Rule, T)>) -> Matcher<T> {
        let texts = rules.iter().map(|(rule, _)| wildcard::required_text(rule.outline()));
        let index = AhoCorasick::builder().kind(Some(AhoCorasickKind::NoncontiguousNFA)).build(texts).ok();
        let has_given_up = index.is_none() || rules.iter().any(|(rule, _)| matches!(rule, Rule::Unsupported));
        let entry = |(rule, label)| Entry { rule, label, regex: OnceCell::new() };
        Matcher {
            entries: rules.into_iter().map(entry).collect(),
            index,
            compiled: Cell::new(0),
            has_given_up: Cell::new(has_given_up),
        }
    }

    /// The labels of the rules that match `name`, in the order of the list.
    pub fn matches(&self, name: &str) -> Vec<&T> {
        let Some(index) = &self.index else { return Vec::new() };
        if self.entries.is_empty() || self.has_given_up() {
            return Vec::new();
        }
        let text: Vec<u8> = name.bytes().map(wildcard::normalized).collect();
        let mut candidates = Vec::new();
        for found in index.find_overlapping_iter(&text) {
            // An empty text is found at every position, and once is enough.
            if !found.is_empty() || found.start() == 0 {
                candidates.push(found.pattern().as_usize());
            }
            if candidates.len() > MOST_CANDIDATES {
                self.has_given_up.set(true);
                return Vec::new();
            }
        }
        candidates.sort_unstable();
        candidates.dedup();
        let entries = candidates.into_iter().map(|candidate| &self.entries[candidate]);
        entries.filter(|entry| self.is_match(entry, name)).map(|entry| &entry.label).collect()
    }

    /// Whether a rule could not be applied. No answer of this matcher can then be trusted.
    pub fn has_given_up(&self) -> bool {
        self.has_given_up.get()
    }

    fn is_match(&self, entry: &Entry<T>, name: &str) -> bool {
        if !wildcard::matches(entry.rule.outline(), name.as_bytes()) {
            return false;
        }
        let Rule::Regex { source, .. } = &entry.rule else { return true };
        let regex = entry.regex.get_or_init(|| self.compile(source));
        let answer = regex.as_ref().and_then(|regex| regex.is_match(name).ok());
        if answer.is_none() {
            self.has_given_up.set(true);
        }
        answer == Some(true)
    }

    fn compile(&self, source: &str) -> Option<Regex> {
        self.compiled.set(self.compiled.get() + 1);
        if self.compiled.get() > MOST_REGEXES {
            return None;
        }
        let mut builder = RegexBuilder::new(source);
        builder.backtrack_limit(MOST_BACKTRACKS).delegate_size_limit(MOST_REGEX_MEMORY).build().ok()
    }
}
