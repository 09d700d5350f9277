//! Where a rename took each module, and how the names and patterns in a config follow.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use ckptforge_engine::{Pattern, Patterns, RegexBudget, Result, names};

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

    /// What replaces each name or pattern: itself if it still selects the same weights, else their names.
    pub(crate) fn follow(&self, entries: &[&str]) -> Result<Vec<Vec<String>>> {
        let mut followed: Vec<Vec<String>> = entries.iter().map(|entry| vec![entry.to_string()]).collect();
        // The patterns go through the modules together, as many at a time as one budget allows.
        let mut batch = Vec::new();
        let mut budget = RegexBudget::default();
        for (index, entry) in entries.iter().enumerate() {
            if self.moves.contains_key(*entry) {
                followed[index] = self.of(entry).cloned().collect();
            } else if let Some(moved) = self.follow_ancestor(entry) {
                followed[index] = vec![moved.into()];
            } else {
                if budget.is_nearly_spent() {
                    self.follow_patterns(std::mem::take(&mut batch), &mut followed)?;
                    budget = RegexBudget::default();
                }
                if let Ok(pattern) = Pattern::from_config(entry, &mut budget) {
                    batch.push((index, pattern));
                }
            }
        }
        self.follow_patterns(batch, &mut followed)?;
        Ok(followed)
    }

    /// Each pattern of `batch` comes with its place in `followed`.
    fn follow_patterns(&self, batch: Vec<(usize, Pattern)>, followed: &mut [Vec<String>]) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let (places, patterns): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let patterns = Patterns::from(patterns);
        let mut sources: BTreeMap<&String, Vec<&String>> = BTreeMap::new();
        for (old, new) in self.iter() {
            sources.entry(new).or_default().push(old);
        }
        let selecting = |olds: &[&String]| -> Result<BTreeSet<usize>> {
            let each = olds.iter().map(|old| patterns.matching(old)).collect::<Result<Vec<_>>>()?;
            Ok(each.into_iter().flatten().collect())
        };
        let mut stale = BTreeSet::<usize>::new();
        for (new, olds) in &sources {
            let after = BTreeSet::from_iter(patterns.matching(new)?);
            stale.extend(selecting(olds)?.symmetric_difference(&after));
        }
        for pattern in &stale {
            followed[places[*pattern]].clear();
        }
        for (new, olds) in sources.iter().filter(|_| !stale.is_empty()) {
            for pattern in selecting(olds)?.intersection(&stale) {
                followed[places[*pattern]].push(new.to_string());
            }
        }
        Ok(())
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
