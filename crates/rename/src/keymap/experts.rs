//! The check that no expert is missing.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{PlanContext, names};

use super::params::Facts;
use super::table::{KeyMap, Reading};
use super::template::Captures;
use crate::error::RenameError;
use crate::item::Item;

/// The most missing tensors that are listed. Without a bound, one huge expert number would list billions.
const MOST_MISSING: usize = 10_000;

/// The experts of one layer: the names whose placeholders differ only in the rule's `stack` number.
#[derive(Default)]
struct Layer {
    /// The expert numbers that are present, by rule and part.
    present: BTreeMap<(usize, usize), BTreeSet<usize>>,
    /// One more than the highest expert number.
    count: usize,
}

impl KeyMap {
    /// Checks that each name of a rule with a `stack` is present for every expert up to the highest in its
    /// layer. Returns whether none is missing.
    pub(super) fn check_experts(
        &self,
        dialect: usize,
        facts: &Facts,
        read: &BTreeMap<Reading, Item>,
        context: &mut PlanContext,
    ) -> bool {
        let mut layers: BTreeMap<(&String, Captures), Layer> = BTreeMap::new();
        for Reading { rule, captures, part } in read.keys() {
            let Some(stack) = &self.rules[*rule].stack else { continue };
            let mut others = captures.clone();
            let Some(number) = others.remove(stack).and_then(|number| number.parse::<usize>().ok()) else {
                continue;
            };
            let layer = layers.entry((stack, others)).or_default();
            layer.present.entry((*rule, *part)).or_default().insert(number);
            layer.count = layer.count.max(number + 1);
        }

        let mut missing = Vec::new();
        let mut miscount = None;
        for ((stack, others), layer) in &layers {
            for (index, rule) in
                self.rules.iter().enumerate().filter(|(_, rule)| rule.stack.as_ref() == Some(stack))
            {
                if !layer.present.keys().any(|(rule, _)| *rule == index) {
                    continue;
                }
                let templates = rule.cells[dialect].iter().flat_map(|cell| &cell.spellings[0]);
                for (part, template) in templates.enumerate() {
                    let absent = (0..layer.count).filter(|number| {
                        layer.present.get(&(index, part)).is_none_or(|present| !present.contains(number))
                    });
                    let name = |number: usize| {
                        let mut captures = others.clone();
                        captures.insert(stack.to_string(), number.to_string());
                        template.fill(&captures)
                    };
                    let room = MOST_MISSING - missing.len();
                    missing.extend(absent.take(room).map(name));
                }
                if miscount.is_none()
                    && let Some(count) = &rule.count
                    && let Ok(stated) = self.number(count, facts)
                    && stated != layer.count
                {
                    miscount =
                        Some(format!("a layer has {} experts, but the config says {stated}", layer.count));
                }
            }
        }
        let is_whole = missing.is_empty();
        if is_whole {
            context.mismatch(miscount);
        } else {
            context.problem(RenameError::Gap(names::fold(missing)));
        }
        is_whole
    }
}
