//! Takes items from one dialect to another.

use std::collections::BTreeMap;

use ckptforge_engine::{Error, Naming, PlanContext, limits, names};
use ckptforge_formats::Model;
use ckptforge_formats::conventions::deepseek;

use super::definition::{Interleave, Number, Reshape, ScaleSpelling, Side};
use super::formula::Scope;
use super::outline::Outline;
use super::params::Facts;
use super::shape_config::{self, Section};
use super::table::{Cell, Form, KeyMap, Reading, Rope, Rule};
use super::template::Captures;
use crate::error::RenameError;
use crate::item::{Item, Storage};
use crate::obstacle::Obstacle;
use crate::reshape::{self, Size};
use crate::restructure::{Restructure, Seams};

pub struct Translation<'a> {
    pub map: &'a KeyMap,
    pub from: usize,
    pub to: usize,
    pub facts: &'a Facts,
    pub restructure: Restructure,
}

/// The items that fill a cell's names, by the position of each name in the cell.
type Parts = BTreeMap<usize, Item>;

/// The items of one rule, grouped by the values of their placeholders.
type Bundles = BTreeMap<Captures, Parts>;

impl Translation<'_> {
    /// Returns the items that the map accounts for, and those that it does not.
    pub fn apply(&self, items: Vec<Item>, context: &mut PlanContext) -> (Vec<Item>, Vec<Item>) {
        let mut done = Vec::new();
        let mut unmapped = Vec::new();
        let mut read: BTreeMap<Reading, Item> = BTreeMap::new();
        let mut collisions = Vec::new();
        let mut refusals: BTreeMap<Obstacle, Vec<String>> = BTreeMap::new();
        let outline = self.source_outline(&items);
        for item in items {
            match self.read(&item.name, &outline) {
                Some(Err(why)) => refusals.entry(why).or_default().push(item.name),
                Some(Ok(reading)) if self.map.rules[reading.rule].cells[self.to].is_some() => {
                    let name = item.name.clone();
                    if let Some(first) = read.insert(reading, item) {
                        collisions
                            .push(format!("`{}` and `{name}` are two spellings of one tensor", first.name));
                    }
                }
                None if self.map.carries(&item.name) => done.push(item),
                _ => unmapped.push(item),
            }
        }
        if !collisions.is_empty() {
            context.problem(RenameError::Collisions(collisions));
        }
        let made =
            read.iter().map(|(reading, item)| self.items_made(reading, item)).fold(0, usize::saturating_add);
        let counted =
            limits::TENSORS.check(made).map_err(|limit| Error::beyond("the stacks of experts", limit));
        if context.keep(counted).is_none() || !self.map.check_experts(self.from, self.facts, &read, context) {
            return (done, unmapped);
        }

        let mut by_rule: BTreeMap<usize, Bundles> = BTreeMap::new();
        for (Reading { rule, captures, part }, item) in read {
            by_rule.entry(rule).or_default().entry(captures).or_default().insert(part, item);
        }
        for (rule, bundles) in by_rule {
            done.extend(self.translate(&self.map.rules[rule], bundles, &mut |name, why| {
                refusals.entry(why).or_default().push(name)
            }));
        }
        for (why, names) in refusals {
            context.problem(RenameError::Impossible { names: names::fold(names), why });
        }
        (done, unmapped)
    }

    /// What the rules' conditions are evaluated on. It is empty if there are none, to save its memory.
    fn source_outline(&self, items: &[Item]) -> Outline {
        let mut cells = self.map.rules.iter().filter_map(|rule| rule.cells[self.from].as_ref());
        if cells.all(|cell| cell.conditions.is_empty()) {
            return Outline::default();
        }
        Outline::new(items.iter().map(|item| (self.map.bare(self.from, &item.name), &item.shape[..])))
    }

    /// Reads `name` by the first rule that matches it and whose conditions hold. Returns `None` if no rule matches.
    fn read(&self, name: &str, outline: &Outline) -> Option<Result<Reading, Obstacle>> {
        let key = |key: &str| self.map.param(key, self.facts).map(|value| value as u64);
        let mut unmet = Vec::new();
        for (reading, _) in self.map.readings(self.from, name) {
            let scope = Scope { outline, captures: &reading.captures, key: &key };
            let cell = self.map.rules[reading.rule].cells[self.from].as_ref()?;
            match cell.conditions.iter().find(|condition| !condition.holds(&scope)) {
                Some(condition) => unmet.push(condition.text.clone()),
                None => return Some(Ok(reading)),
            }
        }
        (!unmet.is_empty()).then_some(Err(Obstacle::Unmet(unmet)))
    }

    /// What a config would be made from, if the map makes one from shapes. `items` have the target's names.
    pub fn target_outline(&self, items: &[Item]) -> Option<Outline> {
        let tensors = items.iter().map(|item| (item.name.as_str(), &item.shape[..]));
        self.sections().next().map(|_| Outline::new(tensors))
    }

    fn sections(&self) -> impl Iterator<Item = &Section> {
        self.map.shape_config.iter().filter(|section| section.dialect == self.map.dialect_name(self.to))
    }

    /// The most items that `item` is taken apart into.
    fn items_made(&self, reading: &Reading, item: &Item) -> usize {
        let rule = &self.map.rules[reading.rule];
        let [Some(from), Some(to)] = [self.from, self.to].map(|dialect| rule.cells[dialect].as_ref()) else {
            return 1;
        };
        let members = match (&rule.count, &from.form) {
            (_, form) if *form == to.form => return 1,
            (Some(count), Form { is_flat: true, .. }) => self.number(count).ok(),
            (_, form) => item.shape.first().copied().filter(|_| form.is_stacked),
        };
        members.unwrap_or(1).saturating_mul(if from.form.is_joined { rule.sizes.len() } else { 1 })
    }

    /// Gives the model the target dialect's file name and config, once the tensors have their new names.
    pub fn finish(&self, model: &mut Model, outline: Option<&Outline>, context: &mut PlanContext) {
        if let Some(file) = &self.map.dialects[self.to].file {
            model.naming = Naming::with_base(file, &model.naming);
        }
        self.map.make_config(self.to, self.facts, model, context);
        if let Some(outline) = outline {
            shape_config::make(&Vec::from_iter(self.sections()), outline, model, context);
        }
        self.map.pair_configs(self.to, model, context);
    }

    fn translate(
        &self,
        rule: &Rule,
        bundles: Bundles,
        refuse: &mut impl FnMut(String, Obstacle),
    ) -> Vec<Item> {
        let (Some(from), Some(to)) = (&rule.cells[self.from], &rule.cells[self.to]) else {
            return Vec::new();
        };
        let mut attempt = |name: String, result: Result<Vec<Item>, Obstacle>| {
            result.map_err(|why| refuse(name, why)).unwrap_or_default()
        };
        let mut done = Vec::new();
        if from.form == to.form {
            for (captures, items) in bundles {
                for (part, item) in items {
                    done.extend(attempt(
                        item.name.clone(),
                        self.name(item, to.spellings[0][part].fill(&captures)).map(|item| vec![item]),
                    ));
                }
            }
            return done;
        }
        // A stack is made or taken apart as a whole, so its members go together.
        let mut stacks: BTreeMap<Captures, BTreeMap<usize, Parts>> = BTreeMap::new();
        for (mut captures, items) in bundles {
            let number = rule.stack.as_ref().and_then(|stack| captures.remove(stack)?.parse().ok());
            stacks.entry(captures).or_default().insert(number.unwrap_or(0), items);
        }
        for (captures, members) in stacks {
            let name = members
                .values()
                .flat_map(BTreeMap::values)
                .next()
                .map(|item| item.name.clone())
                .unwrap_or_default();
            done.extend(attempt(
                name,
                self.rearrange(rule, from, to, captures, members.into_values().collect()),
            ));
        }
        done
    }

    /// Converts from one cell's form to another's. `members` has an entry for each expert, or a single
    /// entry for a stack or a plain tensor.
    fn rearrange(
        &self,
        rule: &Rule,
        from: &Cell,
        to: &Cell,
        mut captures: Captures,
        members: Vec<Parts>,
    ) -> Result<Vec<Item>, Obstacle> {
        if members.iter().flat_map(Parts::values).any(|item| matches!(item.storage, Storage::Opaque(_))) {
            return Err(Obstacle::NotUnderstood);
        }
        if let Some(absent) =
            (0..from.spellings[0].len()).find(|part| members.iter().any(|items| !items.contains_key(part)))
        {
            return Err(Obstacle::MissingPart(from.spellings[0][absent].text.clone()));
        }
        let mut members: Vec<Vec<Item>> =
            members.into_iter().map(|items| items.into_values().collect()).collect();
        if from.form.is_stacked {
            let count = rule
                .count
                .as_ref()
                .filter(|_| from.form.is_flat)
                .map(|count| self.number(count))
                .transpose()?;
            let unstacked = members
                .concat()
                .iter()
                .map(|stack| self.restructure.unstack(stack, count))
                .collect::<Result<_, _>>()?;
            members = flip(unstacked).ok_or(Obstacle::UnevenStacks)?;
        }
        let convert =
            |items: Vec<Item>| self.arrange(rule, &to.form, self.take_apart(rule, &from.form, items)?);
        members = members.into_iter().map(convert).collect::<Result<_, _>>()?;
        if to.form.is_stacked {
            let stacks = flip(members)
                .unwrap_or_default()
                .into_iter()
                .map(|items| self.restructure.stack(&items, to.form.is_flat));
            members = vec![stacks.collect::<Result<_, _>>()?];
        }

        let operations = from.form.operations(&to.form);
        let mut done = Vec::new();
        for (number, items) in members.into_iter().enumerate() {
            if let Some(stack) = &rule.stack {
                captures.insert(stack.clone(), number.to_string());
            }
            for (item, template) in items.into_iter().zip(&to.spellings[0]) {
                done.push(self.name(Item { operations, ..item }, template.fill(&captures))?);
            }
        }
        Ok(done)
    }

    /// Converts what a dialect stores for one expert to the rule's parts.
    fn take_apart(&self, rule: &Rule, form: &Form, mut items: Vec<Item>) -> Result<Vec<Item>, Obstacle> {
        if let Some(Reshape { from, to }) = &form.reshape {
            items = self.reshape(items, to, from)?;
        }
        if form.is_transposed {
            items = each(items, |item| self.restructure.transpose(item))?;
        }
        if form.is_joined {
            let seams = self.seams(rule, form, &items)?;
            items = self.restructure.split(&items[0], seams, &self.sizes(rule)?)?;
        }
        if form.swaps_halves {
            items = each(items, |item| self.restructure.swap_halves(item))?;
        }
        self.rope(form, items, true)
    }

    /// The inverse of [`Translation::take_apart`].
    fn arrange(&self, rule: &Rule, form: &Form, items: Vec<Item>) -> Result<Vec<Item>, Obstacle> {
        let mut items = self.rope(form, items, false)?;
        if form.swaps_halves {
            items = each(items, |item| self.restructure.swap_halves(item))?;
        }
        if form.is_joined {
            items =
                vec![self.restructure.join(&items, self.seams(rule, form, &items)?, &self.sizes(rule)?)?];
        }
        if form.is_transposed {
            items = each(items, |item| self.restructure.transpose(item))?;
        }
        match &form.reshape {
            Some(Reshape { from, to }) => self.reshape(items, from, to),
            None => Ok(items),
        }
    }

    /// Where a joined tensor's parts meet. `items` are that tensor, or its parts.
    fn seams(&self, rule: &Rule, form: &Form, items: &[Item]) -> Result<Seams, Obstacle> {
        let rounds = match &form.interleave {
            Interleave::ByRow(false) => 1,
            Interleave::ByRow(true) => {
                let size: usize = items.iter().filter_map(|item| item.shape.get(rule.axis)).sum();
                let per_round = self.sizes(rule)?.into_iter().fold(0, usize::saturating_add);
                size.checked_div(per_round).unwrap_or(0).max(1)
            }
            Interleave::Rounds(rounds) => self.number(rounds)?,
        };
        Ok(Seams { axis: rule.axis, rounds })
    }

    fn reshape(&self, items: Vec<Item>, before: &[Side], after: &[Side]) -> Result<Vec<Item>, Obstacle> {
        let size = |side: &Side| match side {
            Side::Given(0) => Ok(Size::Same),
            Side::Given(size) => Ok(usize::try_from(*size).map_or(Size::Rest, Size::Exactly)),
            Side::Param(name) => self.number(&Number::Param(name.clone())).map(Size::Exactly),
        };
        let before = before.iter().map(size).collect::<Result<Vec<_>, _>>()?;
        let after = after.iter().map(size).collect::<Result<Vec<_>, _>>()?;
        each(items, |item| reshape::reshape(item, &before, &after))
    }

    fn rope(&self, form: &Form, items: Vec<Item>, is_inverse: bool) -> Result<Vec<Item>, Obstacle> {
        let Some(Rope { head_size, heads }) = &form.rope else { return Ok(items) };
        let size = self.number(head_size)?;
        let heads = heads.as_ref().and_then(|heads| self.number(heads).ok());
        each(items, |item| self.restructure.permute_for_rope(item, size, heads, is_inverse))
    }

    fn number(&self, number: &Number) -> Result<usize, Obstacle> {
        self.map.number(number, self.facts)
    }

    fn sizes(&self, rule: &Rule) -> Result<Vec<usize>, Obstacle> {
        rule.sizes.iter().map(|size| self.number(size)).collect()
    }

    /// Gives `item` its new name, and its scales the target dialect's spelling.
    fn name(&self, mut item: Item, name: String) -> Result<Item, Obstacle> {
        // The spelling `X.scale` exists only beside an `X.weight`, and a stack's name has no `.weight`.
        let is_stack = names::module_of_weight(&name).is_none();
        let spelling =
            if is_stack { Some(ScaleSpelling::WeightScaleInv) } else { self.map.dialects[self.to].scale };
        if let Storage::Quantized { layout, .. } = &mut item.storage
            && let Some(twins) = deepseek::twins_of(layout)
        {
            match spelling {
                Some(ScaleSpelling::Scale) => *layout = twins.scale,
                Some(ScaleSpelling::WeightScaleInv) => *layout = twins.weight_scale_inv,
                None => {}
            }
        }
        item.spell(name)
    }
}

fn each(items: Vec<Item>, change: impl Fn(&Item) -> Result<Item, Obstacle>) -> Result<Vec<Item>, Obstacle> {
    items.iter().map(change).collect()
}

/// Exchanges rows and columns; `None` if the rows differ in length.
fn flip(rows: Vec<Vec<Item>>) -> Option<Vec<Vec<Item>>> {
    let mut columns = vec![Vec::new(); rows.first()?.len()];
    for row in rows {
        if row.len() != columns.len() {
            return None;
        }
        for (column, item) in columns.iter_mut().zip(row) {
            column.push(item);
        }
    }
    Some(columns)
}

impl std::fmt::Display for Translation<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            formatter,
            "{} from {} to {}",
            self.map.name,
            self.map.dialect_name(self.from),
            self.map.dialect_name(self.to)
        )
    }
}
