//! From the options to a map, a source dialect and a target dialect.

use std::collections::BTreeMap;

use ckptforge_engine::{Error, Input, PlanContext, Result, limits, names};
use ckptforge_formats::Model;
use serde::Serialize;

use crate::error::RenameError;
use crate::keymap::{Facts, KeyMap, builtin, detect};
use crate::literal::LiteralMap;
use crate::options::{Rename, Unmapped};

pub enum Map {
    None,
    Literal(LiteralMap),
    Table(Box<KeyMap>),
    /// No map was named, so a built-in one is picked by the checkpoint's names.
    Unnamed,
}

impl Rename {
    /// The rename that uses `map` to reach the dialect of `target`.
    pub fn towards(map: Input, target: &Model, context: &mut PlanContext) -> Result<Rename> {
        let mut rename = Rename { map: Some(map), is_for_comparison: true, ..Rename::default() };
        if let Map::Table(map) = rename.read_map(context)? {
            let keys: Vec<&str> = target.weights.keys().map(String::as_str).collect();
            let dialect =
                map.detect(&keys, &Facts::new(target, BTreeMap::new())?).map_err(Error::rejected)?;
            rename.to = map.dialects.get_index(dialect).map(|(name, _)| name.clone());
        }
        Ok(rename)
    }

    /// The dialect to write, if one is named.
    pub fn target_dialect(&self) -> Option<&str> {
        self.to.as_deref()
    }

    /// Whether it has patterns for the tensors to keep or to drop.
    pub fn chooses_tensors(&self) -> bool {
        !self.keep.is_empty() || !self.drop.is_empty()
    }

    pub fn keeping_unmapped(self) -> Rename {
        Rename { unmapped: Some(Unmapped::Keep), ..self }
    }

    pub(crate) fn read_map(&self, context: &mut PlanContext) -> Result<Map> {
        let map = match &self.map {
            Some(input) => read(input, self.reverse, context)?,
            None if self.to.is_some() || self.from.is_some() || self.ranks.is_some() => Map::Unnamed,
            None => Map::None,
        };
        let is_table = matches!(map, Map::Table(_) | Map::Unnamed);
        let table = "a map with dialects; `ckptforge maps` lists the built-in ones";
        let mut refuse = |option, needs| context.problem(RenameError::Needs { option, needs });
        if self.reverse && !matches!(map, Map::Literal(_)) {
            refuse("--reverse", "--map with a literal map; with dialects, --to gives the direction");
        }
        if self.unmapped.is_some() && matches!(map, Map::None) {
            refuse("--unmapped", "--map or --to");
        }
        if self.to.is_some() && !is_table {
            refuse("--to", table);
        }
        if self.from.is_some() && !is_table {
            refuse("--from", table);
        }
        if self.ranks.is_some() && !is_table {
            refuse("--ranks", table);
        }
        if self.ranks.is_some() && (!self.sub.is_empty() || self.add_prefix.is_some()) {
            refuse(
                "--ranks",
                "the names that the key map gives, so it goes with neither --sub nor --add-prefix",
            );
        }
        if !self.param.is_empty() && !is_table {
            refuse("--param", table);
        }
        Ok(map)
    }

    pub(crate) fn given_params(&self) -> Result<BTreeMap<String, usize>> {
        let parse = |text: &String| {
            text.split_once('=')
                .and_then(|(name, value)| Some((name.trim().into(), value.trim().parse().ok()?)))
        };
        let checked = |text: &String| {
            let (name, value) =
                parse(text).ok_or_else(|| Error::rejected(RenameError::BadParam(text.clone())))?;
            limits::PARAM.check(value).map_err(|limit| Error::beyond(format!("--param {text}"), limit))?;
            Ok((name, value))
        };
        self.param.iter().map(checked).collect()
    }

    /// The built-in map that has the dialects asked for, and accounts for `keys`.
    pub(crate) fn pick_map(&self, keys: &[&str], facts: &Facts) -> Result<KeyMap, RenameError> {
        let wanted: Vec<String> = self.to.iter().chain(&self.from).cloned().collect();
        let maps = || {
            builtin::all()
                .into_iter()
                .filter(|map| wanted.iter().all(|dialect| map.dialects.contains_key(dialect)))
                .filter(|map| self.ranks.is_none() || map.sharing.is_some())
                .collect::<Vec<_>>()
        };
        let mut fitting = detect::fitting(maps(), keys, facts);
        if fitting.len() > 1 {
            return Err(RenameError::SeveralMaps(fitting.into_iter().map(|map| map.name).collect()));
        }
        let map = match fitting.pop() {
            Some(map) => map,
            None => {
                let Some((map, lacking)) = detect::closest(maps(), keys, facts) else {
                    return Err(if wanted.is_empty() {
                        RenameError::NoMapWithRanks
                    } else {
                        RenameError::NoMap(wanted)
                    });
                };
                if !lacking.is_empty() && self.unmapped.unwrap_or_default() == Unmapped::Error {
                    return Err(RenameError::NoMapFits { closest: map.name, lacking: names::fold(lacking) });
                }
                map
            }
        };
        self.picked.set(builtin::contents(&map.name).unwrap_or_default());
        Ok(map)
    }

    /// The source and target dialects.
    pub(crate) fn direction(
        &self,
        map: &KeyMap,
        keys: &[&str],
        facts: &Facts,
    ) -> Result<(usize, usize), RenameError> {
        let known = map.param_names();
        if let Some(name) = facts.given.keys().find(|name| !known.contains(&name.as_str())) {
            return Err(RenameError::UnknownParam {
                name: name.clone(),
                map: map.name.clone(),
                known: known.into_iter().map(str::to_owned).collect(),
            });
        }
        if map.is_not_for(facts) {
            return Err(RenameError::NotFor(map.name.clone()));
        }
        let from = self.from.as_ref().map_or_else(|| map.detect(keys, facts), |from| map.dialect(from))?;
        let mut others = map.writable();
        others.retain(|name| map.dialects.get_index_of(name) != Some(from));
        let no_ranks = || RenameError::NoRanks(map.name.clone());
        let of_ranks =
            self.ranks.map(|_| map.sharing.as_ref().map(|sharing| sharing.dialect).ok_or_else(no_ranks));
        let of_ranks = of_ranks.transpose()?;
        let to = match (&self.to, of_ranks, &others[..]) {
            (None, Some(to), _) => to,
            (Some(to), _, _) | (None, None, [to]) => map.dialect(to)?,
            (None, None, _) => return Err(RenameError::NoTarget(others)),
        };
        if let Some(dialect) = of_ranks.filter(|dialect| *dialect != to) {
            return Err(RenameError::RanksDialect(map.dialect_name(dialect).into()));
        }
        if let Some(unfit) =
            [from, to].into_iter().find(|dialect| facts.is_one_of(&map.dialects[*dialect].not_for))
        {
            return Err(RenameError::NotFor(format!("the dialect `{}`", map.dialect_name(unfit))));
        }
        if map.dialects[to].input_only { Err(RenameError::NoTarget(map.writable())) } else { Ok((from, to)) }
    }
}

/// Reads `--map`. If a built-in map and a file share a name, `dsv4` means the map and `./dsv4` the file.
fn read(input: &Input, is_reversed: bool, context: &mut PlanContext) -> Result<Map> {
    let name = input.name().unwrap_or("the recipe's map");
    let contents = match builtin::contents(name) {
        Some(contents) => input.contents_or(|_| Ok(contents))?,
        None if !name.contains(['.', '/', '\\']) && input.path().is_some_and(|path| !path.exists()) => {
            return Err(Error::rejected(RenameError::NoSuchMap {
                name: name.into(),
                known: builtin::names(),
            }));
        }
        None => input.contents(context)?,
    };
    input.check_version(contents)?;
    if !KeyMap::is_table(contents) {
        return LiteralMap::read(input, is_reversed, context).map(Map::Literal);
    }
    let map = KeyMap::new(name, contents)
        .map_err(|problem| input.wrong(problem, "a key map such as `ckptforge maps llama` prints"))?;
    Ok(Map::Table(Box::new(map)))
}

/// A model family, and the dialect that a checkpoint's names are in.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Family {
    /// The name of the built-in key map.
    pub map: String,
    /// Absent if the names mix dialects, or fit several that differ.
    pub dialect: Option<String>,
}

/// The built-in map that accounts for all of a checkpoint's names, if just one does.
pub fn identify(model: &Model) -> Option<Family> {
    let facts = Facts::new(model, BTreeMap::new()).ok()?;
    let keys: Vec<&str> = model.weights.keys().map(String::as_str).collect();
    let [map]: [KeyMap; 1] = detect::fitting(builtin::all(), &keys, &facts).try_into().ok()?;
    let dialect =
        map.detect(&keys, &facts).ok().and_then(|dialect| Some(map.dialects.get_index(dialect)?.0.clone()));
    Some(Family { map: map.name, dialect })
}
