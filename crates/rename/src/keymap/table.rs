//! A compiled key map, and how it reads a name.

use std::sync::OnceLock;

use ckptforge_engine::Shortlist;
use indexmap::IndexMap;

use super::definition::{ConfigRecipe, Dialect, Interleave, Number, OwnConfig, Reshape};
use super::formula::Formula;
use super::shape_config::Section;
use super::sharing::Sharing;
use super::template::{Captures, FEW_TEMPLATES, Template, Templates};
use crate::operation::{Operation, Operations};

pub struct KeyMap {
    pub name: String,
    pub about: String,
    pub dialects: IndexMap<String, Dialect>,
    pub(super) extends: Option<String>,
    pub(super) model_types: Vec<String>,
    pub(super) params_keys: Vec<String>,
    pub(super) not_for: Vec<String>,
    pub(super) params: IndexMap<String, Vec<String>>,
    pub(super) rules: Vec<Rule>,
    /// For each dialect, the rules that may match a name. Each is made when it is first needed.
    pub(super) shortlists: Vec<OnceLock<Shortlist>>,
    pub(super) requires: Templates,
    pub(super) carry: Templates,
    pub(super) never_carry: Templates,
    pub(super) config: Vec<ConfigRecipe>,
    pub(super) shape_config: Vec<Section>,
    pub(super) own_config: Option<OwnConfig>,
    pub sharing: Option<Sharing>,
}

pub(super) struct Rule {
    /// The cell of each dialect, or `None` where the dialect has no such tensor.
    pub(super) cells: Vec<Option<Cell>>,
    /// The parts' shares of a tensor that joins them.
    pub(super) sizes: Vec<Number>,
    pub(super) axis: usize,
    /// The placeholder that counts from 0, and that a stacked cell lacks.
    pub(super) stack: Option<String>,
    pub(super) count: Option<Number>,
}

pub(super) struct Cell {
    /// The names to write, and then each alias. A spelling has a name for each part, or one for all parts.
    pub(super) spellings: Vec<Vec<Template>>,
    /// What must hold of a source in this dialect for the rule to apply.
    pub(super) conditions: Vec<Formula>,
    pub(super) form: Form,
}

impl Cell {
    /// Every name of the cell, aliases included.
    pub(super) fn templates(&self) -> impl Iterator<Item = &Template> {
        self.spellings.iter().flatten()
    }
}

/// The permutation of each attention head's rows from one RoPE layout to the other.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Rope {
    pub(super) head_size: Number,
    /// The number of heads, which only serves to check `head_size`.
    pub(super) heads: Option<Number>,
}

/// How a dialect arranges a rule's parts. The fields are in the order in which they are applied.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Form {
    pub(super) rope: Option<Rope>,
    pub(super) swaps_halves: bool,
    pub(super) is_joined: bool,
    pub(super) interleave: Interleave,
    pub(super) is_transposed: bool,
    pub(super) reshape: Option<Reshape>,
    pub(super) is_stacked: bool,
    /// Whether the stack runs along the rows, with no new axis.
    pub(super) is_flat: bool,
}

impl Form {
    /// What going from this form to `target` does to a tensor, leaving out what the two have in common.
    pub(super) fn operations(&self, target: &Form) -> Operations {
        let done = [
            (Operation::Unstack, self.is_stacked && !target.is_stacked),
            (Operation::Split, self.is_joined && !target.is_joined),
            (Operation::Rope, self.rope != target.rope),
            (Operation::SwapHalves, self.swaps_halves != target.swaps_halves),
            (Operation::Join, target.is_joined && !self.is_joined),
            (
                Operation::Interleave,
                self.interleave != target.interleave && target.interleave != Interleave::default(),
            ),
            (
                Operation::Deinterleave,
                self.interleave != target.interleave && self.interleave != Interleave::default(),
            ),
            (Operation::Transpose, self.is_transposed != target.is_transposed),
            (
                Operation::Reshape,
                self.reshape != target.reshape
                    || (self.is_flat != target.is_flat && self.is_stacked == target.is_stacked),
            ),
            (Operation::Stack, target.is_stacked && !self.is_stacked),
        ];
        done.into_iter().filter(|(_, is_done)| *is_done).map(|(operation, _)| operation).collect()
    }
}

/// What a name means in one dialect.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Reading {
    pub(super) rule: usize,
    pub(super) captures: Captures,
    /// Which of the cell's names it is.
    pub(super) part: usize,
}

impl KeyMap {
    /// Reads `name` by the first rule that matches it, whatever its conditions. Also returns whether it
    /// matched an alias.
    pub(super) fn read(&self, dialect: usize, name: &str) -> Option<(Reading, bool)> {
        self.readings(dialect, name).next()
    }

    /// `name` without any of the dialect's optional prefixes.
    pub(super) fn bare<'a>(&self, dialect: usize, name: &'a str) -> &'a str {
        let mut prefixes = self.dialects[dialect].optional_prefixes.iter();
        prefixes.find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
    }

    /// Reads `name` by each rule that matches it.
    pub(super) fn readings(&self, dialect: usize, name: &str) -> impl Iterator<Item = (Reading, bool)> {
        let bare = self.bare(dialect, name);
        let sketches = |rule: &Rule| {
            rule.cells[dialect].iter().flat_map(Cell::templates).map(Template::sketch).collect()
        };
        let shortlist =
            self.shortlists[dialect].get_or_init(|| Shortlist::new(&self.rules, FEW_TEMPLATES, sketches));
        shortlist.of([bare]).filter_map(move |rule| {
            let cells = &self.rules[rule].cells;
            cells[dialect].as_ref()?.spellings.iter().enumerate().find_map(|(spelling, templates)| {
                let (part, captures) = templates
                    .iter()
                    .enumerate()
                    .find_map(|(part, template)| Some((part, template.matches(bare)?)))?;
                // With `{layer-1}` in any cell, the rule is not for layer 0.
                let mut written = cells.iter().flatten().flat_map(|cell| &cell.spellings[0]);
                let is_in_range = written.all(|template| template.can_fill(&captures));
                is_in_range.then_some((Reading { rule, captures, part }, spelling > 0))
            })
        })
    }

    pub(super) fn carries(&self, name: &str) -> bool {
        self.carry.any_matches(name) && !self.never_carry.any_matches(name)
    }

    pub fn dialect_name(&self, dialect: usize) -> &str {
        self.dialects.get_index(dialect).map_or("", |(name, _)| name)
    }
}
