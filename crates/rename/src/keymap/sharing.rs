//! Which tensors tensor-parallel ranks split, deal out or copy.

use indexmap::IndexMap;

use super::definition::{Names, Ranks};
use super::error::TemplateError;
use super::template::{Captures, Templates};

const EXPERT: &str = "expert";

/// A map's `[ranks]`, compiled.
pub struct Sharing {
    pub dialect: usize,
    pub divides: Vec<String>,
    pub rows: IndexMap<String, Vec<String>>,
    /// The names of all the splits, and the split that each belongs to.
    split_names: Templates,
    splits: Vec<Split>,
    dealt: Templates,
    plain: Templates,
}

#[derive(Clone)]
struct Split {
    axis: usize,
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
        let split_names = Templates::new(ranks.split.iter().flat_map(|split| &split.names), declared)?;
        let mut splits = Vec::new();
        for split in ranks.split {
            let own = Split { axis: split.axis, if_shorter_than: split.if_shorter_than };
            splits.extend(std::iter::repeat_n(own, split.names.len()));
        }
        let dealt = Templates::new(&ranks.dealt, declared)?;
        if let Some(template) = dealt.all.iter().find(|template| !template.placeholders().contains(EXPERT)) {
            return Err(TemplateError::NoExpert(template.text.clone()));
        }
        Ok(Sharing {
            dialect,
            divides: ranks.divides,
            rows: ranks.rows,
            split_names,
            splits,
            dealt,
            plain: Templates::new(&ranks.plain, declared)?,
        })
    }

    /// `is_shorter` says whether the weight is shorter on an axis than another tensor is long.
    pub fn share_of(&self, name: &str, is_shorter: impl Fn(usize, &str) -> bool) -> Share {
        let dealt = |(index, mut captures): (usize, Captures)| {
            let expert = captures.insert(EXPERT.into(), "0".into())?.parse().ok()?;
            Some(Share::Dealt { kind: self.dealt.all[index].fill(&captures), expert })
        };
        let applies =
            |split: &&Split| split.if_shorter_than.as_ref().is_none_or(|other| is_shorter(split.axis, other));
        let split = || {
            let mut splits = self.split_names.matching(name).map(|(index, _)| &self.splits[index]);
            splits.find(applies).map(|split| Share::Split { axis: split.axis })
        };
        self.dealt.matching(name).find_map(dealt).or_else(split).unwrap_or(Share::Copied)
    }

    pub fn holds_plain(&self, name: &str) -> bool {
        self.plain.any_matches(name)
    }
}
