//! Makes a model's declarations follow its weights through a rename.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{PlanContext, Result, Tensor, clipped, some_of};
use serde_json::Value;

use crate::block::{Block, EXCLUSION_KEYS, Home, Object};
use crate::model::Model;
use crate::moves::Moves;
use crate::recognise;
use crate::weight::Weight;
use crate::{conventions, df11};

/// Keys that list modules by name or by pattern, besides [`EXCLUSION_KEYS`].
const OTHER_LIST_KEYS: [&str; 4] = ["targets", "modules_to_convert", "llm_int8_skip_modules", "exclude"];

/// The key of an object that has an entry for each module.
const TABLE_KEY: &str = "quantized_layers";

/// Each pattern is tried against every module, so their number is bounded.
const MOST_PATTERNS_TRIED: usize = 64;

/// A rename in progress: the model's weights are out, and its declarations still have the old names.
pub struct Renaming {
    /// Whether the model's block is what ckptforge would write, so that writing it anew loses nothing.
    is_block_ours: bool,
}

impl Model {
    /// Whether anything but the weights names modules, so that a rename must tell how they moved.
    pub fn names_modules(&self) -> bool {
        let has_pattern_dict =
            self.config.get(df11::CONFIG_KEY).is_some() || self.metadata.contains_key(df11::CONFIG_KEY);
        self.has_block() || !self.declarations.tables.is_empty() || has_pattern_dict
    }

    /// Takes the weights out, to be given back to [`Renaming::finish`].
    pub fn start_renaming(&mut self) -> (BTreeMap<String, Weight>, Renaming) {
        let is_block_ours = match &self.declarations.blocks[..] {
            [Block { home, object }] if *home == Home::usual() && self.unknown_declarations().is_empty() => {
                self.next_block(&self.declarations.described).as_ref() == Some(object)
            }
            _ => false,
        };
        (std::mem::take(&mut self.weights), Renaming { is_block_ours })
    }
}

impl Renaming {
    /// Gives `model` its weights back. `tensors` are those whose new names may make them something else:
    /// all that were plain, which `was_plain` tells, or opaque, or whose layout spells them otherwise.
    pub fn finish(
        self,
        model: &mut Model,
        weights: BTreeMap<String, Weight>,
        tensors: BTreeMap<String, Tensor>,
        was_plain: &dyn Fn(&str) -> bool,
        moves: &Moves,
        context: &mut PlanContext,
    ) -> Result<()> {
        for table in model.declarations.tables.values_mut() {
            let followed =
                table.iter().flat_map(|(old, entry)| moves.of(old).map(|new| (new.clone(), entry.clone())));
            *table = followed.collect();
        }
        model.weights = weights;
        recognise::adopt(model, tensors, was_plain)?;
        let census = model.census();
        if census.quantized == 0
            && model.declarations.described.quantized > 0
            && model.unknown_declarations().is_empty()
        {
            model.declare(None, context);
            return Ok(());
        }
        // Two modules that swap names leave the census as it was.
        if census == model.declarations.described && moves.iter().all(|(old, new)| old == new) {
            return Ok(());
        }
        model.declarations.described = census;
        model.remove_df11_config(context);

        let mut blocks = std::mem::take(&mut model.declarations.blocks);
        let mut warnings = Vec::new();
        for block in &mut blocks {
            let followed = match conventions::read(block) {
                Some((convention, _)) => convention.follow(model, &mut block.object, moves),
                None => &[],
            };
            if !self.is_block_ours {
                follow_lists(&mut block.object, moves)?;
                warnings.extend(unfollowed(block, followed, moves));
            }
        }
        model.declarations.blocks = blocks;
        if self.is_block_ours {
            let has_opaque = model.weights.values().any(|weight| matches!(weight, Weight::Opaque(_)));
            match model.next_block(&model.declarations.described).filter(|_| !has_opaque) {
                Some(object) => model.declarations.blocks[0].object = object,
                None => {
                    let block = &mut model.declarations.blocks[0];
                    follow_lists(&mut block.object, moves)?;
                    warnings.extend(unfollowed(block, &[], moves));
                }
            }
        }
        context.warnings.extend(warnings);
        Ok(())
    }
}

fn is_list_key(key: &str) -> bool {
    EXCLUSION_KEYS.contains(&key) || OTHER_LIST_KEYS.contains(&key)
}

fn follow_lists(object: &mut Object, moves: &Moves) -> Result<()> {
    for (key, value) in object {
        match value {
            Value::Array(entries) if is_list_key(key) => *entries = follow_list(entries, moves)?,
            Value::Object(table) if key == TABLE_KEY => {
                let mut followed = Object::new();
                let modules = moves.follow(&Vec::from_iter(table.keys().map(String::as_str)))?;
                for (modules, entry) in modules.into_iter().zip(table.values()) {
                    followed.extend(modules.into_iter().map(|module| (module, entry.clone())));
                }
                *table = followed;
            }
            Value::Object(nested) => follow_lists(nested, moves)?,
            _ => {}
        }
    }
    Ok(())
}

fn follow_list(entries: &[Value], moves: &Moves) -> Result<Vec<Value>> {
    let mut followed = Vec::new();
    let mut seen = BTreeSet::new();
    let mut replacements =
        moves.follow(&Vec::from_iter(entries.iter().filter_map(Value::as_str)))?.into_iter();
    for entry in entries {
        match entry.as_str() {
            Some(_) => {
                let names = replacements.next().into_iter().flatten();
                followed.extend(names.filter(|name| seen.insert(name.clone())).map(Value::from));
            }
            None => followed.push(entry.clone()),
        }
    }
    Ok(followed)
}

/// A warning of whatever in `block` may still name modules as they were. The keys in `followed` do not.
fn unfollowed(block: &Block, followed: &[&str], moves: &Moves) -> Option<String> {
    let reading = conventions::read(block).map(|(_, reading)| reading);
    let is_understood = reading.as_ref().is_some_and(|reading| reading.unknown.is_empty());
    let mut stale = Vec::new();
    if !followed.contains(&conventions::modelopt::hybrid::BIT_MAP_KEY)
        && conventions::modelopt::hybrid::is_hybrid(&block.object)
    {
        stale.push(conventions::modelopt::hybrid::BIT_MAP_KEY.to_owned());
    }
    if !is_understood || reading.is_some_and(|reading| reading.has_other_names) {
        let mut texts = BTreeSet::new();
        collect_texts(&block.object, &mut texts);
        let (moved, others): (Vec<&str>, Vec<&str>) =
            texts.into_iter().partition(|text| moves.has_moved(text));
        // GPTQ's `dynamic` puts `+:` or `-:` before its regexes.
        let is_stale =
            |text: &&str| moves.changes_matches_of(text.split_once(':').map_or(text, |(_, regex)| regex));
        let patterns =
            others.into_iter().filter(|text| text.contains(['.', '_', '*'])).take(MOST_PATTERNS_TRIED);
        stale.extend(moved.into_iter().chain(patterns.filter(is_stale)).map(clipped));
    }
    let method = block.method().map_or(String::new(), |method| format!(" (`{}`)", clipped(method)));
    if !stale.is_empty() {
        Some(format!(
            "{}{method} has names that could not follow the rename; correct them by hand: {}",
            block.home,
            some_of(&stale)
        ))
    } else if !is_understood {
        Some(format!(
            "{}{method} is not understood, so only its usual lists of modules have followed the rename",
            block.home
        ))
    } else {
        None
    }
}

/// Adds every key and string of `object` that [`follow_lists`] passes over.
fn collect_texts<'a>(object: &'a Object, texts: &mut BTreeSet<&'a str>) {
    for (key, value) in object.iter().filter(|(key, _)| !is_list_key(key) && *key != TABLE_KEY) {
        texts.insert(key);
        let mut pending = vec![value];
        while let Some(value) = pending.pop() {
            match value {
                Value::String(text) => {
                    texts.insert(text);
                }
                Value::Array(items) => pending.extend(items),
                Value::Object(nested) => collect_texts(nested, texts),
                _ => {}
            }
        }
    }
}
