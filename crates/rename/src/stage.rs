//! The steps of a rename, in their order.

use std::collections::{BTreeMap, HashMap, HashSet};

use ckptforge_engine::{
    Checkpoint, Error, Input, Patterns, PlanContext, RegexBudget, Result, Stage, Tensor, is_usable_name,
    layout, limits, names, some_of, tier,
};

use crate::choose::Map;
use crate::error::RenameError;
use crate::follow::{self, Moves};
use crate::item::{Item, all_names, items};
use crate::keymap::{Facts, KeyMap, Translation};
use crate::options::{Rename, Unmapped};
use crate::restructure::Restructure;
use crate::substitution::Substitution;

impl Stage for Rename {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        self.map.iter_mut().map(|map| ("map", map)).collect()
    }

    fn apply(&self, checkpoint: &mut Checkpoint, context: &mut PlanContext) -> Result<()> {
        let drop = context.keep(Patterns::new(&self.drop));
        let budget = &mut RegexBudget::default();
        let substitutions: Vec<_> = self
            .sub
            .chunks(2)
            .filter_map(|pair| context.keep(Substitution::new(&pair[0], &pair[1], budget)))
            .collect();
        let map = self.read_map(context);
        let (map, params) = (context.keep(map), context.keep(self.given_params()));
        let (Some(drop), Some(map), Some(params)) = (drop, map, params) else { return context.check() };

        let tier = tier::modules_of(checkpoint);
        let mut items = items(std::mem::take(&mut checkpoint.tensors));
        let dropped = drop_matching(&mut items, &drop, context)?;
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
            Map::Table(map) => Some((*map, Facts::new(checkpoint, params)?)),
            Map::Unnamed => {
                let facts = Facts::new(checkpoint, params)?;
                Some((self.pick_map(&keys(&items), &facts).map_err(Error::rejected)?, facts))
            }
        };
        let translation = table
            .as_ref()
            .map(|(map, facts)| self.translation(map, facts, &items, checkpoint))
            .transpose()?;
        if let Some(translation) = &translation {
            let (mapped, unmapped) = translation.apply(items, context);
            let lacking = |item: Item| {
                let pieces = item.pieces.iter().map(|piece| piece.name.clone()).collect();
                (item, pieces)
            };
            items = mapped;
            items.extend(self.settle_unmapped(unmapped.into_iter().map(lacking).collect(), context));
        }
        for substitution in substitutions {
            rename_all(&mut items, "--sub", substitution.pattern, |name| substitution.apply(name), context)?;
        }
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

        checkpoint.tensors = collect(&items, context);
        context.check()?;
        check_weights_are_whole(&items, &checkpoint.tensors, context);
        let heading = translation
            .as_ref()
            .map_or("renamed to".into(), |translation| format!("{translation}, renamed to"));
        for item in &items {
            if item.name == *item.original() {
                context.left_alone("name kept", &item.name);
            } else {
                context.changed(&heading, &item.name);
                checkpoint.is_renamed = true;
            }
        }
        follow::follow(checkpoint, &Moves::new(&items), tier)?;
        translation.iter().for_each(|translation| translation.finish(checkpoint, context));
        Ok(())
    }
}

fn keys(items: &[Item]) -> Vec<&str> {
    items.iter().map(|item| item.name.as_str()).collect()
}

impl Rename {
    fn translation<'a>(
        &self,
        map: &'a KeyMap,
        facts: &'a Facts,
        items: &[Item],
        checkpoint: &Checkpoint,
    ) -> Result<Translation<'a>> {
        let (from, to) = self.direction(map, &keys(items), facts).map_err(Error::rejected)?;
        Ok(Translation { map, from, to, facts, restructure: Restructure::new(checkpoint) })
    }

    /// Each item comes with the names of its pieces that the map lacks. Returns what goes on.
    fn settle_unmapped(&self, items: Vec<(Item, Vec<String>)>, context: &mut PlanContext) -> Vec<Item> {
        let (mut kept, mut unmapped) = (Vec::new(), Vec::new());
        for (item, lacking) in items {
            match self.unmapped.unwrap_or_default() {
                Unmapped::Drop => {
                    kept.extend(without(item, &lacking, "dropped, since the map lacks it", context))
                }
                Unmapped::Keep => kept.push(item),
                Unmapped::Error => {
                    // Left out, so that they cause no further complaints.
                    kept.extend(lacking.is_empty().then_some(item));
                    unmapped.extend(lacking);
                }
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

/// Returns the names of what was dropped.
fn drop_matching(
    items: &mut Vec<Item>,
    patterns: &Patterns,
    context: &mut PlanContext,
) -> Result<Vec<String>> {
    if patterns.0.is_empty() {
        return Ok(Vec::new());
    }
    let real: Vec<String> = all_names(items).into_iter().map(str::to_owned).collect();
    let mut dropped = Vec::new();
    for item in std::mem::take(items) {
        let (is_whole, mut unwanted) = (patterns.matches(&item.name)?, Vec::new());
        for piece in &item.pieces {
            if patterns.matches(&piece.name)? || is_whole {
                unwanted.push(piece.name.clone());
            }
        }
        dropped.extend(is_whole.then(|| item.name.clone()));
        items.extend(without(item, &unwanted, "dropped", context));
        dropped.extend(unwanted);
    }
    context.unmatched("--drop", &patterns.dead(), &real);
    Ok(dropped)
}

/// What is left of `item` without the pieces in `unwanted`.
fn without(mut item: Item, unwanted: &[String], why: &str, context: &mut PlanContext) -> Option<Item> {
    let dropped: Vec<_> = item.pieces.extract_if(.., |piece| unwanted.contains(&piece.name)).collect();
    let is_gutted = dropped.iter().any(|piece| item.needs(piece));
    if is_gutted && !item.pieces.is_empty() {
        context.problem(RenameError::Torn(vec![item.original().clone()]));
    }
    dropped.into_iter().for_each(|piece| context.changed(why, piece.name));
    (!is_gutted).then_some(item)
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

fn collect(items: &[Item], context: &mut PlanContext) -> BTreeMap<String, Tensor> {
    let (mut owners, mut collisions) = (HashMap::new(), Vec::new());
    let pieces = || items.iter().flat_map(|item| item.pieces.iter().map(move |piece| (item, piece)));
    for (item, piece) in pieces() {
        if let Some(first) = owners.insert(&piece.name, item.original()) {
            collisions.push(format!("`{first}` and `{}` both become `{}`", item.original(), piece.name));
        } else if !is_usable_name(&piece.name) {
            context
                .problem(RenameError::UnusableName { old: item.original().clone(), new: piece.name.clone() });
        }
    }
    if !collisions.is_empty() {
        context.problem(RenameError::Collisions(collisions));
    }
    pieces().map(|(_, piece)| (piece.name.clone(), piece.tensor.clone())).collect()
}

/// A weight may take a spelling that we do not know, but its scales must stay beside it.
fn check_weights_are_whole(items: &[Item], tensors: &BTreeMap<String, Tensor>, context: &mut PlanContext) {
    if items.is_empty() {
        context.problem(RenameError::NothingLeft);
    }
    let weights = layout::recognise(tensors);
    let pairs: HashSet<Vec<String>> =
        weights.iter().map(|weight| weight.tensor_names().take(2).collect()).collect();
    let unknown = items.iter().filter(|item| {
        item.layout.is_some() && !pairs.contains(&[0, 1].map(|piece| item.pieces[piece].name.clone())[..])
    });
    let is_together = |item: &&Item| {
        let module = names::parent(&item.name).map_or(String::new(), |module| format!("{module}."));
        item.pieces.iter().all(|piece| piece.name.starts_with(&module))
    };
    let (respelt, torn): (Vec<&Item>, Vec<&Item>) = unknown.partition(is_together);
    if !torn.is_empty() {
        context.problem(RenameError::Torn(names::fold(torn.iter().map(|item| item.original()))));
    }
    if !respelt.is_empty() {
        let weights = names::fold(respelt.iter().map(|item| &item.name));
        context.warn(format!(
            "no known layout spells its tensors as these quantised weights now do: {}",
            some_of(&weights)
        ));
    }
}
