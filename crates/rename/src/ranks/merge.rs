//! From a folder of ranks to one checkpoint.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use ckptforge_engine::{
    Checkpoint, Dtype, Error, Origin, Patterns, PlanContext, Result, Spec, Tensor, names,
};
use ckptforge_formats::{Model, lift};

use super::copies::agreed;
use super::error::{RankError, check_divides};
use crate::choose::Map;
use crate::item::Item;
use crate::keymap::{Facts, KeyMap, Share, builtin};
use crate::obstacle::Obstacle;
use crate::options::Rename;
use crate::restructure::{Restructure, Seams};

type Tensors = BTreeMap<String, Tensor>;

/// Opens any checkpoint, and merges it lazily if it is a folder of ranks.
///
/// How the ranks share their tensors is taken from the first map that says so: one of `renames`, the one that
/// the folder was written by, or the built-in one that knows most of its names.
pub fn open(path: &Path, renames: &[&Rename]) -> Result<(Checkpoint, Origin)> {
    // A bad pattern is reported by its stage.
    let drop = renames.first().and_then(|rename| Patterns::new(&rename.drop).ok());
    let is_dropped = |name: &str| drop.as_ref().is_some_and(|drop| drop.matches(name).unwrap_or(false));
    let (mut checkpoint, mut origin) = Checkpoint::open_without(path, &is_dropped)?;
    let mut ranks: Vec<Tensors> = origin.ranks.iter().map(with_fp4_as_bytes).collect();
    if ranks.len() > 1 {
        let lifted =
            ranks.into_iter().map(|tensors| lift(Checkpoint { tensors, ..checkpoint.clone() }, &origin));
        let models: Vec<Model> = lifted.collect::<Result<_>>()?;
        let (map, given) = choose_map(&models[0], &origin, renames)?;
        let facts = Facts::new(&models[0], given)?;
        checkpoint.tensors = merge(models, &map, &facts)?;
        checkpoint.check_limits()?;
        check_rows(&checkpoint.tensors, &map, &facts).map_err(Error::rejected)?;
    } else if let Some(tensors) = ranks.pop() {
        checkpoint.tensors = tensors;
    } else if origin.may_be_first_rank() {
        let model = lift(checkpoint.clone(), &origin)?;
        if let Ok((map, given)) = choose_map(&model, &origin, renames) {
            origin.is_one_rank |= check_rows(&checkpoint.tensors, &map, &Facts::new(&model, given)?).is_err();
        }
    }
    Ok((checkpoint, origin))
}

/// Meta's file names do not state the number of ranks, so only the config shows that the last ones are missing.
fn check_rows(tensors: &Tensors, map: &KeyMap, facts: &Facts) -> Result<(), RankError> {
    for (name, params) in map.sharing.iter().flat_map(|sharing| &sharing.rows) {
        let expected =
            params.iter().try_fold(1usize, |product, param| product.checked_mul(map.param(param, facts)?));
        let found = tensors.get(name).and_then(|tensor| tensor.spec.shape.first().copied());
        if let Some((found, expected)) = found.zip(expected).filter(|(found, expected)| found < expected) {
            return Err(RankError::TooFewRanks { name: name.clone(), found, expected });
        }
    }
    Ok(())
}

/// A rank labels FP4 codes F4 and counts values. Every other checkpoint labels them I8 and counts bytes.
fn with_fp4_as_bytes(tensors: &Tensors) -> Tensors {
    let relabel = |tensor: &Tensor| match (tensor.spec.dtype, tensor.spec.shape.split_last()) {
        (Dtype::F4, Some((columns, rows))) if columns.is_multiple_of(2) => {
            tensor.clone().viewed_as(Spec::new(Dtype::I8, [rows, &[columns / 2]].concat()))
        }
        _ => tensor.clone(),
    };
    tensors.iter().map(|(name, tensor)| (name.clone(), relabel(tensor))).collect()
}

/// Returns a map that has a `[ranks]`, and the params that the user gave for it.
fn choose_map(
    first: &Model,
    origin: &Origin,
    renames: &[&Rename],
) -> Result<(KeyMap, BTreeMap<String, usize>)> {
    let keys: Vec<&str> = first.weights.keys().map(String::as_str).collect();
    let known =
        |map: &KeyMap| map.sharing.as_ref().map_or(0, |sharing| map.count_known(sharing.dialect, &keys));
    for rename in renames {
        // The stage reads its map again, and gives the warnings then.
        if let Map::Table(map) = Rename::clone(rename).read_map(&mut PlanContext::default())?
            && known(&map) > 0
        {
            return Ok((*map, rename.given_params()?));
        }
    }
    let stages = origin.manifest.iter().filter_map(|manifest| manifest.recipe["stage"].as_array()).flatten();
    let mut recorded = stages
        .filter(|stage| stage["ranks"].is_u64())
        .filter_map(|stage| KeyMap::new("", &stage["map"]).ok());
    let best =
        || builtin::all().into_iter().filter(|map| known(map) > 0).min_by_key(|map| Reverse(known(map)));
    let map = recorded.rfind(|map| known(map) > 0).or_else(best);
    Ok((map.ok_or_else(|| Error::rejected(RankError::NoMap(names::fold(&keys))))?, BTreeMap::new()))
}

fn merge(models: Vec<Model>, map: &KeyMap, facts: &Facts) -> Result<Tensors> {
    let sharing = map.sharing.as_ref().expect("only a map with ranks is chosen");
    let count = models.len();
    check_divides(map, sharing, facts, count)?;
    let restructure = Restructure::new(&models[0])?;
    let first_shapes = models[0].shapes();
    let mut held: BTreeMap<String, Vec<Item>> = BTreeMap::new();
    for (name, weight) in models.into_iter().flat_map(|model| model.weights) {
        held.entry(name.clone()).or_default().push(Item::new(name, weight));
    }

    let mut tensors = Tensors::new();
    let mut lacking = Vec::new();
    let mut refusals: BTreeMap<Obstacle, Vec<String>> = BTreeMap::new();
    for (name, items) in held {
        let is_shorter = |axis: usize, other: &str| {
            items[0].shape.get(axis) < first_shapes.get(other).and_then(|shape| shape.first())
        };
        let share = sharing.share_of(&name, is_shorter);
        let is_in_all = items.len() == count || matches!(share, Share::Dealt { .. });
        if !is_in_all || items.iter().any(|item| item.pieces.len() != items[0].pieces.len()) {
            lacking.push(name);
        } else if let Share::Split { axis } = share {
            match restructure.join(&items, Seams::along(axis), &vec![1; count]) {
                Ok(whole) => tensors.extend(whole.pieces.into_iter().map(|piece| (piece.name, piece.tensor))),
                Err(why) => refusals.entry(why).or_default().push(name),
            }
        } else {
            for (index, piece) in items[0].pieces.iter().enumerate() {
                let copies = items.iter().map(|item| item.pieces[index].tensor.clone()).collect();
                tensors.insert(piece.name.clone(), agreed(&piece.name, copies)?);
            }
        }
    }

    let mut context = PlanContext::default();
    if !lacking.is_empty() {
        context.problem(RankError::Lacking(names::fold(lacking)));
    }
    for (why, names) in refusals {
        context.problem(RankError::Unmergeable { names: names::fold(names), why });
    }
    context.check().map(|()| tensors)
}
