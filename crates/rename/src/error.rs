//! Why a rename is refused.

use ckptforge_engine::some_of;

#[derive(Debug, thiserror::Error)]
pub enum RenameError {
    #[error("{0} needs --map")]
    NeedsMap(&'static str),
    #[error("the key map has no entry for {}; add entries, or pass --unmapped keep or --unmapped drop", some_of(.0))]
    Unmapped(Vec<String>),
    #[error("the key map cannot be reversed: both `{first}` and `{second}` map to `{target}`")]
    Irreversible { first: String, second: String, target: String },
    #[error("two names reach one target: {}; give each its own, or --drop one", some_of(.0))]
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
