//! Why ranks cannot be merged or made.

use ckptforge_engine::{Error, Result, some_of};

use crate::keymap::{Facts, KeyMap, Sharing};
use crate::obstacle::Obstacle;

#[derive(Debug, thiserror::Error)]
pub(super) enum RankError {
    #[error(
        "no built-in map says how the ranks share these tensors: {}; give `rename --map` one with a [ranks] table",
        some_of(.0)
    )]
    NoMap(Vec<String>),
    #[error(
        "`{param}` is {value}, which cannot be divided among {ranks} ranks; the number of ranks must divide it"
    )]
    Indivisible { ranks: usize, param: String, value: usize },
    #[error(
        "a layer's {experts} experts cannot be divided among {ranks} ranks; the number of ranks must divide that"
    )]
    UnevenExperts { ranks: usize, experts: usize },
    #[error("cannot split {} among {ranks} ranks: {why}; fewer ranks may work", some_of(names))]
    Unsplittable { ranks: usize, names: Vec<String>, why: Obstacle },
    #[error("cannot merge {} from the ranks: {why}", some_of(names))]
    Unmergeable { names: Vec<String>, why: Obstacle },
    #[error(
        "the ranks together have {found} rows of `{name}`, where the config gives {expected}; a rank's file is missing"
    )]
    TooFewRanks { name: String, found: usize, expected: usize },
    #[error("some ranks lack tensors that each should have: {}; the files are not of one model", some_of(.0))]
    Lacking(Vec<String>),
    #[error(
        "rank {rank} and rank 0 should hold the same `{name}`, but their copies differ; the files are not of one model, or the key map's [ranks] should split it"
    )]
    CopiesDiffer { name: String, rank: usize },
}

/// Fails unless `ranks` divides each param that the map lists, as far as the config gives them.
pub(super) fn check_divides(map: &KeyMap, sharing: &Sharing, facts: &Facts, ranks: usize) -> Result<()> {
    for param in &sharing.divides {
        if let Some(value) = map.param(param, facts).filter(|value| !value.is_multiple_of(ranks)) {
            return Err(Error::rejected(RankError::Indivisible { ranks, param: param.clone(), value }));
        }
    }
    Ok(())
}
