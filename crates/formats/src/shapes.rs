//! The shapes that another tool's files do not store, by the rules in `mappings/shapes.toml`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ckptforge_engine::names::{self, is_numbered};
use ckptforge_engine::{Config, Input, PlanContext, Result, Tensor, document};
use fancy_regex::Regex;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::config::text_part;
use crate::lift::open;
use crate::roles::{self, Role};

/// By tensor name.
pub type Shapes = BTreeMap<String, Vec<usize>>;

/// Reads what `--shapes` names.
pub fn read(input: &Input, context: &mut PlanContext) -> Result<Shapes> {
    let read = |path: &Path| -> Result<Value> {
        if path.extension().is_some_and(|extension| extension == "json") {
            let document = document::read(path)?;
            if document.value.get("weight_map").is_none() {
                context.warn_repaired(path, &document.repairs);
                return Ok(document.value);
            }
        }
        Ok(json!(open(path)?.shapes()))
    };
    input.parse(input.contents_or(read)?, r#"shapes by tensor name, {"a.weight": [4096, 1024]}"#)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    block_norms: Vec<String>,
    #[serde(deserialize_with = "whole_name")]
    text_modules: Regex,
    rule: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    #[serde(deserialize_with = "whole_name")]
    modules: Regex,
    rows: Option<u64>,
    columns: Option<u64>,
    hidden: Option<String>,
    beside: Option<String>,
}

fn whole_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Regex, D::Error> {
    Regex::new(&format!("^(?:{})$", String::deserialize(deserializer)?)).map_err(serde::de::Error::custom)
}

/// Works out members' shapes from the tensors that are stored plain, and from the config.
pub struct Deducer<'a> {
    config: &'a Config,
    /// The shapes of the tensors that are stored plain.
    plain: BTreeMap<&'a str, &'a [usize]>,
    /// The weights that are not stored plain.
    members: BTreeSet<String>,
    table: Table,
}

impl<'a> Deducer<'a> {
    pub fn new(
        config: &'a Config,
        plain: impl IntoIterator<Item = (&'a String, &'a Tensor)>,
        members: BTreeSet<String>,
    ) -> Deducer<'a> {
        let plain = plain.into_iter().map(|(name, tensor)| (name.as_str(), &tensor.spec.shape[..])).collect();
        let table = toml::from_str(include_str!("../../../mappings/shapes.toml"));
        Deducer { config, plain, members, table: table.expect("a valid built-in table") }
    }

    /// The shape of a `weight` of so many values, and what it follows from.
    pub fn shape(&self, weight: &str, values: u64) -> Option<(Vec<usize>, &'static str)> {
        let module = names::module_of_weight(weight)?;
        // A Conv1D is transposed, and a norm has one side only.
        if [Role::Conv1d, Role::Norm].contains(&Role::of(module, self.config)) {
            return None;
        }
        let other_side = |side: u64| (side > 0 && values.is_multiple_of(side)).then(|| values / side);
        if let Some(rows) = self.length_of(&format!("{module}.bias")) {
            return Some((vec![rows as usize, other_side(rows)? as usize], "shaped by the bias"));
        }
        let (rule, hidden) = (self.table.rule.iter())
            .filter(|rule| self.applies(rule, module))
            .find_map(|rule| Some((rule, self.hidden_size(rule, module)?)))?;
        let side = hidden.checked_mul(rule.rows.or(rule.columns)?)?;
        let [rows, columns] =
            if rule.rows.is_some() { [side, other_side(side)?] } else { [other_side(side)?, side] };
        if roles::is_end(module) && self.stated("vocab_size").is_some_and(|tokens| tokens != rows) {
            return None;
        }
        Some((vec![rows as usize, columns as usize], "shaped by the hidden size and the role"))
    }

    fn applies(&self, rule: &Rule, module: &str) -> bool {
        let has_sibling = |sibling: &String| {
            let name = format!("{}.{sibling}.weight", names::parent(module).unwrap_or_default());
            self.members.contains(&name) || self.plain.contains_key(name.as_str())
        };
        rule.modules.is_match(module).unwrap_or(false) && rule.beside.iter().all(has_sibling)
    }

    /// The one size that the tensors and the config agree on.
    fn hidden_size(&self, rule: &Rule, module: &str) -> Option<u64> {
        let mut sizes = match &rule.hidden {
            Some(name) => {
                let first_side = self.plain.get(name.as_str()).and_then(|shape| shape.first());
                first_side.map(|side| *side as u64).into_iter().collect()
            }
            None => self.block_norms(module),
        };
        if self.table.text_modules.is_match(module).unwrap_or(false) {
            sizes.extend(self.stated("hidden_size"));
        }
        sizes.first().copied().filter(|_| sizes.len() == 1)
    }

    /// The lengths of the norms of the innermost block around `module` that has any.
    fn block_norms(&self, module: &str) -> BTreeSet<u64> {
        let lengths = |block: &str| {
            let norms = self
                .table
                .block_norms
                .iter()
                .flat_map(|norm| ["weight", "scale"].map(|last| format!("{block}.{norm}.{last}")));
            norms.filter_map(|norm| self.length_of(&norm)).collect::<BTreeSet<u64>>()
        };
        let blocks = names::ancestors(module).filter(|outer| is_numbered(outer));
        blocks.map(lengths).filter(|lengths| !lengths.is_empty()).last().unwrap_or_default()
    }

    fn length_of(&self, vector: &str) -> Option<u64> {
        match self.plain.get(vector)? {
            [length] => Some(*length as u64),
            _ => None,
        }
    }

    /// A size of the text model, by the config.
    fn stated(&self, key: &str) -> Option<u64> {
        text_part(self.config).map_or(self.config.get(key), |text| text.get(key))?.as_u64()
    }
}
