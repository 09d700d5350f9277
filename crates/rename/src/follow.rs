//! Makes the module names in configs, maps and tier files follow a rename.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::layout::{COMFY_KEY, MODELOPT_FILE};
use ckptforge_engine::{Checkpoint, Pattern, RegexBudget, Result, document, layout, names, tier};
use serde_json::{Map, Value};

use crate::item::Item;

/// Keys that list modules, by name or by pattern.
const MODULE_LISTS: [&str; 7] = [
    "ignore",
    "targets",
    "modules_to_not_convert",
    "modules_to_convert",
    "ignored_layers",
    "exclude_modules",
    "llm_int8_skip_modules",
];

/// Keys of objects that have an entry for each module.
const MODULE_TABLES: [&str; 2] = ["quantized_layers", "layers"];

/// The modules that each module became.
pub struct Moves(BTreeMap<String, BTreeSet<String>>);

impl Moves {
    pub fn new(items: &[Item]) -> Moves {
        let module = |name: &str| names::module_of(name).to_owned();
        let mut moves: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for item in items {
            for origin in item.origins.iter().filter(|origin| {
                origin.ends_with(".weight") || item.name.ends_with(".weight") || item.shape.len() > 2
            }) {
                moves.entry(module(origin)).or_default().insert(module(&item.name));
            }
        }
        Moves(moves)
    }

    fn of(&self, module: &str) -> impl Iterator<Item = &String> {
        self.0.get(module).into_iter().flatten()
    }

    /// What replaces a name or pattern: itself if it still selects the same weights, else their names.
    fn follow_entry(&self, entry: &str) -> Result<Vec<String>> {
        if self.0.contains_key(entry) {
            return Ok(self.of(entry).cloned().collect());
        }
        let Ok(pattern) = Pattern::from_config(entry, &mut RegexBudget::default()) else {
            return Ok(vec![entry.into()]);
        };
        let (mut before, mut after) = (BTreeSet::new(), BTreeSet::new());
        for (old, news) in &self.0 {
            before.extend(pattern.matches(old)?.then_some(news).into_iter().flatten());
            for new in news {
                after.extend(pattern.matches(new)?.then_some(new));
            }
        }
        Ok(if before == after { vec![entry.into()] } else { before.into_iter().cloned().collect() })
    }

    fn follow_block(&self, block: &mut Value) -> Result<()> {
        for (key, value) in block.as_object_mut().into_iter().flatten() {
            match value {
                Value::Array(entries) if MODULE_LISTS.contains(&key.as_str()) => {
                    let followed =
                        entries.iter().filter_map(Value::as_str).map(|entry| self.follow_entry(entry));
                    let mut seen = BTreeSet::new();
                    *entries = followed
                        .collect::<Result<Vec<_>>>()?
                        .concat()
                        .into_iter()
                        .filter(|name| seen.insert(name.clone()))
                        .map(Value::from)
                        .collect();
                }
                Value::Object(table) if MODULE_TABLES.contains(&key.as_str()) => {
                    let mut followed = Map::new();
                    for (module, entry) in table.iter() {
                        followed.extend(
                            self.follow_entry(module)?.into_iter().map(|module| (module, entry.clone())),
                        );
                    }
                    *table = followed;
                }
                _ => self.follow_block(value)?,
            }
        }
        Ok(())
    }
}

/// `tier` holds the tier's modules as they were before the rename.
pub fn follow(checkpoint: &mut Checkpoint, moves: &Moves, tier: Option<BTreeSet<String>>) -> Result<()> {
    let entries = std::mem::take(&mut checkpoint.quanto_map);
    checkpoint.quanto_map = entries
        .iter()
        .flat_map(|(old, entry)| moves.of(old).map(|new| (new.clone(), entry.clone())))
        .collect();

    if let Some(before) = tier {
        let after: BTreeSet<String> = before.iter().flat_map(|old| moves.of(old)).cloned().collect();
        if after != before {
            checkpoint.side_files.remove(tier::FILE);
            checkpoint.tier = Some(after).filter(|after| !after.is_empty());
        }
    }
    if let Some(block) = checkpoint.config.values.get_mut(layout::BLOCK_KEY) {
        moves.follow_block(block)?;
    }
    if let Some(text) = checkpoint.metadata.get_mut(COMFY_KEY) {
        follow_text(text, moves)?;
    }
    if let Some(path) = checkpoint.side_files.remove(MODELOPT_FILE) {
        checkpoint.rewritten.insert(MODELOPT_FILE.into(), document::read_text(&path)?);
    }
    checkpoint.rewritten.get_mut(MODELOPT_FILE).map_or(Ok(()), |text| follow_text(text, moves))
}

/// Rewrites a block held as JSON text, if a name in it has changed.
fn follow_text(text: &mut String, moves: &Moves) -> Result<()> {
    let Ok(before) = serde_json::from_str::<Value>(text) else { return Ok(()) };
    let mut after = before.clone();
    moves.follow_block(&mut after)?;
    if after != before {
        *text = after.to_string();
    }
    Ok(())
}
