//! Finds which numbers in a rule's names count the same thing.
//!
//! In `layer1.2.conv1` and `stages.0.layers.2.layer.0`, that is the first of one name and the second of the other.

use std::collections::BTreeSet;

use super::skeleton::Skeleton;
use crate::keymap::index::Linear;

/// A number in a name, in terms of one of its rule's placeholders.
#[derive(Clone, Copy)]
pub struct Index {
    placeholder: usize,
    pub linear: Linear,
}

impl Index {
    pub fn spell(self) -> String {
        match self.placeholder {
            0 => self.linear.spell("layer"),
            later => self.linear.spell(&format!("index{later}")),
        }
    }
}

/// For each name of a rule, each of its numbers: `None` if that is fixed.
pub type Indices = Vec<Vec<Option<Index>>>;

/// One number of one name, in each row of a group.
struct Column<'a> {
    /// The texts of the name up to the number, which say what list it counts.
    list: &'a [String],
    values: Vec<u32>,
}

impl Column<'_> {
    fn varies(&self) -> bool {
        self.values.iter().any(|value| *value != self.values[0])
    }
}

/// The pairs of lists that some group shows to be counted alike, in both orders.
type Evidence<'a> = BTreeSet<(&'a [String], &'a [String])>;

/// A group's rows have names with the same texts.
pub fn align(groups: &[Vec<&[Skeleton]>]) -> Vec<Indices> {
    let groups: Vec<Vec<Vec<Column>>> = groups.iter().map(|rows| columns(rows)).collect();
    let mut evidence = Evidence::new();
    for names in &groups {
        for places in placeholders(names, |_, _| false) {
            for (name, at) in names.iter().zip(&places).skip(1) {
                let lists = (names[0][places[0]].list, name[*at].list);
                evidence.extend([lists, (lists.1, lists.0)]);
            }
        }
    }
    // A tensor that only one layer has shows nothing itself, so it follows the others. In a model of one layer,
    // none does, and the first numbers go together.
    let known: BTreeSet<&[String]> = evidence.iter().map(|(list, _)| *list).collect();
    let go_together = |a: &Column, b: &Column| {
        let is_lone = |column: &Column| column.list.len() == 1 && !known.contains(column.list);
        evidence.contains(&(a.list, b.list)) || (is_lone(a) && is_lone(b))
    };
    groups.iter().map(|names| indices(names, placeholders(names, go_together))).collect()
}

fn columns<'a>(rows: &[&'a [Skeleton]]) -> Vec<Vec<Column<'a>>> {
    let of_name = |(name, skeleton): (usize, &'a Skeleton)| {
        let column = |at: usize| Column {
            list: &skeleton.texts[..=at],
            values: rows.iter().map(|row| row[name].numbers[at]).collect(),
        };
        (0..skeleton.numbers.len()).map(column).collect()
    };
    rows[0].iter().enumerate().map(of_name).collect()
}

/// For each placeholder, its place among the numbers of each name. `go_together` judges two numbers that never change.
fn placeholders(names: &[Vec<Column>], go_together: impl Fn(&Column, &Column) -> bool) -> Vec<Vec<usize>> {
    let mut found: Vec<Vec<usize>> = Vec::new();
    for (at, own) in names[0].iter().enumerate() {
        let is_partner = |other: &Column| match (own.varies(), other.varies()) {
            (true, true) => lines(&[own, other]).is_some(),
            // After the layer's number, one that never changes is part of a name, as in `mlp.0`.
            (false, false) => found.is_empty() && go_together(own, other),
            _ => false,
        };
        let partner = |name: usize| {
            let start = found.last().map_or(0, |earlier| earlier[name] + 1);
            (start..names[name].len()).find(|at| is_partner(&names[name][*at]))
        };
        let places: Option<Vec<usize>> =
            [Some(at)].into_iter().chain((1..names.len()).map(partner)).collect();
        found.extend(places);
    }
    found
}

fn indices(names: &[Vec<Column>], placeholders: Vec<Vec<usize>>) -> Indices {
    let mut indices: Indices = names.iter().map(|columns| vec![None; columns.len()]).collect();
    for (placeholder, places) in placeholders.into_iter().enumerate() {
        let columns: Vec<&Column> = names.iter().zip(&places).map(|(columns, at)| &columns[*at]).collect();
        for ((name, at), linear) in indices.iter_mut().zip(places).zip(lines(&columns).unwrap_or_default()) {
            name[at] = Some(Index { placeholder, linear });
        }
    }
    indices
}

/// Each column in terms of the one that all are multiples of, or of the smallest if several are.
fn lines(columns: &[&Column]) -> Option<Vec<Linear>> {
    let mut bases: Vec<&Vec<u32>> = columns.iter().map(|column| &column.values).collect();
    bases.sort();
    bases
        .into_iter()
        .find_map(|base| columns.iter().map(|column| line_through(base, &column.values)).collect())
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
