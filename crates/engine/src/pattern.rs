//! `PAT`: a glob on whole segments, or `re:` and a regex for the whole module name.

use std::cell::Cell;

use fancy_regex::Regex;

use crate::error::{Error, Result};
use crate::names;

#[derive(Debug, thiserror::Error)]
#[error("bad pattern `{pattern}`: {problem}")]
struct BadPattern {
    pattern: String,
    problem: String,
}

fn bad(pattern: &str, problem: impl ToString) -> Error {
    Error::rejected(BadPattern { pattern: pattern.into(), problem: problem.to_string() })
}

/// A compiled pattern or regex, which remembers whether it ever matched.
pub struct Pattern {
    pub text: String,
    regex: Regex,
    is_for_modules: bool,
    has_matched: Cell<bool>,
}

/// A regex in Python's syntax that must match a whole name, as `re.fullmatch` does.
pub fn full_match(regex: &str) -> Result<Pattern> {
    // Checked alone first, so that a stray bracket cannot close the group around it.
    fancy_regex::Expr::parse_tree(regex).map_err(|error| bad(regex, error))?;
    Pattern::compile(regex, &format!(r"\A(?:{regex})\z"), false)
}

impl Pattern {
    pub fn new(text: &str) -> Result<Pattern> {
        match text.strip_prefix("re:") {
            Some(regex) => Ok(Pattern { text: text.into(), is_for_modules: true, ..full_match(regex)? }),
            None => {
                let regex = translate(text.trim_matches('.')).map_err(|problem| bad(text, problem))?;
                Pattern::compile(text, &format!(r"(?:\A|\.){regex}(?:\.|\z)"), false)
            }
        }
    }

    /// An entry of a config's list of modules: a regex anchored at the start, or a part of a name
    /// in which `*` crosses dots.
    pub fn from_config(entry: &str) -> Result<Pattern> {
        match entry.strip_prefix("re:") {
            Some(regex) => full_match(&format!("(?:{regex}).*")),
            None => Pattern::new(&entry.replace('*', "**")),
        }
    }

    fn compile(text: &str, regex: &str, is_for_modules: bool) -> Result<Pattern> {
        let regex = Regex::new(regex).map_err(|error| bad(text, error))?;
        Ok(Pattern { text: text.into(), regex, is_for_modules, has_matched: Cell::new(false) })
    }

    pub fn matches(&self, name: &str) -> Result<bool> {
        let test = |name: &str| self.regex.is_match(name).map_err(|error| bad(&self.text, error));
        let module = names::parent(name).filter(|_| self.is_for_modules);
        let matches = test(name)? || module.map_or(Ok(false), test)?;
        self.has_matched.set(self.has_matched.get() || matches);
        Ok(matches)
    }

    pub fn has_matched(&self) -> bool {
        self.has_matched.get()
    }
}

/// The regex for a glob. Braces list choices and ranges, as the summary prints them.
fn translate(glob: &str) -> Result<String, &'static str> {
    if glob.is_empty() {
        return Err("it is empty");
    }
    let (mut regex, mut rest) = (String::new(), glob);
    while let Some(next) = rest.chars().next() {
        let (part, len) = match next {
            '*' if rest.starts_with("**.") && (regex.is_empty() || regex.ends_with('.')) => {
                (r"(?:.*\.)?".into(), 3)
            }
            '*' if rest.starts_with("**") => (".*".into(), 2),
            '*' => ("[^.]*".into(), 1),
            '?' => ("[^.]".into(), 1),
            '[' => {
                let end = rest.find(']').ok_or("`[` is never closed")?;
                (rest[..=end].replacen("[!", "[^.", 1), end + 1)
            }
            '{' => {
                let end = rest.find('}').ok_or("`{` is never closed")?;
                let choices = rest[1..end].split(',').map(translate_choice).collect::<Result<Vec<_>, _>>()?;
                (format!("(?:{})", choices.join("|")), end + 1)
            }
            '\\' => return Err("a glob has no `\\`; begin a regex with `re:`"),
            _ => (fancy_regex::escape(&rest[..next.len_utf8()]).into_owned(), next.len_utf8()),
        };
        regex.push_str(&part);
        rest = &rest[len..];
    }
    Ok(regex)
}

fn translate_choice(choice: &str) -> Result<String, &'static str> {
    match choice.split_once("..").map(|(first, last)| (names::number(first), names::number(last))) {
        None => translate(choice.trim()),
        Some((Some(first), Some(last))) if first <= last && last - first < 10_000 => {
            Ok((first..=last).map(|number| number.to_string()).collect::<Vec<_>>().join("|"))
        }
        Some(_) => Err("a range is two rising numbers less than 10000 apart, as in {0..7}"),
    }
}

/// All the patterns of one option.
pub struct Patterns(pub Vec<Pattern>);

impl Patterns {
    pub fn new(texts: &[String]) -> Result<Patterns> {
        texts.iter().map(|text| Pattern::new(text)).collect::<Result<_>>().map(Patterns)
    }

    /// Whether any matches. All are tried, so that each knows if it is dead.
    pub fn matches(&self, name: &str) -> Result<bool> {
        self.0.iter().try_fold(false, |any, pattern| Ok(pattern.matches(name)? || any))
    }

    /// Whether `name` is included, as all is by no patterns, and not in `exclude`.
    pub fn admits(&self, exclude: &Patterns, name: &str) -> Result<bool> {
        let is_included = self.0.is_empty() || self.matches(name)?;
        Ok(!exclude.matches(name)? && is_included)
    }

    /// Those that have matched nothing.
    pub fn dead(&self) -> Vec<&str> {
        self.0.iter().filter(|pattern| !pattern.has_matched()).map(|pattern| pattern.text.as_str()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_segments() {
        let name = "model.layers.10.mlp.shared_experts.up_proj.weight";
        let matches = |pattern: &str| Pattern::new(pattern).unwrap().matches(name).unwrap();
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
            r"re:(?!lm_head).*",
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
            assert!(Pattern::new(pattern).is_err(), "{pattern}");
        }
    }
}
