//! Tells what a rename did: folded for the summary, and name by name for `--emit-map`.

use std::collections::{BTreeSet, HashMap};

use ckptforge_engine::{NameMap, PlanContext, Renamed, names};
use indexmap::IndexMap;

use crate::item::Item;
use crate::operation::{Operation, Operations};

/// What weights have in common if they share a line.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    old: String,
    /// Absent for the parts of a split, which share the line of their whole.
    new: Option<String>,
    operations: Operations,
    /// By how much each number in the name changes. Folded names alone would hide that two layers swap.
    shifts: Vec<i64>,
}

impl Kind {
    fn of(item: &Item) -> Kind {
        let Item { name, operations, .. } = item;
        Kind {
            old: names::template(item.original()),
            new: (!operations.has(Operation::Split)).then(|| names::template(name)),
            operations: *operations,
            shifts: names::shifts(item.original(), name),
        }
    }
}

/// Gives `context` a line for each kind of weight that has changed.
pub fn fold(items: &[Item], context: &mut PlanContext) {
    let mut kinds: IndexMap<Kind, Vec<&Item>> = IndexMap::new();
    for item in items.iter().filter(|item| item.is_changed()) {
        kinds.entry(Kind::of(item)).or_default().push(item);
    }
    kinds.sort_by(|_, a, _, b| names::natural_order(a[0].original(), b[0].original()));
    for (kind, items) in kinds {
        // The parts of a join or a split are listed in their order within the whole.
        let old = items.iter().flat_map(|item| &item.origins);
        let new = items.iter().map(|item| &item.name);
        let is_one_to_one = kind.new.is_some() && items.iter().all(|item| item.origins.len() == 1);
        let line = if is_one_to_one {
            Renamed::new(names::fold(old), names::fold(new), kind.operations.words())
        } else {
            Renamed::new(in_order(old), in_order(new), kind.operations.words())
        };
        context.renamed(line);
    }
}

fn in_order<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut by_template: IndexMap<String, Vec<&String>> = IndexMap::new();
    for name in names {
        by_template.entry(names::template(name)).or_default().push(name);
    }
    by_template.into_values().flat_map(names::fold).collect()
}

/// The names of each item's tensors before the stage.
pub struct OldNames(HashMap<String, Vec<String>>);

impl OldNames {
    pub fn of(items: &[Item]) -> OldNames {
        let tensors = |item: &Item| item.pieces.iter().map(|piece| piece.name.clone()).collect();
        OldNames(items.iter().map(|item| (item.name.clone(), tensors(item))).collect())
    }

    /// Makes `map`, which leads to the old names, lead to those of `items`.
    pub fn follow(&self, items: &[Item], map: &mut NameMap) {
        let mut moves: HashMap<&String, Vec<&String>> = HashMap::new();
        for item in items {
            for (origin, piece) in
                item.origins.iter().flat_map(|origin| item.pieces.iter().map(move |piece| (origin, piece)))
            {
                if let Some(old) = self.0[origin].get(piece.place as usize) {
                    moves.entry(old).or_default().push(&piece.name);
                }
            }
        }
        for targets in map.values_mut() {
            let mut seen = BTreeSet::new();
            let followed = targets.iter().filter_map(|target| moves.get(target)).flatten();
            *targets = followed.filter(|name| seen.insert(**name)).map(|name| name.to_string()).collect();
        }
        map.retain(|_, targets| !targets.is_empty());
    }
}
