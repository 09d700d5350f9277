//! Key maps as tables: a column for each dialect, and a rule for each kind of tensor.
//!
//! A rule stands for one or more parts, such as an expert's gate and up. Each cell says how its
//! dialect stores them, so any cell can be undone, and any other applied.

mod apply;
pub mod builtin;
mod compile;
mod config;
mod definition;
pub mod detect;
mod experts;
mod params;
mod template;

use indexmap::IndexMap;

pub use self::apply::Translation;
use self::definition::{ConfigRecipe, Dialect, Number};
pub use self::params::Facts;
use self::template::{Captures, Template};

pub struct KeyMap {
    pub name: String,
    pub about: String,
    pub dialects: IndexMap<String, Dialect>,
    extends: Option<String>,
    model_types: Vec<String>,
    params_keys: Vec<String>,
    not_for: Vec<String>,
    params: IndexMap<String, Vec<String>>,
    rules: Vec<Rule>,
    carry: Vec<Template>,
    never_carry: Vec<Template>,
    config: Vec<ConfigRecipe>,
}

struct Rule {
    /// By dialect; `None` where the dialect has no such tensor.
    cells: Vec<Option<Cell>>,
    /// The parts' shares of a tensor that joins them.
    sizes: Vec<Number>,
    axis: usize,
    /// The placeholder that counts from 0, and that a stacked cell lacks.
    stack: Option<String>,
    count: Option<Number>,
}

struct Cell {
    /// The names to write, and then the aliases: one name for each part, or one for all.
    spellings: Vec<Vec<Template>>,
    form: Form,
}

/// How a dialect arranges a rule's parts, in the order in which that is done.
#[derive(Clone, PartialEq, Eq)]
struct Form {
    /// The size of a head, and the number of heads to check it against.
    rope: Option<(Number, Option<Number>)>,
    swaps_halves: bool,
    is_joined: bool,
    is_transposed: bool,
    is_stacked: bool,
    /// Stacked along the rows, with no new axis.
    is_flat: bool,
}

/// What a dialect takes a name for.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Reading {
    rule: usize,
    captures: Captures,
    /// Which of the cell's names it is.
    part: usize,
}

impl KeyMap {
    /// The first rule that matches, and whether by an alias.
    fn read(&self, dialect: usize, name: &str) -> Option<(Reading, bool)> {
        let bare = self.dialects[dialect]
            .optional_prefixes
            .iter()
            .find_map(|prefix| name.strip_prefix(prefix))
            .unwrap_or(name);
        self.rules.iter().enumerate().find_map(|(rule, Rule { cells, .. })| {
            cells[dialect].as_ref()?.spellings.iter().enumerate().find_map(|(spelling, templates)| {
                let (part, captures) = templates
                    .iter()
                    .enumerate()
                    .find_map(|(part, template)| Some((part, template.matches(bare)?)))?;
                Some((Reading { rule, captures, part }, spelling > 0))
            })
        })
    }

    fn carries(&self, name: &str) -> bool {
        let any = |templates: &[Template]| templates.iter().any(|template| template.matches(name).is_some());
        any(&self.carry) && !any(&self.never_carry)
    }

    fn dialect_name(&self, dialect: usize) -> &str {
        self.dialects.get_index(dialect).map_or("", |(name, _)| name)
    }
}
