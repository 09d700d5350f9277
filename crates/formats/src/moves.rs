//! Where a rename took each module, and how the names and patterns in a config follow.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use ckptforge_engine::{Pattern, RegexBudget, Result, names};

/// The modules that each module became.
#[derive(Default)]
pub struct Moves {
    moves: BTreeMap<String, BTreeSet<String>>,
    targets: BTreeSet<String>,
}

impl Moves {
    /// Records that the weight `old` became, or became a part of, the weight `new`.
    pub fn add(&mut self, old: &str, new: &str) {
        let new = names::module_of(new);
        self.moves.entry(names::module_of(old).into()).or_default().insert(new.into());
        self.targets.insert(new.into());
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.moves.iter().flat_map(|(old, news)| news.iter().map(move |new| (old, new)))
    }

    pub(crate) fn of(&self, module: &str) -> impl Iterator<Item = &String> {
        self.moves.get(module).into_iter().flatten()
    }

    /// What replaces a name or pattern: itself if it still selects the same weights, else their names.
    pub(crate) fn follow(&self, entry: &str) -> Result<Vec<String>> {
        if self.moves.contains_key(entry) {
            return Ok(self.of(entry).cloned().collect());
        }
        if let Some(moved) = self.follow_ancestor(entry) {
            return Ok(vec![moved.into()]);
        }
        let Ok(pattern) = Pattern::from_config(entry, &mut RegexBudget::default()) else {
            return Ok(vec![entry.into()]);
        };
        let mut selected = BTreeSet::new();
        for (old, news) in &self.moves {
            if pattern.matches(old)? {
                selected.extend(news);
            }
        }
        for new in &self.targets {
            if pattern.matches(new)? != selected.contains(new) {
                return Ok(selected.into_iter().cloned().collect());
            }
        }
        Ok(vec![entry.into()])
    }

    /// The new name of `ancestor`, if all the modules beneath it moved together, and to no others.
    fn follow_ancestor(&self, ancestor: &str) -> Option<&str> {
        let prefix = format!("{ancestor}.");
        let from = |prefix| (Bound::Included(prefix), Bound::Unbounded);
        let beneath =
            self.moves.range::<str, _>(from(prefix.as_str())).take_while(|(old, _)| old.starts_with(&prefix));
        let mut moved = BTreeSet::new();
        let mut count = 0;
        for (old, news) in beneath {
            for new in news {
                moved.insert(new.strip_suffix(&old[ancestor.len()..])?);
                count += 1;
            }
        }
        let new = moved.first().copied().filter(|_| moved.len() == 1)?;
        let prefix = format!("{new}.");
        let range = (Bound::Included(prefix.as_str()), Bound::Unbounded);
        let there = self.targets.range::<str, _>(range).take_while(|target| target.starts_with(&prefix));
        (there.count() == count).then_some(new)
    }

    /// Whether `text` is the name of a module that has moved.
    pub(crate) fn has_moved(&self, text: &str) -> bool {
        self.of(text).any(|new| new != text)
    }

    /// Whether `regex` finds something in a module's old name or in its new one, but not in both.
    pub(crate) fn changes_matches_of(&self, regex: &str) -> bool {
        let Ok(regex) = RegexBudget::default().compile(regex) else { return false };
        for (old, new) in self.iter().filter(|(old, new)| old != new) {
            match (regex.is_match(old), regex.is_match(new)) {
                (Ok(before), Ok(after)) if before == after => {}
                _ => return true,
            }
        }
        false
    }
}
