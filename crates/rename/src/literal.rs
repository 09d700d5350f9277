//! A literal key map: `{"old name": "new name"}`.

use std::collections::HashSet;

use ckptforge_engine::{Input, PlanContext, Result, names};
use indexmap::IndexMap;

use crate::error::RenameError;
use crate::item::{Item, all_names};

pub struct LiteralMap(IndexMap<String, String>);

impl LiteralMap {
    pub fn read(input: &Input, is_reversed: bool, context: &mut PlanContext) -> Result<LiteralMap> {
        let pairs: IndexMap<String, String> =
            input.parse(input.contents(context)?, r#"a key map, {"old name": "new name"}"#)?;
        if !is_reversed {
            return Ok(LiteralMap(pairs));
        }
        let mut reversed = IndexMap::new();
        for (old, new) in pairs {
            if let Some(first) = reversed.insert(new.clone(), old.clone()) {
                context.problem(RenameError::Irreversible { first, second: old, target: new });
            }
        }
        Ok(LiteralMap(reversed))
    }

    /// Applies all entries at once, so two names can swap. Each item comes back with the names of its
    /// pieces that the map lacks.
    pub fn apply(&self, items: Vec<Item>, context: &mut PlanContext) -> Result<Vec<(Item, Vec<String>)>> {
        let real = all_names(&items);
        let known: HashSet<&str> = real.iter().copied().collect();
        let dead: Vec<&String> = self.0.keys().filter(|old| !known.contains(old.as_str())).collect();
        let is_backwards =
            dead.len() == self.0.len() && self.0.values().any(|new| known.contains(new.as_str()));
        let hint = if is_backwards { " (its other side does match: see --reverse)" } else { "" };
        let unmatched = names::describe_unmatched("the key map", &dead, Some(self.0.len()), &real);
        context.mismatch(unmatched.map(|message| message + hint));

        let rename =
            |mut item: Item| item.rename(|name| Ok(self.0.get(name).cloned())).map(|lacking| (item, lacking));
        items.into_iter().map(rename).collect()
    }

    /// Removes the entries for tensors that `--drop` took, so that they are not reported as unmatched.
    pub fn forget(&mut self, dropped: &HashSet<String>, kept: &[Item]) {
        let kept: HashSet<&str> = all_names(kept).into_iter().collect();
        self.0.retain(|old, _| !dropped.contains(old) || kept.contains(old.as_str()));
    }
}
