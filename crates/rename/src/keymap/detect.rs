//! Which map, and which of its dialects, a checkpoint's names are in.

use std::cmp::Reverse;

use ckptforge_engine::{names, some_of};

use super::definition::Dialect;
use super::params::Facts;
use super::table::{KeyMap, Reading};
use crate::error::RenameError;

impl KeyMap {
    pub fn dialect(&self, name: &str) -> Result<usize, RenameError> {
        self.dialects.get_index_of(name).ok_or_else(|| RenameError::NoSuchDialect {
            map: self.name.clone(),
            dialect: name.into(),
            known: self.writable(),
        })
    }

    pub fn writable(&self) -> Vec<String> {
        self.dialects
            .iter()
            .filter(|(_, dialect)| !dialect.input_only)
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Finds the dialect of `keys`: the one that knows every key that any dialect knows.
    pub fn detect(&self, keys: &[&str], facts: &Facts) -> Result<usize, RenameError> {
        let is_possible = |dialect: &usize| {
            let Dialect { only_for, not_for, .. } = &self.dialects[*dialect];
            (only_for.is_empty() || facts.is_one_of(only_for)) && !facts.is_one_of(not_for)
        };
        let dialects: Vec<usize> = (0..self.dialects.len()).filter(is_possible).collect();
        // For each dialect, the keys that only other dialects know.
        let mut lacking = vec![Vec::new(); self.dialects.len()];
        // For each dialect, how many keys it knows only by an alias.
        let mut aliases = vec![0; self.dialects.len()];
        // The keys that mean different things in different dialects.
        let mut disputes = Vec::new();
        let mut known = 0;
        for key in keys {
            let readings: Vec<_> =
                dialects.iter().map(|dialect| (*dialect, self.read(*dialect, key))).collect();
            let found: Vec<(usize, &Reading)> = readings
                .iter()
                .filter_map(|(dialect, reading)| Some((*dialect, &reading.as_ref()?.0)))
                .collect();
            let Some(first) = found.first() else { continue };
            known += 1;
            if found.iter().any(|other| !self.agree(*first, *other)) {
                disputes.push(*key);
            }
            for (dialect, reading) in &readings {
                match reading {
                    Some((_, is_alias)) => aliases[*dialect] += usize::from(*is_alias),
                    None => lacking[*dialect].push(*key),
                }
            }
        }
        let best = dialects
            .iter()
            .copied()
            .min_by_key(|dialect| (lacking[*dialect].len(), aliases[*dialect]))
            .filter(|_| known > 0);
        let best = best.ok_or_else(|| RenameError::WrongFamily {
            map: self.name.clone(),
            examples: names::fold(keys),
        })?;
        if !lacking[best].is_empty() {
            return Err(self.mixed(best, &lacking, keys));
        }
        for other in dialects.iter().copied().filter(|other| lacking[*other].is_empty()) {
            let differs = |key: &&&str| match (self.read(best, key), self.read(other, key)) {
                (Some((ours, _)), Some((theirs, _))) => !self.agree((best, &ours), (other, &theirs)),
                _ => false,
            };
            if let Some(key) = disputes.iter().find(differs) {
                return Err(RenameError::Ambiguous {
                    key: key.to_string(),
                    first: self.dialect_name(best).into(),
                    second: self.dialect_name(other).into(),
                });
            }
        }
        Ok(best)
    }

    /// Whether two dialects mean the same bytes by one name.
    fn agree(&self, (a, first): (usize, &Reading), (b, second): (usize, &Reading)) -> bool {
        let form = |dialect: usize| self.rules[first.rule].cells[dialect].as_ref().map(|cell| &cell.form);
        first == second && form(a) == form(b)
    }

    /// The error for keys in several dialects. It gives examples from `best` and from its strongest rival.
    fn mixed(&self, best: usize, lacking: &[Vec<&str>], keys: &[&str]) -> RenameError {
        let strays =
            |dialect: usize| lacking[best].iter().filter(move |key| self.read(dialect, key).is_some());
        let other = (0..self.dialects.len())
            .max_by_key(|dialect| (strays(*dialect).count(), Reverse(*dialect)))
            .unwrap_or(best);
        let own = keys.iter().filter(|key| self.read(best, key).is_some() && self.read(other, key).is_none());
        let evidence = |dialect: usize, keys: Vec<String>| {
            format!("`{}` has {}", self.dialect_name(dialect), some_of(&keys[..keys.len().min(3)]))
        };
        RenameError::Mixed {
            map: self.name.clone(),
            most: evidence(best, names::fold(own)),
            others: evidence(other, names::fold(strays(other))),
        }
    }

    /// How many of `keys` a rule reads in `dialect`.
    pub fn count_known(&self, dialect: usize, keys: &[&str]) -> usize {
        keys.iter().filter(|key| self.read(dialect, key).is_some()).count()
    }

    fn knows(&self, key: &str) -> bool {
        (0..self.dialects.len()).any(|dialect| self.read(dialect, key).is_some())
    }

    /// The keys that match neither a rule nor `carry`.
    fn unaccounted<'a>(&self, keys: &'a [&str]) -> impl Iterator<Item = &'a str> {
        keys.iter().copied().filter(|key| !self.carries(key) && !self.knows(key))
    }

    /// Whether the config, or a name in `requires`, tells the map's family from one with much the same names.
    fn is_told_apart(&self, keys: &[&str], facts: &Facts) -> bool {
        let is_required = |key: &&str| {
            let mut spellings = (0..self.dialects.len()).map(|dialect| self.bare(dialect, key));
            spellings.any(|name| self.requires.any_matches(name))
        };
        self.requires.all.is_empty() || facts.is_one_of(&self.model_types) || keys.iter().any(is_required)
    }

    pub fn is_not_for(&self, facts: &Facts) -> bool {
        facts.is_one_of(&self.not_for)
    }
}

/// How well a map fits a checkpoint. Earlier fields take precedence, and greater is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    /// The keys that match a rule, which is stronger evidence than being carried.
    known_keys: usize,
    /// Whether the config or params.json names the map's kind of model.
    is_marked: bool,
    /// Whether the map extends no other. Of two related maps, the simpler one wins.
    is_base: bool,
}

/// Those of `maps` that account for every one of `keys`, and fit best.
pub fn fitting(mut maps: Vec<KeyMap>, keys: &[&str], facts: &Facts) -> Vec<KeyMap> {
    maps.retain(|map| {
        !map.is_not_for(facts)
            && map.unaccounted(keys).next().is_none()
            && keys.iter().any(|key| map.knows(key))
            && map.is_told_apart(keys, facts)
    });
    if maps.len() < 2 {
        return maps;
    }
    let merit = |map: &KeyMap| {
        let is_marked = facts.is_one_of(&map.model_types)
            || map.params_keys.iter().any(|key| facts.params.get(key).is_some());
        let known_keys = keys.iter().filter(|key| map.knows(key)).count();
        Merit { known_keys, is_marked, is_base: map.extends.is_none() }
    };
    let merits: Vec<_> = maps.iter().map(merit).collect();
    maps.into_iter()
        .zip(&merits)
        .filter(|(_, merit)| Some(*merit) == merits.iter().max())
        .map(|(map, _)| map)
        .collect()
}

/// The one of `maps` that has rules for the most keys, and the keys that it does not account for.
pub fn closest<'a>(maps: Vec<KeyMap>, keys: &'a [&str], facts: &Facts) -> Option<(KeyMap, Vec<&'a str>)> {
    let possible = maps.into_iter().filter(|map| map.is_told_apart(keys, facts));
    let counted = possible.map(|map| (keys.iter().filter(|key| map.knows(key)).count(), map));
    let (_, map) = counted.filter(|(count, _)| *count > 0).min_by_key(|(count, _)| Reverse(*count))?;
    let unaccounted = map.unaccounted(keys).collect();
    Some((map, unaccounted))
}
