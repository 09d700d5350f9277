//! Takes items from one dialect to another.

use std::collections::BTreeMap;

use ckptforge_engine::{Checkpoint, Error, Naming, PlanContext, layout, limits, names};

use super::definition::{Number, ScaleSpelling};
use super::template::Captures;
use super::{Cell, Facts, Form, KeyMap, Reading, Rule};
use crate::error::RenameError;
use crate::item::Item;
use crate::obstacle::Obstacle;
use crate::restructure::Restructure;

pub struct Translation<'a> {
    pub map: &'a KeyMap,
    pub from: usize,
    pub to: usize,
    pub facts: &'a Facts,
    pub restructure: Restructure,
}

/// The items of one rule that share their placeholders, by the number of their name in its cell.
type Bundles = BTreeMap<Captures, BTreeMap<usize, Item>>;

impl Translation<'_> {
    /// Returns the items that the map accounts for, and those that it does not.
    pub fn apply(&self, items: Vec<Item>, context: &mut PlanContext) -> (Vec<Item>, Vec<Item>) {
        let (mut done, mut unmapped, mut read, mut collisions) =
            (Vec::new(), Vec::new(), BTreeMap::<Reading, Item>::new(), Vec::new());
        for item in items {
            match self.map.read(self.from, &item.name) {
                Some((reading, _)) if self.map.rules[reading.rule].cells[self.to].is_some() => {
                    let name = item.name.clone();
                    collisions.extend(read.insert(reading, item).map(|first| {
                        format!("`{}` and `{name}` are two spellings of one tensor", first.name)
                    }));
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
        if context.keep(counted).is_none() || !self.check_experts(&read, context) {
            return (done, unmapped);
        }

        let mut by_rule: BTreeMap<usize, Bundles> = BTreeMap::new();
        for (Reading { rule, captures, part }, item) in read {
            by_rule.entry(rule).or_default().entry(captures).or_default().insert(part, item);
        }
        let mut refusals: BTreeMap<Obstacle, Vec<String>> = BTreeMap::new();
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

    /// What the target dialect wants of the files, once the tensors have their new names.
    pub fn finish(&self, checkpoint: &mut Checkpoint, context: &mut PlanContext) {
        if let Some(file) = &self.map.dialects[self.to].file {
            checkpoint.naming = Naming::with_base(file, &checkpoint.naming);
        }
        self.map.make_config(self.to, self.facts, checkpoint, context);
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
        let mut stacks: BTreeMap<Captures, BTreeMap<usize, BTreeMap<usize, Item>>> = BTreeMap::new();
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

    /// `members` has the items of each expert in turn, or of the one stack or plain tensor.
    fn rearrange(
        &self,
        rule: &Rule,
        from: &Cell,
        to: &Cell,
        mut captures: Captures,
        members: Vec<BTreeMap<usize, Item>>,
    ) -> Result<Vec<Item>, Obstacle> {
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

        let mut done = Vec::new();
        for (number, items) in members.into_iter().enumerate() {
            captures.extend(rule.stack.clone().map(|stack| (stack, number.to_string())));
            for (item, template) in items.into_iter().zip(&to.spellings[0]) {
                done.push(self.name(item, template.fill(&captures))?);
            }
        }
        Ok(done)
    }

    /// From what a dialect stores for one expert, to the rule's parts.
    fn take_apart(&self, rule: &Rule, form: &Form, mut items: Vec<Item>) -> Result<Vec<Item>, Obstacle> {
        if form.is_transposed {
            items = each(items, |item| self.restructure.transpose(item))?;
        }
        if form.is_joined {
            items = self.restructure.split(&items[0], rule.axis, &self.sizes(rule)?)?;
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
            items = vec![self.restructure.join(&items, rule.axis, &self.sizes(rule)?)?];
        }
        if form.is_transposed { each(items, |item| self.restructure.transpose(item)) } else { Ok(items) }
    }

    fn rope(&self, form: &Form, items: Vec<Item>, is_inverse: bool) -> Result<Vec<Item>, Obstacle> {
        let Some((size, heads)) = &form.rope else { return Ok(items) };
        let (size, heads) = (self.number(size)?, heads.as_ref().and_then(|heads| self.number(heads).ok()));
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
        // `X.scale` needs an `X.weight`, which a stack is not.
        let is_stack = names::module_of_weight(&name).is_none();
        let spelling = is_stack.then_some(ScaleSpelling::WeightScaleInv).or(self.map.dialects[self.to].scale);
        if let Some((current, spelling)) = item.layout.zip(spelling) {
            let twins = layout::SCALE_SPELLINGS.iter().find(|twins| twins.contains(&current));
            item.layout =
                twins.map(|twins| twins[usize::from(spelling == ScaleSpelling::Scale)]).or(item.layout);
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
        (row.len() == columns.len()).then_some(())?;
        columns.iter_mut().zip(row).for_each(|(column, item)| column.push(item));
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
