//! Which tensors tensor-parallel ranks split, deal out or copy.

use indexmap::IndexMap;

use super::definition::{Names, Ranks};
use super::error::TemplateError;
use super::template::{Captures, Template};

const EXPERT: &str = "expert";

/// A map's `[ranks]`, compiled.
pub struct Sharing {
    pub dialect: usize,
    pub divides: Vec<String>,
    pub rows: IndexMap<String, Vec<String>>,
    splits: Vec<Split>,
    dealt: Vec<Template>,
    plain: Vec<Template>,
}

struct Split {
    axis: usize,
    names: Vec<Template>,
    if_shorter_than: Option<String>,
}

/// What the ranks do with one weight.
#[derive(PartialEq)]
pub enum Share {
    Copied,
    Split {
        axis: usize,
    },
    /// It goes whole to one rank. `kind` is the same for this weight of each expert in the layer.
    Dealt {
        kind: String,
        expert: usize,
    },
}

impl Sharing {
    pub(super) fn new(
        ranks: Ranks,
        dialect: usize,
        declared: &IndexMap<String, Names>,
    ) -> Result<Sharing, TemplateError> {
        let templates = |texts: &[String]| {
            texts.iter().map(|text| Template::new(text, declared)).collect::<Result<Vec<_>, _>>()
        };
        let mut splits = Vec::new();
        for split in ranks.split {
            splits.push(Split {
                axis: split.axis,
                names: templates(&split.names)?,
                if_shorter_than: split.if_shorter_than,
            });
        }
        let dealt = templates(&ranks.dealt)?;
        if let Some(template) = dealt.iter().find(|template| !template.placeholders().contains(EXPERT)) {
            return Err(TemplateError::NoExpert(template.text.clone()));
        }
        Ok(Sharing {
            dialect,
            divides: ranks.divides,
            rows: ranks.rows,
            splits,
            dealt,
            plain: templates(&ranks.plain)?,
        })
    }

    /// `is_shorter` says whether the weight is shorter on an axis than another tensor is long.
    pub fn share_of(&self, name: &str, is_shorter: impl Fn(usize, &str) -> bool) -> Share {
        let dealt = |template: &Template| {
            let mut captures: Captures = template.matches(name)?;
            let expert = captures.insert(EXPERT.into(), "0".into())?.parse().ok()?;
            Some(Share::Dealt { kind: template.fill(&captures), expert })
        };
        let applies = |split: &&Split| {
            any_matches(&split.names, name)
                && split.if_shorter_than.as_ref().is_none_or(|other| is_shorter(split.axis, other))
        };
        let split = || self.splits.iter().find(applies).map(|split| Share::Split { axis: split.axis });
        self.dealt.iter().find_map(dealt).or_else(split).unwrap_or(Share::Copied)
    }

    pub fn holds_plain(&self, name: &str) -> bool {
        any_matches(&self.plain, name)
    }
}

fn any_matches(templates: &[Template], name: &str) -> bool {
    templates.iter().any(|template| template.matches(name).is_some())
}
