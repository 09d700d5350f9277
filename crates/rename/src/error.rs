//! Why a rename is refused.

use ckptforge_engine::some_of;

use crate::obstacle::Obstacle;

#[derive(Debug, thiserror::Error)]
pub enum RenameError {
    #[error("{option} needs {needs}")]
    Needs { option: &'static str, needs: &'static str },
    #[error("`{name}` is neither a file nor a built-in map ({})", known.join(", "))]
    NoSuchMap { name: String, known: Vec<&'static str> },
    #[error("{map} has no dialect `{dialect}`; it writes {}", known.join(", "))]
    NoSuchDialect { map: String, dialect: String, known: Vec<String> },
    #[error("--to must name the dialect to write: {}", .0.join(", "))]
    NoTarget(Vec<String>),
    #[error("no built-in map with the dialect {} knows these names; see `ckptforge maps`, or write one of your own", .0.join(" and "))]
    NoMap(Vec<String>),
    #[error(
        "no built-in map accounts for every name. The closest is {closest}, which lacks {}; --drop those, or pass --unmapped keep",
        some_of(lacking)
    )]
    NoMapFits { closest: String, lacking: Vec<String> },
    #[error("several built-in maps fit these names: {}; choose one with --map", .0.join(", "))]
    SeveralMaps(Vec<String>),
    #[error("{map} knows none of these names, in any dialect: {}", some_of(examples))]
    WrongFamily { map: String, examples: Vec<String> },
    #[error("{0} is not for this model type, which uses the same names for another arrangement")]
    NotFor(String),
    #[error(
        "the names mix dialects of {map}: {most}; but {others}. Choose one with --from, and --drop or keep the rest"
    )]
    Mixed { map: String, most: String, others: String },
    #[error(
        "the names fit both `{first}` and `{second}`, which mean different things by `{key}`; choose with --from"
    )]
    Ambiguous { key: String, first: String, second: String },
    #[error(
        "--ranks: no built-in map with a [ranks] table knows these names; give one of your own with --map"
    )]
    NoMapWithRanks,
    #[error("--ranks: {0} has no [ranks] table to say which tensors are split")]
    NoRanks(String),
    #[error("--ranks: the ranks have the dialect `{0}`; give that to --to, or leave --to out")]
    RanksDialect(String),
    #[error("there is a gap in the experts; missing: {}", some_of(.0))]
    Gap(Vec<String>),
    #[error("cannot convert {}: {why}", some_of(names))]
    Impossible { names: Vec<String>, why: Obstacle },
    #[error("--param {0}: expected NAME=N")]
    BadParam(String),
    #[error("--param {name}: {map} has no such param; it has {known:?}")]
    UnknownParam { name: String, map: String, known: Vec<String> },
    #[error("the key map has no entry for {}; add entries, --drop them, or pass --unmapped keep or --unmapped drop", some_of(.0))]
    Unmapped(Vec<String>),
    #[error("the key map cannot be reversed: both `{first}` and `{second}` map to `{target}`")]
    Irreversible { first: String, second: String, target: String },
    #[error("two tensors would get the same name: {}; give each its own, or --drop one", some_of(.0))]
    Collisions(Vec<String>),
    #[error("`{old}` would be named `{new}`, which a safetensors file cannot hold")]
    UnusableName { old: String, new: String },
    #[error("a quantised weight would lose its scales; rename or drop it whole: {}", some_of(.0))]
    Torn(Vec<String>),
    #[error("no tensor would be left")]
    NothingLeft,
    #[error("--sub `{regex}` `{template}`: {problem}")]
    BadSubstitution { regex: String, template: String, problem: String },
}
