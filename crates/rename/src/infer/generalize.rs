//! From links between single tensors to rules for every layer and expert.

use std::collections::{BTreeMap, HashMap};

use super::align::{Index, Indices, align};
use super::link::{Arrangement, Link, Stacking};
use super::sample::Sample;
use super::skeleton::{Skeleton, skeletons};
use crate::keymap::index::Linear;

/// The placeholder of a stack's members.
pub const MEMBER: &str = "expert";

pub struct Rule<'a> {
    /// The whole's name, and then each part's, with placeholders.
    pub names: Vec<String>,
    /// The tensors that have those names in one of the rule's links.
    pub examples: Vec<&'a Sample<'a>>,
    pub arrangement: Arrangement,
    pub shares: Vec<usize>,
}

/// A link, with its names cut at their indices. A stack's parts have [`MEMBER`] in place of their number.
struct Row<'a> {
    link: &'a Link,
    names: Vec<Skeleton>,
}

/// Rows that one rule serves.
struct Family<'a> {
    rows: Vec<&'a Row<'a>>,
    indices: Indices,
}

/// The exceptions come first, since a map takes the first rule that matches.
pub fn rules<'a>(links: &[Link], samples: &'a [Sample]) -> Vec<Rule<'a>> {
    let names =
        |side| Vec::from_iter(samples.iter().filter(|sample| sample.side == side).map(|sample| sample.name));
    let skeletons = [skeletons(&names(0)), skeletons(&names(1))].concat();
    let can_be_written = |link: &&Link| link.ids().all(|id| !samples[id].name.contains(['{', '}', '*']));
    let rows: Vec<Row> =
        links.iter().filter(can_be_written).filter_map(|link| Row::of(link, &skeletons)).collect();

    let mut alike: BTreeMap<_, Vec<&Row>> = BTreeMap::new();
    for row in &rows {
        let texts: Vec<_> = row.names.iter().map(|name| &name.texts).collect();
        let side = samples[row.link.whole].side;
        alike.entry((side, texts, &row.link.arrangement, shares(row.link, samples))).or_default().push(row);
    }
    let groups: Vec<Vec<&[Skeleton]>> =
        alike.values().map(|rows| rows.iter().map(|row| &row.names[..]).collect()).collect();
    let indexed = alike.values().zip(align(&groups));
    let families: Vec<Family> = indexed.flat_map(|(rows, indices)| Family::all_of(rows, indices)).collect();
    let rivals = rivals(&families, samples);
    let mut exceptions = Vec::new();
    let mut general = Vec::new();
    for (index, family) in families.iter().enumerate() {
        // Where two rules would read one name, only a rule that serves more tensors stays general.
        if rivals[index].iter().any(|rival| families[*rival].rows.len() >= family.rows.len()) {
            exceptions.extend(family.rows.iter().map(|row| Family::literal(row).rule(samples)));
        } else {
            general.push(family.rule(samples));
        }
    }
    general.sort_by_cached_key(|rule| {
        let name = rule.names[usize::from(rule.examples[0].side == 1)].clone();
        (name.contains('{'), name)
    });
    exceptions.extend(general);
    exceptions
}

/// The parts' sizes on the axis that joins them, in lowest terms.
fn shares(link: &Link, samples: &[Sample]) -> Vec<usize> {
    fn gcd(a: usize, b: usize) -> usize {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    let size = |id: &usize| samples[*id].shape().get(link.arrangement.axis).copied().unwrap_or(1).max(1);
    let divisor = link.members[0].iter().map(size).fold(0, gcd);
    link.members[0].iter().map(|id| size(id) / divisor).collect()
}

impl<'a> Row<'a> {
    /// `None` for a stack whose members are not numbered in their order.
    fn of(link: &'a Link, skeletons: &[Skeleton]) -> Option<Row<'a>> {
        let mut names = vec![skeletons[link.whole].clone()];
        for part in 0..link.members[0].len() {
            let members: Vec<&Skeleton> = link.members.iter().map(|parts| &skeletons[parts[part]]).collect();
            let is_stack = link.arrangement.stacking == Stacking::Whole;
            names.push(if is_stack { for_any_member(&members)? } else { members[0].clone() });
        }
        Some(Row { link, names })
    }

    fn ids(&self) -> impl Iterator<Item = usize> {
        self.link.ids().take(self.names.len())
    }
}

fn for_any_member(members: &[&Skeleton]) -> Option<Skeleton> {
    let mut name = members[0].clone();
    let counts = |at: &usize| {
        members.iter().zip(0..).all(|(member, index)| {
            let mut numbers = name.numbers.clone();
            numbers[*at] = numbers[*at].saturating_add(index);
            member.texts == name.texts && member.numbers == numbers
        })
    };
    let at = (0..name.numbers.len()).rfind(counts)?;
    let placeholder = Linear { factor: 1, offset: name.numbers.remove(at).into() }.spell(MEMBER);
    let after = name.texts.remove(at + 1);
    name.texts[at] += &(placeholder + &after);
    Some(name)
}

impl<'a> Family<'a> {
    fn literal(row: &'a Row<'a>) -> Family<'a> {
        Family {
            rows: vec![row],
            indices: row.names.iter().map(|name| vec![None; name.numbers.len()]).collect(),
        }
    }

    /// Divides rows whose names have the same texts by the numbers that no placeholder stands for.
    fn all_of(rows: &[&'a Row], indices: Indices) -> Vec<Family<'a>> {
        let mut by_fixed: BTreeMap<Vec<u32>, Vec<&Row>> = BTreeMap::new();
        for row in rows {
            let numbers = row.names.iter().flat_map(|name| &name.numbers).zip(indices.iter().flatten());
            let fixed = numbers.filter(|(_, index)| index.is_none()).map(|(number, _)| *number);
            by_fixed.entry(fixed.collect()).or_default().push(*row);
        }
        by_fixed.into_values().map(|rows| Family { rows, indices: indices.clone() }).collect()
    }

    /// Whether the rule's name number `at` would match a name with the same texts and these `numbers`.
    fn reads(&self, at: usize, numbers: &[u32]) -> bool {
        let own = self.indices[at].iter().zip(&self.rows[0].names[at].numbers);
        own.zip(numbers).all(|((index, fixed), number)| {
            index.map_or(fixed == number, |index| index.linear.invert(*number).is_some())
        })
    }

    fn rule<'s>(&self, samples: &'s [Sample]) -> Rule<'s> {
        let row = self.rows[0];
        let spell = |(name, indices): (&Skeleton, &Vec<Option<Index>>)| {
            let mut text = name.texts[0].clone();
            for ((number, index), after) in name.numbers.iter().zip(indices).zip(&name.texts[1..]) {
                text += &index.map_or(number.to_string(), Index::spell);
                text += after;
            }
            text
        };
        Rule {
            names: row.names.iter().zip(&self.indices).map(spell).collect(),
            examples: row.ids().map(|id| &samples[id]).collect(),
            arrangement: row.link.arrangement.clone(),
            shares: shares(row.link, samples),
        }
    }
}

/// For each family, the others that have a name which it would read, or that would read one of its own.
fn rivals(families: &[Family], samples: &[Sample]) -> Vec<Vec<usize>> {
    let mut by_texts: HashMap<_, Vec<(usize, usize)>> = HashMap::new();
    for (index, family) in families.iter().enumerate() {
        for (at, (name, id)) in family.rows[0].names.iter().zip(family.rows[0].ids()).enumerate() {
            by_texts.entry((samples[id].side, &name.texts)).or_default().push((index, at));
        }
    }
    let mut rivals = vec![Vec::new(); families.len()];
    for places in by_texts.values() {
        for (reader, at) in
            places.iter().filter(|(reader, at)| families[*reader].indices[*at].iter().any(Option::is_some))
        {
            for (other, other_at) in places.iter().filter(|(other, _)| other != reader) {
                let is_read = |row: &&Row| families[*reader].reads(*at, &row.names[*other_at].numbers);
                if families[*other].rows.iter().any(is_read) {
                    rivals[*reader].push(*other);
                    rivals[*other].push(*reader);
                }
            }
        }
    }
    rivals
}
