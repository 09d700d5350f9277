//! Pairs the entries of an imatrix with the weights of a model, and refuses another model's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ckptforge_engine::{Config, Error, PlanContext, Result, limits, names as keys, some_of};

use super::columns::Columns;
use super::entry::Entry;
use super::error::Problem;
use super::file::Imatrix;
use super::names;
use crate::model::Model;
use crate::modules::Modules;
use crate::roles;
use crate::stacks::{Stack, stack};

/// An imatrix that has been found to fit a model.
pub struct Statistics {
    pub imatrix: Imatrix,
    config: Config,
}

/// Why a weight gets the plain rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Lacking {
    #[error("the imatrix lacks them")]
    Entry,
    #[error("no token reached them")]
    Tokens,
}

/// What a weight needs of its entry.
struct Need {
    /// Its first row of the entry.
    first_row: usize,
    rows: usize,
    width: usize,
}

impl Imatrix {
    /// Fails if an entry has other sizes than its weight in `model`, or if the two have nothing in common.
    pub fn fit(self, model: &Model, context: &mut PlanContext) -> Result<Statistics> {
        let statistics = Statistics { imatrix: self, config: model.config.clone() };
        statistics.check_sizes(model)?;
        context.mismatch(statistics.describe_other_layers(model));
        context.check()?;
        Ok(statistics)
    }

    /// Names the entries that are outside a model's `layers`, or that are of experts where the model has none.
    pub(super) fn describe_foreign_entries(
        &self,
        layers: &BTreeSet<u32>,
        with_experts: &BTreeSet<u32>,
    ) -> Option<String> {
        let is_foreign = |entry: &&String| {
            let own = if names::is_of_experts(entry) { with_experts } else { layers };
            !layers.is_empty() && names::split_entry(entry).is_some_and(|(layer, _)| !own.contains(&layer))
        };
        let foreign = keys::fold(self.entries.keys().filter(is_foreign));
        (!foreign.is_empty()).then(|| {
            format!(
                "{} seems to be of another model: this one has no such layers, or no experts in them: {}",
                self.path().display(),
                some_of(&foreign)
            )
        })
    }
}

impl Statistics {
    fn entry(&self, weight: &str) -> Option<&Arc<Entry>> {
        let find =
            |name: &str| names::entries_of(name).iter().find_map(|entry| self.imatrix.entries.get(entry));
        // `calibrate` sees a weight under the name that transformers gives it at load.
        find(weight).or_else(|| find(&Modules::of(&self.config).locate(weight)?.name))
    }

    /// Returns `None` for a tensor that is neither a matrix nor a stack of experts.
    fn need(&self, weight: &str, shape: &[usize], entry: &Entry) -> Option<Need> {
        if shape.contains(&0) {
            return None;
        }
        let &[rows, width] = shape else {
            let width = match stack(weight, shape, &self.config)? {
                Stack::Divisible(division) if division.is_transposed => shape[1],
                Stack::Interleaved => shape[1],
                Stack::Divisible(_) | Stack::Whole => shape[2],
            };
            return Some(Need { first_row: 0, rows: shape[0], width });
        };
        keys::module_of_weight(weight)?;
        let groups = entry.spec().values() as usize / width;
        let is_grouped = names::is_grouped(&entry.name) && rows.is_multiple_of(groups);
        let first_row = roles::expert(weight).map_or(0, |expert| expert.number as usize);
        Some(Need { first_row, rows: if is_grouped { groups } else { 1 }, width })
    }

    fn check_sizes(&self, model: &Model) -> Result<()> {
        let path = self.imatrix.path();
        let mut needs = Vec::new();
        let mut rows: BTreeMap<&str, usize> = BTreeMap::new();
        for (name, weight) in model.weights.iter().filter(|(_, weight)| weight.shape().len() > 1) {
            let Some(entry) = self.entry(name) else { continue };
            let Some(need) = self.need(name, weight.shape(), entry) else { continue };
            let most = rows.entry(&entry.name).or_default();
            *most = (need.first_row + need.rows).max(*most);
            // The shape of a quantised weight may be that of its packed codes.
            if weight.plain().is_some() {
                needs.push((name, entry, need.width));
            }
        }
        if rows.is_empty() {
            return Err(
                Problem::NoWeight(self.imatrix.entries.keys().next().cloned().unwrap_or_default()).at(path)
            );
        }
        for (weight, entry, width) in needs {
            limits::ROW_VALUES.check(width).map_err(|limit| Error::beyond(weight, limit))?;
            let rows = rows[entry.name.as_str()];
            if !entry.has_shape(rows, width) {
                let found = entry.spec().shape.clone();
                let problem = Problem::Shape {
                    entry: entry.name.clone(),
                    found,
                    expected: [rows, width],
                    weight: weight.clone(),
                };
                return Err(problem.at(path));
            }
        }
        Ok(())
    }

    /// Sizes cannot tell two models of one width apart, but their layers can.
    fn describe_other_layers(&self, model: &Model) -> Option<String> {
        let mut layers = BTreeSet::new();
        let mut with_experts = BTreeSet::new();
        for (name, weight) in &model.weights {
            let Some((layer, rest)) = names::split_layer(name) else { continue };
            layers.insert(layer);
            if rest.contains("experts.") || weight.shape().len() == 3 {
                with_experts.insert(layer);
            }
        }
        self.imatrix.describe_foreign_entries(&layers, &with_experts)
    }

    /// The statistics of the plain `weight`, whose columns are its last axis unless it is an interleaved stack.
    pub fn columns(&self, weight: &str, shape: &[usize]) -> Result<Result<Columns, Lacking>> {
        let found = self.entry(weight).and_then(|entry| Some((entry, self.need(weight, shape, entry)?)));
        let fits = |(entry, need): &(&Arc<Entry>, Need)| {
            let rows = entry.spec().values() as usize / need.width;
            entry.has_shape(rows, need.width) && need.first_row + need.rows <= rows
        };
        let Some((entry, Need { first_row, rows, width })) = found.filter(fits) else {
            return Ok(Err(Lacking::Entry));
        };
        let reached = entry.reached(width)?.get(first_row..first_row + rows);
        if !reached.is_some_and(|reached| reached.contains(&true)) {
            return Ok(Err(Lacking::Tokens));
        }
        let span = (shape.iter().product::<usize>() / rows) as u64;
        Ok(Ok(Columns { entry: entry.clone(), first_row, width, span }))
    }
}
