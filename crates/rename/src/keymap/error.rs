//! Why the definition of a key map is refused.

use ckptforge_engine::limits::Exceeded;
use ckptforge_engine::{ParseError, clipped};

/// A fault in a map. The message follows the name of the map's file.
#[derive(Debug, thiserror::Error)]
pub enum MapError {
    #[error(transparent)]
    Parse(#[from] ParseError),
    #[error("it extends `{0}`, which is not a built-in map")]
    UnknownBase(String),
    #[error("it has {0}")]
    Limit(Exceeded),
    #[error("a dialect's `file` must be a plain name, such as `model`")]
    FileNotPlain,
    #[error("a dialect's `like` names `{0}`, which is not a dialect defined before it")]
    UnknownLike(String),
    #[error("{table} is for `{dialect}`, which is not a dialect of this map")]
    NoSuchDialect { table: &'static str, dialect: String },
    #[error(
        "the `file` of [own-config] must be a JSON file within the model's folder, and not its config.json"
    )]
    OwnConfigFile,
    #[error("a [[shape-config]]: {0}")]
    ShapeConfig(#[from] FormulaError),
    /// A fault in an entry of `carry`, `never-carry`, `requires` or `[ranks]`.
    #[error(transparent)]
    Carry(#[from] TemplateError),
    /// `group` and `rule` count from 1.
    #[error("group {group}, rule {rule}: {problem}")]
    Rule { group: usize, rule: usize, problem: RuleError },
    #[error("it needs two [dialect.NAME] tables or more, and a [[group]] of rules")]
    TooSmall,
}

/// A fault in one rule of a map.
#[derive(Debug, thiserror::Error)]
pub enum RuleError {
    #[error("`{0}` is neither a dialect nor one of stack, count, sizes and axis")]
    UnknownKey(String),
    #[error("it has {sizes} sizes for {parts} parts")]
    SizeCount { sizes: usize, parts: usize },
    #[error("it has no names")]
    NoNames,
    #[error(
        "`{name}` and `{first}` have different placeholders; if one of them is a stack, name its placeholder with `stack`"
    )]
    Placeholders { name: String, first: String },
    #[error("a cell and each of its aliases must have one name, or one for each of the {parts} parts")]
    NameCount { parts: usize },
    #[error("the placeholder of a `stack` must be a number")]
    StackNotNumber,
    #[error("`flat` is for a stacked cell, in a rule with a `count`")]
    MisplacedFlat,
    #[error("the placeholder of a `stack` counts up from 0, so it cannot be part of a subtraction")]
    NegativeStack,
    #[error("`interleave` is for a cell with one name, in a rule with several parts")]
    MisplacedInterleave,
    #[error("each side of a `reshape` is a size, a param, 0 or -1, and a shape has at most one -1")]
    BadReshape,
    #[error("`heads` goes with `rope`")]
    HeadsWithoutRope,
    #[error("its group's `when`: {0}")]
    Condition(#[from] FormulaError),
    #[error(transparent)]
    Template(#[from] TemplateError),
}

/// A fault in a formula.
#[derive(Debug, thiserror::Error)]
pub enum FormulaError {
    #[error("`{}` is not a formula; put `*`, `/` or `==` between terms, with a space on each side", clipped(.0))]
    Malformed(String),
    #[error(
        "`{}` is none of: a number, a key, TENSOR[AXIS], sqrt(TENSOR[AXIS]), has(NAME), lacks(NAME), blocks(MODULE), numbers(NAME with one placeholder)",
        clipped(.0)
    )]
    UnknownTerm(String),
    #[error("nothing gives a value to `{{{name}}}` in `{}`", clipped(text))]
    Placeholder { name: String, text: String },
    #[error(transparent)]
    Template(#[from] TemplateError),
}

/// A fault in a name with placeholders.
#[derive(Debug, thiserror::Error)]
pub enum TemplateError {
    #[error("`{}` has {limit}", clipped(text))]
    TooLong { text: String, limit: Exceeded },
    #[error("`{0}` has a `{{` that is never closed")]
    Unclosed(String),
    #[error(
        "`{{{name}}}` in `{text}` is not a placeholder; give it a name, such as `{{layer}}` or `{{2*layer+1}}`, and list any choices under [placeholders]"
    )]
    BadName { name: String, text: String },
    #[error(
        "the placeholder `{0}` is declared under [placeholders], so it is not a number, and takes no arithmetic"
    )]
    NotANumber(String),
    #[error(r#"the placeholder `{0}` must be "*", "**" or a list of choices"#)]
    BadDeclaration(String),
    #[error("`{0}` is dealt out to the ranks, so it needs the placeholder `{{expert}}`")]
    NoExpert(String),
    #[error("`{text}` has {limit}")]
    TooManyWildcards { text: String, limit: Exceeded },
    #[error(r#"`{0}` has a `*`; write a placeholder, and declare it as "*" or "**" under [placeholders]"#)]
    Star(String),
}
