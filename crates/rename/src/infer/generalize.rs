//! From links between single tensors to rules for every layer and expert.

use std::collections::{BTreeMap, HashMap};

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
    /// For each name, what its first numbers are in terms of the placeholders. Its other numbers are fixed.
    indices: Vec<Vec<Linear>>,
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
    let families: Vec<Family> = alike.values().flat_map(|rows| Family::all_of(rows)).collect();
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
        Family { rows: vec![row], indices: vec![Vec::new(); row.names.len()] }
    }

    /// Divides rows whose names have the same texts. As many of their first numbers as possible become placeholders.
    fn all_of(rows: &[&'a Row<'a>]) -> Vec<Family<'a>> {
        let most = rows[0].names.iter().map(|name| name.numbers.len()).min().unwrap_or(0);
        let with_placeholders = |count: usize| {
            let mut by_rest: BTreeMap<Vec<&[u32]>, Vec<&Row>> = BTreeMap::new();
            for row in rows {
                by_rest
                    .entry(row.names.iter().map(|name| &name.numbers[count..]).collect())
                    .or_default()
                    .push(*row);
            }
            by_rest.into_values().map(|rows| Family::fit(rows, count)).collect()
        };
        // A model may have a lone layer, but a later number that never changes is part of a name, as in `mlp.0`.
        let is_fixed =
            |at: &usize| rows.iter().all(|row| row.names[0].numbers[*at] == rows[0].names[0].numbers[*at]);
        let most = (1..most).find(is_fixed).unwrap_or(most);
        (0..=most).rev().find_map(with_placeholders).unwrap_or_default()
    }

    fn fit(rows: Vec<&'a Row<'a>>, count: usize) -> Option<Family<'a>> {
        let mut indices = vec![Vec::new(); rows[0].names.len()];
        for at in 0..count {
            let column = |name: usize| rows.iter().map(|row| row.names[name].numbers[at]).collect();
            let columns: Vec<Vec<u32>> = (0..indices.len()).map(column).collect();
            // The placeholder is the column that the others are multiples of, and the smallest if several are.
            let mut bases = Vec::from_iter(&columns);
            bases.sort();
            let in_terms_of = |base: &Vec<u32>| {
                columns.iter().map(|column| line_through(base, column)).collect::<Option<Vec<_>>>()
            };
            for (name, linear) in indices.iter_mut().zip(bases.into_iter().find_map(in_terms_of)?) {
                name.push(linear);
            }
        }
        Some(Family { rows, indices })
    }

    /// Whether the rule's name number `at` would match a name with the same texts and these `numbers`.
    fn reads(&self, at: usize, numbers: &[u32]) -> bool {
        let indices = &self.indices[at];
        let fixed = &self.rows[0].names[at].numbers[indices.len()..];
        numbers.ends_with(fixed)
            && indices.iter().zip(numbers).all(|(linear, number)| linear.invert(*number).is_some())
    }

    fn rule<'s>(&self, samples: &'s [Sample]) -> Rule<'s> {
        let row = self.rows[0];
        let placeholder = |at: usize| if at == 0 { "layer".into() } else { format!("index{at}") };
        let spell = |(name, indices): (&Skeleton, &Vec<Linear>)| {
            let mut text = name.texts[0].clone();
            for (at, number) in name.numbers.iter().enumerate() {
                text += &indices.get(at).map_or(number.to_string(), |linear| linear.spell(&placeholder(at)));
                text += &name.texts[at + 1];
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

/// The rising line that gives `column` from `base`. Through one point, it is a shift.
fn line_through(base: &[u32], column: &[u32]) -> Option<Linear> {
    let points = || base.iter().zip(column).map(|(x, y)| (i64::from(*x), i64::from(*y)));
    let (first_x, first_y) = points().next()?;
    let factor = points().find(|(x, _)| *x != first_x).map_or(1, |(x, y)| (y - first_y) / (x - first_x));
    let linear = Linear { factor, offset: first_y - factor * first_x };
    let fits = Linear::parse(linear.spell("n").trim_matches(['{', '}'])).is_some();
    (fits && base.iter().zip(column).all(|(x, y)| linear.apply(*x) == Some(*y))).then_some(linear)
}

/// For each family, the others that have a name which it would read, or that would read one of its own.
fn rivals(families: &[Family], samples: &[Sample]) -> Vec<Vec<usize>> {
    let mut by_texts: HashMap<(usize, &Vec<String>), Vec<(usize, usize)>> = HashMap::new();
    for (index, family) in families.iter().enumerate() {
        for (at, (name, id)) in family.rows[0].names.iter().zip(family.rows[0].ids()).enumerate() {
            by_texts.entry((samples[id].side, &name.texts)).or_default().push((index, at));
        }
    }
    let mut rivals = vec![Vec::new(); families.len()];
    for places in by_texts.values() {
        for (reader, at) in places.iter().filter(|(reader, at)| !families[*reader].indices[*at].is_empty()) {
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
