//! The end of a rename: checks the new names, and gives the model its weights back.

use std::collections::{BTreeMap, HashMap, HashSet};

use ckptforge_engine::{PlanContext, Result, is_usable_name, names, some_of};
use ckptforge_formats::{Model, Moves, Renaming, Weight};

use crate::error::RenameError;
use crate::item::{Item, Storage};

/// Fails unless every tensor has a usable name of its own, and every weight's tensors are in one module.
pub fn check_names(items: &[Item], context: &mut PlanContext) -> Result<()> {
    let mut owners = HashMap::with_capacity(items.len());
    let mut collisions = Vec::new();
    for item in items {
        for piece in &item.pieces {
            if let Some(first) = owners.insert(&piece.name, item.original()) {
                collisions.push(format!("`{first}` and `{}` both become `{}`", item.original(), piece.name));
            } else if !is_usable_name(&piece.name) {
                context.problem(RenameError::UnusableName {
                    old: item.original().clone(),
                    new: piece.name.clone(),
                });
            }
        }
    }
    if !collisions.is_empty() {
        context.problem(RenameError::Collisions(collisions));
    }
    context.check()?;

    if items.is_empty() {
        context.problem(RenameError::NothingLeft);
    }
    let torn = names::fold(items.iter().filter(|item| is_torn(item)).map(Item::original));
    if !torn.is_empty() {
        context.problem(RenameError::Torn(torn));
    }
    context.check()
}

/// Whether the item's tensors have ended up in different modules. A weight may take names that no layout
/// knows, but its scales must stay beside its codes.
fn is_torn(item: &Item) -> bool {
    let (module, _) = names::split_last(&item.name);
    item.pieces.len() > 1 && !item.pieces.iter().all(|piece| piece.name.starts_with(module))
}

/// Puts the renamed items back into `model`. Tensors whose spelling changed are recognised afresh.
pub fn give_back(
    items: Vec<Item>,
    renaming: Renaming,
    model: &mut Model,
    context: &mut PlanContext,
) -> Result<()> {
    let moves = if model.names_modules() { moves(&items) } else { Moves::default() };
    let shared = shared_names(&items);

    let mut weights = Vec::new();
    let mut tensors = Vec::with_capacity(items.len());
    let mut not_plain = HashSet::new();
    // The quantised weights that have a new spelling, each with the name of its codes.
    let mut respelt = Vec::new();
    for item in items {
        if item.keeps_its_spelling() && !shared.contains(&item.name) {
            weights.push(item.into_weight());
            continue;
        }
        if item.storage != Storage::Plain {
            not_plain.extend(item.pieces.iter().map(|piece| piece.name.clone()));
        }
        if item.layout().is_some() {
            respelt.push((item.name, item.pieces[0].name.clone()));
        }
        tensors.extend(item.pieces.into_iter().map(|piece| (piece.name, piece.tensor)));
    }
    let was_plain = |name: &str| !not_plain.contains(name);
    renaming.finish(
        model,
        BTreeMap::from_iter(weights),
        BTreeMap::from_iter(tensors),
        &was_plain,
        &moves,
        context,
    )?;
    if !respelt.is_empty() {
        warn_of_unknown_spellings(respelt, model, context);
    }
    Ok(())
}

/// The names that several items have. The tensors of plain items are known to have names of their own.
fn shared_names(items: &[Item]) -> HashSet<String> {
    if items.iter().all(|item| item.storage == Storage::Plain) {
        return HashSet::new();
    }
    let mut seen = HashSet::new();
    items.iter().map(|item| &item.name).filter(|name| !seen.insert(*name)).cloned().collect()
}

fn moves(items: &[Item]) -> Moves {
    let mut moves = Moves::default();
    for item in items {
        let is_weight = item.name.ends_with(".weight") || item.shape.len() > 2;
        for origin in item.origins.iter().filter(|origin| is_weight || origin.ends_with(".weight")) {
            moves.add(origin, &item.name);
        }
    }
    moves
}

fn warn_of_unknown_spellings(respelt: Vec<(String, String)>, model: &Model, context: &mut PlanContext) {
    let quantized = model.weights.iter().filter(|(_, weight)| matches!(weight, Weight::Quantized(_)));
    let known_codes: HashSet<String> =
        quantized.map(|(name, weight)| weight.tensor_names(name).remove(0)).collect();
    let unknown =
        names::fold(respelt.iter().filter(|(_, codes)| !known_codes.contains(codes)).map(|(name, _)| name));
    if !unknown.is_empty() {
        context.warn(format!(
            "no known layout spells its tensors as these quantised weights now do: {}",
            some_of(&unknown)
        ));
    }
}
