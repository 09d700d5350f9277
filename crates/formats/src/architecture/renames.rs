//! The rules by which transformers renames, joins and cuts a file's tensors as it loads them.

use std::borrow::Cow;

use fancy_regex::Regex;
use serde::Deserialize;

use super::templates::beneath;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RuleText {
    /// One regex for each tensor that the rule takes.
    from: Vec<String>,
    /// What replaces the match, for each tensor that it gives. `\1` is the regex's first group.
    to: Vec<String>,
    op: Option<Operation>,
    /// The module within which the rule applies. The regexes see only the rest of a name.
    scope: Option<String>,
}

/// What a rule does to the tensors, besides renaming them.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Operation {
    /// Each expert's parts are joined, and the experts are stacked.
    Stack,
    Join,
    Split,
    /// A stack is transposed if it has the other orientation.
    TransposeStack,
    /// Something that no key map can redo.
    Other,
}

pub(super) struct Rule {
    from: Vec<Regex>,
    to: Vec<String>,
    pub operation: Option<Operation>,
    /// With its final dot, unless it is empty.
    scope: Option<String>,
}

/// What a rule makes of one name.
pub(super) struct Applied {
    pub names: Vec<String>,
    /// Which of the rule's regexes matched.
    pub part: usize,
}

impl Rule {
    /// `within` is the scope of the part of a model whose rule this is.
    pub fn new(text: &RuleText, within: Option<&str>) -> Rule {
        let scopes = [within, text.scope.as_deref()].into_iter().flatten();
        let dotted = |scope: &str| if scope.is_empty() { String::new() } else { format!("{scope}.") };
        Rule {
            from: text.from.iter().map(|regex| Regex::new(regex).expect("a valid built-in regex")).collect(),
            to: text.to.clone(),
            operation: text.op,
            scope: scopes.map(dotted).reduce(|outer, inner| outer + &inner),
        }
    }

    /// Whether it makes several weights of one.
    pub fn cuts_a_weight(&self) -> bool {
        self.to.len() > 1 && self.to[0].ends_with("weight")
    }

    /// A scope counts from the base model, which a name may or may not have the `prefix` of.
    pub fn apply(&self, name: &str, prefix: &str) -> Option<Applied> {
        let rest = match &self.scope {
            Some(scope) => {
                let in_base = beneath(name, prefix).and_then(|rest| rest.strip_prefix(scope));
                in_base.or(name.strip_prefix(scope))?
            }
            None => name,
        };
        let (part, regex) =
            self.from.iter().enumerate().find(|(_, regex)| regex.is_match(rest).unwrap_or(false))?;
        let captures = regex.captures(rest).ok()??;
        let whole = captures.get(0)?;
        let group = captures.get(1).map_or("", |group| group.as_str());
        let before = &name[..name.len() - rest.len() + whole.start()];
        let rename = |to: &String| [before, &to.replace(r"\1", group), &rest[whole.end()..]].concat();
        Some(Applied { names: self.to.iter().map(rename).collect(), part })
    }
}

/// `name` after every rule that only renames, in their order.
pub(super) fn rename<'a>(rules: &[Rule], name: &'a str, prefix: &str) -> Cow<'a, str> {
    let mut name = Cow::Borrowed(name);
    for rule in rules.iter().filter(|rule| rule.operation.is_none()) {
        if let Some(mut applied) = rule.apply(&name, prefix) {
            name = applied.names.swap_remove(0).into();
        }
    }
    name
}

/// The rules that transformers applies to every model, for files from its earliest versions.
pub(super) fn legacy() -> Vec<Rule> {
    #[derive(Deserialize)]
    struct Legacy {
        rules: Vec<RuleText>,
    }
    let legacy: Legacy = toml::from_str(include_str!("../../../../mappings/models/legacy.toml"))
        .expect("a valid built-in table");
    legacy.rules.iter().map(|rule| Rule::new(rule, None)).collect()
}
