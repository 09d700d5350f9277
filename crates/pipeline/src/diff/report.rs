//! What `diff` found, folded by layer.

use std::collections::BTreeMap;

use ckptforge_codec::compare::Difference;
use ckptforge_engine::{Renamed, names};
use serde::Serialize;
use serde_json::Value;

use super::values::{Finding, Outcome};
use crate::report::{NotChecked, Totals};

/// The result of [`diff`](crate::diff). A quantised weight counts once, under the name that it has unquantised.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Diff {
    /// Whether nothing differs, or with `max_error` nothing but storage and errors within it.
    pub equal: bool,
    pub a: Totals,
    pub b: Totals,
    pub max_error: Option<f64>,
    /// How many weights have one name and equal values.
    pub same: usize,
    pub only_in_a: Vec<String>,
    pub only_in_b: Vec<String>,
    /// The weights that are equal bit for bit, under other names.
    pub renamed: Vec<Renamed>,
    pub shapes: Vec<StorageDifference>,
    pub dtypes: Vec<StorageDifference>,
    /// The worst come first.
    pub values: Vec<ValueDifference>,
    /// The weights whose bytes differ, by an amount that cannot be measured.
    pub unmeasured: Vec<NotChecked>,
    pub config: Vec<ConfigDifference>,
    pub not_checked: Vec<NotChecked>,
    pub warnings: Vec<String>,
}

/// Weights whose shape, or whose dtype or format, differs in one way.
#[derive(Clone, Debug, Serialize)]
pub struct StorageDifference {
    pub names: Vec<String>,
    pub a: String,
    pub b: String,
}

impl StorageDifference {
    /// Each key of `groups` says how its weights are stored in A and in B.
    pub(crate) fn all_of(groups: BTreeMap<[String; 2], Vec<&String>>) -> Vec<Self> {
        groups.into_iter().map(|([a, b], names)| Self { names: names::fold(names), a, b }).collect()
    }
}

/// Weights whose names differ only in their numbers, with the worst figures among them.
#[derive(Clone, Debug, Serialize)]
pub struct ValueDifference {
    pub names: Vec<String>,
    pub count: usize,
    /// The RMS of B - A over the RMS of A, or of B if only A is quantised. JSON has `null` where it is infinite.
    pub relative_rms: f64,
    /// The weight that has that figure.
    pub worst: String,
    pub largest_error: f32,
    /// Whether they are within `max_error`.
    pub ok: bool,
}

/// A key, as a dotted path, and its value on each side that has it.
#[derive(Clone, Debug, Serialize)]
pub struct ConfigDifference {
    pub key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub a: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub b: Option<Value>,
}

impl Diff {
    pub(super) fn add(&mut self, outcomes: Vec<Outcome>) {
        let mut dtypes: BTreeMap<[String; 2], Vec<&String>> = BTreeMap::new();
        let mut shapes: BTreeMap<[String; 2], Vec<&String>> = BTreeMap::new();
        let mut values: BTreeMap<(String, bool), Vec<(&String, Difference)>> = BTreeMap::new();
        let mut unmeasured: BTreeMap<String, Vec<&String>> = BTreeMap::new();
        for Outcome { name, storage, finding } in outcomes {
            if let Some(storage) = storage {
                dtypes.entry(storage).or_default().push(name);
            }
            match finding {
                Finding::Equal => self.same += 1,
                Finding::Shapes(both) => {
                    shapes.entry(both.map(|shape| format!("{shape:?}"))).or_default().push(name)
                }
                Finding::Unmeasured(why) => unmeasured.entry(why).or_default().push(name),
                Finding::Values { difference, .. } => {
                    let ok = self.max_error.is_some_and(|limit| difference.relative_rms() <= limit);
                    values.entry((names::template(name), ok)).or_default().push((name, difference));
                }
            }
        }
        self.dtypes = StorageDifference::all_of(dtypes);
        self.shapes = StorageDifference::all_of(shapes);
        self.values = values.into_iter().map(|((_, ok), members)| ValueDifference::of(members, ok)).collect();
        self.values.sort_by(|a, b| b.relative_rms.total_cmp(&a.relative_rms));
        let entry = |(why, names)| NotChecked {
            names: names::fold(names),
            ..NotChecked::new("by how much they differ", why)
        };
        self.unmeasured = unmeasured.into_iter().map(entry).collect();
    }

    /// The kinds of difference that count.
    pub fn differences(&self) -> Vec<&'static str> {
        let kinds = [
            ("names", !(self.only_in_a.is_empty() && self.only_in_b.is_empty() && self.renamed.is_empty())),
            ("shapes", !self.shapes.is_empty()),
            ("dtypes", !self.dtypes.is_empty() && self.max_error.is_none()),
            ("values", !self.unmeasured.is_empty() || self.values.iter().any(|values| !values.ok)),
            ("config", !self.config.is_empty()),
        ];
        kinds.into_iter().filter(|(_, differs)| *differs).map(|(kind, _)| kind).collect()
    }

    pub(super) fn conclude(self) -> Diff {
        Diff { equal: self.differences().is_empty(), ..self }
    }
}

impl ValueDifference {
    fn of(mut members: Vec<(&String, Difference)>, ok: bool) -> ValueDifference {
        members.sort_by(|(_, a), (_, b)| b.relative_rms().total_cmp(&a.relative_rms()));
        ValueDifference {
            names: names::fold(members.iter().map(|(name, _)| name)),
            count: members.len(),
            relative_rms: members[0].1.relative_rms(),
            worst: members[0].0.clone(),
            largest_error: members.iter().map(|(_, difference)| difference.largest_error).fold(0.0, f32::max),
            ok,
        }
    }
}
