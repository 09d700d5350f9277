//! The steps of a rename, in their order.

use ckptforge_engine::{Error, HasInputs, Input, Patterns, PlanContext, RegexBudget, Result, limits, names};
use ckptforge_formats::{Model, Stage};

use crate::account::{self, OldNames};
use crate::choose::Map;
use crate::error::RenameError;
use crate::finish;
use crate::item::{Item, all_names, items};
use crate::keymap::{Facts, Translation};
use crate::options::{Rename, Unmapped};
use crate::restructure::Restructure;
use crate::substitution::{Substitution, substitute};

/// How the summary's line for renamed weights ends.
pub const RENAMED: &str = "renamed to";

impl HasInputs for Rename {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        Input::given([("map", &mut self.map)])
    }
}

impl Stage for Rename {
    fn apply(&self, model: &mut Model, context: &mut PlanContext) -> Result<()> {
        let keep = context.keep(Patterns::new(&self.keep));
        let drop = context.keep(Patterns::new(&self.drop));
        let mut budget = RegexBudget::default();
        let substitutions = self.sub.chunks(2).map(|pair| Substitution::new(&pair[0], &pair[1], &mut budget));
        let substitutions: Vec<_> = substitutions.filter_map(|compiled| context.keep(compiled)).collect();
        let map = self.read_map(context);
        let map = context.keep(map);
        let params = context.keep(self.given_params());
        let (Some(keep), Some(drop), Some(map), Some(params)) = (keep, drop, map, params) else {
            return context.check();
        };

        let restructure = Restructure::new(model)?;
        let (weights, renaming) = model.start_renaming();
        let mut items = items(weights);
        let old_names = context.name_map.is_some().then(|| OldNames::of(&items));
        let mut dropped = keep_matching(&mut items, &keep, context)?;
        dropped.extend(drop_matching(&mut items, &drop, context)?);
        let strip = |name: &str| Some(name.strip_prefix(&separated(self.strip_prefix.as_ref()?))?.to_owned());
        if let Some(prefix) = &self.strip_prefix {
            rename_all(&mut items, "--strip-prefix", prefix, |name| Ok(strip(name)), context)?;
        }
        let table = match map {
            Map::None => None,
            Map::Literal(mut map) => {
                map.forget(&dropped.into_iter().map(|name| strip(&name).unwrap_or(name)).collect(), &items);
                items = self.settle_unmapped(map.apply(items, context)?, context);
                None
            }
            Map::Table(map) => Some((*map, Facts::new(model, params)?)),
            Map::Unnamed => {
                let facts = Facts::new(model, params)?;
                let map = self.pick_map(&keys(&items), &facts).map_err(Error::rejected)?;
                Some((map, facts))
            }
        };
        let mut translation = None;
        let mut outline = None;
        if let Some((map, facts)) = &table {
            let (from, to) = self.direction(map, &keys(&items), facts).map_err(Error::rejected)?;
            let translation = translation.insert(Translation { map, from, to, facts, restructure });
            items = self.translate(translation, items, context);
            if !self.is_for_comparison {
                outline = translation.target_outline(&items);
            }
        }
        substitute(&substitutions, &mut items, context)?;
        if let Some(prefix) = self.add_prefix.as_deref().map(separated) {
            limits::NAME_BYTES.check(prefix.len()).map_err(|limit| Error::beyond("--add-prefix", limit))?;
            rename_all(
                &mut items,
                "--add-prefix",
                &prefix,
                |name| Ok(Some(format!("{prefix}{name}"))),
                context,
            )?;
        }

        finish::check_names(&items, context)?;
        let heading =
            translation.as_ref().map_or(RENAMED.into(), |translation| format!("{translation}, {RENAMED}"));
        for item in &items {
            if item.is_changed() {
                context.changed(&heading, &item.name);
            } else {
                context.left_alone("name kept", &item.name);
            }
        }
        account::fold(&items, context);
        if let (Some(old_names), Some(map)) = (old_names, &mut context.name_map) {
            old_names.follow(&items, map);
        }
        finish::give_back(items, renaming, model, context)?;
        if let Some(translation) = translation {
            translation.finish(model, outline.as_ref(), context);
        }
        Ok(())
    }
}

fn keys(items: &[Item]) -> Vec<&str> {
    items.iter().map(|item| item.name.as_str()).collect()
}

impl Rename {
    fn translate(&self, translation: &Translation, items: Vec<Item>, context: &mut PlanContext) -> Vec<Item> {
        let (mut mapped, unmapped) = translation.apply(items, context);
        let with_names = |item: Item| {
            let names = item.pieces.iter().map(|piece| piece.name.clone()).collect();
            (item, names)
        };
        mapped.extend(self.settle_unmapped(unmapped.into_iter().map(with_names).collect(), context));
        mapped
    }

    /// Applies `--unmapped`, and returns the items that remain. Each item comes with the names of its
    /// pieces that the map lacks.
    fn settle_unmapped(&self, items: Vec<(Item, Vec<String>)>, context: &mut PlanContext) -> Vec<Item> {
        let mut kept = Vec::new();
        let mut unmapped = Vec::new();
        for (item, lacking) in items {
            match self.unmapped.unwrap_or_default() {
                Unmapped::Drop => {
                    kept.extend(without(item, &lacking, "dropped, since the map lacks it", context))
                }
                Unmapped::Keep => kept.push(item),
                Unmapped::Error if lacking.is_empty() => kept.push(item),
                // The item is left out, so that it causes no further complaints.
                Unmapped::Error => unmapped.extend(lacking),
            }
        }
        if !unmapped.is_empty() {
            context.problem(RenameError::Unmapped(names::fold(unmapped)));
        }
        kept
    }
}

/// A prefix that ends in a letter or digit is a whole segment: `model` means `model.`.
fn separated(prefix: &str) -> String {
    if prefix.ends_with(char::is_alphanumeric) { format!("{prefix}.") } else { prefix.into() }
}

/// Applies `--keep`, and returns the names of what was dropped. A weight is kept whole if any of its tensors matches.
fn keep_matching(
    items: &mut Vec<Item>,
    patterns: &Patterns,
    context: &mut PlanContext,
) -> Result<Vec<String>> {
    if patterns.is_empty() {
        return Ok(Vec::new());
    }
    let real: Vec<String> = all_names(items).into_iter().map(str::to_owned).collect();
    let mut dropped = Vec::new();
    for item in std::mem::take(items) {
        let names = all_names(std::slice::from_ref(&item));
        if names.iter().try_fold(false, |any, name| patterns.matches(name).map(|matches| any || matches))? {
            items.push(item);
            continue;
        }
        dropped.extend(names.into_iter().map(str::to_owned));
        for piece in item.pieces {
            context.changed("dropped, since no --keep matches", piece.name);
        }
    }
    context.unmatched("--keep", &patterns.dead(), &real);
    Ok(dropped)
}

/// Applies `--drop`, and returns the names of what was dropped.
fn drop_matching(
    items: &mut Vec<Item>,
    patterns: &Patterns,
    context: &mut PlanContext,
) -> Result<Vec<String>> {
    if patterns.is_empty() {
        return Ok(Vec::new());
    }
    let real: Vec<String> = all_names(items).into_iter().map(str::to_owned).collect();
    let mut dropped = Vec::new();
    for item in std::mem::take(items) {
        let is_whole = patterns.matches(&item.name)?;
        let mut unwanted = Vec::new();
        for piece in &item.pieces {
            if patterns.matches(&piece.name)? || is_whole {
                unwanted.push(piece.name.clone());
            }
        }
        if is_whole {
            dropped.push(item.name.clone());
        }
        items.extend(without(item, &unwanted, "dropped", context));
        dropped.extend(unwanted);
    }
    context.unmatched("--drop", &patterns.dead(), &real);
    Ok(dropped)
}

/// What is left of `item` without the pieces in `unwanted`.
fn without(mut item: Item, unwanted: &[String], why: &str, context: &mut PlanContext) -> Option<Item> {
    let dropped: Vec<_> = item.pieces.extract_if(.., |piece| unwanted.contains(&piece.name)).collect();
    let is_unusable = dropped.iter().any(|piece| piece.is_required) || item.pieces.is_empty();
    if is_unusable && !item.pieces.is_empty() {
        context.problem(RenameError::Torn(vec![item.original().clone()]));
    }
    for piece in dropped {
        context.changed(why, piece.name);
    }
    if is_unusable { None } else { Some(item) }
}

fn rename_all(
    items: &mut [Item],
    option: &str,
    value: &str,
    rule: impl Fn(&str) -> Result<Option<String>>,
    context: &mut PlanContext,
) -> Result<()> {
    let mut has_matched = items.is_empty();
    for item in items.iter_mut() {
        has_matched |= item.rename(&rule)?.len() < item.pieces.len();
    }
    if !has_matched {
        context.unmatched(option, &[value], &all_names(items));
    }
    Ok(())
}
