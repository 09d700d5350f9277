//! One entry of a list of modules, in the form that is cheapest to match.

use fancy_regex::{Assertion, Expr};

use super::wildcard::{self, Token};
use crate::findings::Fault;

const MOST_REGEX_BYTES: usize = 1 << 16;

#[derive(Debug)]
pub(crate) enum Rule {
    Wildcard(Vec<Token>),
    /// `outline` matches every name that `source` does, and perhaps more.
    Regex {
        source: String,
        outline: Vec<Token>,
    },
    /// An entry that ckptforge cannot match as the loader would.
    Unsupported,
}

impl Rule {
    pub fn exact(name: &str) -> Rule {
        Rule::Wildcard(wildcard::literal(name).collect())
    }

    pub fn prefix(text: &str) -> Rule {
        Rule::Wildcard(wildcard::literal(text).chain([Token::Many]).collect())
    }

    pub fn suffix(text: &str) -> Rule {
        Rule::Wildcard([Token::Many].into_iter().chain(wildcard::literal(text)).collect())
    }

    pub fn substring(text: &str) -> Rule {
        Rule::Wildcard(
            [Token::Many].into_iter().chain(wildcard::literal(text)).chain([Token::Many]).collect(),
        )
    }

    /// As Python's `fnmatch`.
    pub fn fnmatch(pattern: &str) -> Rule {
        if pattern.contains('[') {
            Rule::Unsupported
        } else {
            Rule::Wildcard(wildcard::from_fnmatch(pattern))
        }
    }

    /// As Python's `re.match`, which anchors only the start.
    pub fn regex_at_start(regex: &str) -> Result<Rule, Fault> {
        Rule::regex(regex, false)
    }

    /// As Python's `re.fullmatch`.
    pub fn regex_whole(regex: &str) -> Result<Rule, Fault> {
        Rule::regex(regex, true)
    }

    fn regex(regex: &str, is_whole: bool) -> Result<Rule, Fault> {
        if regex.len() > MOST_REGEX_BYTES {
            return Ok(Rule::Unsupported);
        }
        let tree =
            Expr::parse_tree(regex).map_err(|error| Fault::malformed(format!("`{regex}`: {error}")))?;
        if calls_a_group(&tree.expr) {
            return Ok(Rule::Unsupported);
        }
        let mut parts = match &tree.expr {
            Expr::Concat(parts) => parts.as_slice(),
            single => std::slice::from_ref(single),
        };
        let mut is_anchored_at_end = is_whole;
        if let [Expr::Assertion(Assertion::StartText), rest @ ..] = parts {
            parts = rest;
        }
        if let [rest @ .., Expr::Assertion(Assertion::EndText)] = parts {
            parts = rest;
            is_anchored_at_end = true;
        }
        let mut outline = Vec::new();
        let mut is_exact = true;
        for part in parts {
            match part {
                Expr::Literal { val, casei: false } => outline.extend(wildcard::literal(val)),
                Expr::Any { .. } => outline.push(Token::One),
                Expr::Repeat { child, lo: 0, hi: usize::MAX, .. } if matches!(**child, Expr::Any { .. }) => {
                    outline.push(Token::Many)
                }
                _ => {
                    outline.push(Token::Many);
                    is_exact = false;
                }
            }
        }
        if !is_anchored_at_end {
            outline.push(Token::Many);
        }
        if is_exact {
            return Ok(Rule::Wildcard(outline));
        }
        let end = if is_whole { r"\z" } else { "" };
        Ok(Rule::Regex { source: format!(r"\A(?:{regex}){end}"), outline })
    }

    pub(super) fn outline(&self) -> &[Token] {
        match self {
            Rule::Wildcard(outline) | Rule::Regex { outline, .. } => outline,
            Rule::Unsupported => &[],
        }
    }
}

/// Python has no subroutine calls, and compiling them can take exponential time.
fn calls_a_group(expr: &Expr) -> bool {
    matches!(expr, Expr::SubroutineCall(_)) || expr.children_iter().any(calls_a_group)
}
