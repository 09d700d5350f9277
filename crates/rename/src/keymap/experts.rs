//! The check that no expert is missing.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{PlanContext, names};

use super::Reading;
use super::apply::Translation;
use super::template::Captures;
use crate::error::RenameError;
use crate::item::Item;

/// A gap is named in full up to this many tensors, which bounds the work that a wild number can cause.
const MOST_MISSING: usize = 10_000;

/// The rules that count with one placeholder under the same other ones: a layer's experts.
#[derive(Default)]
struct Layer {
    /// The numbers that each name of each rule has.
    present: BTreeMap<(usize, usize), BTreeSet<usize>>,
    count: usize,
}

impl Translation<'_> {
    /// Every name of a counted rule must be there for every number up to the highest in its layer.
    /// Returns whether that is so.
    pub(super) fn check_experts(&self, read: &BTreeMap<Reading, Item>, context: &mut PlanContext) -> bool {
        let mut layers: BTreeMap<(&String, Captures), Layer> = BTreeMap::new();
        for Reading { rule, captures, part } in read.keys() {
            let (Some(stack), mut others) = (&self.map.rules[*rule].stack, captures.clone()) else {
                continue;
            };
            let Some(number) = others.remove(stack).and_then(|number| number.parse::<usize>().ok()) else {
                continue;
            };
            let layer = layers.entry((stack, others)).or_default();
            layer.present.entry((*rule, *part)).or_default().insert(number);
            layer.count = layer.count.max(number + 1);
        }

        let (mut missing, mut miscounted) = (Vec::new(), None);
        for ((stack, others), layer) in &layers {
            for (index, rule) in
                self.map.rules.iter().enumerate().filter(|(_, rule)| rule.stack.as_ref() == Some(stack))
            {
                let templates = rule.cells[self.from].iter().flat_map(|cell| &cell.spellings[0]).enumerate();
                let is_in_use = layer.present.keys().any(|(rule, _)| *rule == index);
                for (part, template) in templates.filter(|_| is_in_use) {
                    let absent = (0..layer.count).filter(|number| {
                        layer.present.get(&(index, part)).is_none_or(|present| !present.contains(number))
                    });
                    let name = |number: usize| {
                        template.fill(
                            &others
                                .clone()
                                .into_iter()
                                .chain([(stack.to_string(), number.to_string())])
                                .collect(),
                        )
                    };
                    let room = MOST_MISSING - missing.len();
                    missing.extend(absent.take(room).map(name));
                }
                let stated = rule
                    .count
                    .as_ref()
                    .filter(|_| is_in_use)
                    .and_then(|count| self.map.number(count, self.facts).ok());
                miscounted = miscounted
                    .or(stated.filter(|stated| *stated != layer.count).map(|stated| (stated, layer.count)));
            }
        }
        let is_whole = missing.is_empty();
        if is_whole {
            context.mismatch(
                miscounted.map(|(stated, found)| {
                    format!("a layer has {found} experts, but the config says {stated}")
                }),
            );
        } else {
            context.problem(RenameError::Gap(names::fold(missing)));
        }
        is_whole
    }
}
