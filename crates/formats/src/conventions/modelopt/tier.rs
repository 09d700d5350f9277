//! The tier file: which modules are MXFP8, under the names that a server gives them.

use std::collections::{BTreeSet, HashMap};

use ckptforge_engine::names::{self, split_last};
use ckptforge_engine::{Input, PlanContext, Result, SideFile};
use serde::Deserialize;
use serde_json::Value;

use super::hybrid::is_hybrid;
use super::layouts::MXFP8;
use crate::model::Model;
use crate::roles::fused_modules;
use crate::stacks;
use crate::weight::Weight;

/// The file's name, and the key of the module table that holds the tier.
const FILE: &str = "mxfp8_tier.json";

#[derive(Deserialize)]
pub struct Tier {
    pub module_prefixes: Vec<String>,
}

/// What a tier's entries come to in one model.
#[derive(Default)]
pub struct Resolved<'a> {
    pub modules: BTreeSet<&'a str>,
    /// Entries that match nothing, and the missing parts of fused ones.
    pub dead: Vec<String>,
}

impl Tier {
    /// Those of `modules` that the tier file lists. Its dead entries are reported.
    pub fn read<'a>(
        input: &Input,
        modules: &[&'a str],
        context: &mut PlanContext,
    ) -> Result<BTreeSet<&'a str>> {
        let tier: Tier = input.parse(
            input.contents(context)?,
            r#"a tier file, {"module_prefixes": ["layers.1.mlp.down_proj"]}"#,
        )?;
        let resolved = tier.resolve(modules);
        context.unmatched("the tier", &resolved.dead, modules);
        Ok(resolved.modules)
    }

    /// An entry is a run of whole segments anywhere in a module's name, and takes all beneath it.
    pub fn resolve<'a>(&self, modules: &[&'a str]) -> Resolved<'a> {
        let spellings: Vec<Vec<Vec<String>>> =
            self.module_prefixes.iter().map(|entry| spellings(entry.trim_matches('.'))).collect();
        let mut found: HashMap<&str, Vec<&str>> =
            spellings.iter().flatten().flatten().map(|run| (run.as_str(), Vec::new())).collect();
        for module in modules {
            for prefix in names::ancestors(module).chain([*module]) {
                for start in [0].into_iter().chain(prefix.match_indices('.').map(|(dot, _)| dot + 1)) {
                    found.entry(&prefix[start..]).and_modify(|matches| matches.push(module));
                }
            }
        }
        let mut resolved = Resolved::default();
        let is_found = |run: &String| !found[run.as_str()].is_empty();
        for spellings in &spellings {
            let runs = spellings.iter().find(|runs| runs.iter().any(is_found)).unwrap_or(&spellings[0]);
            resolved.modules.extend(runs.iter().flat_map(|run| &found[run.as_str()]));
            resolved.dead.extend(runs.iter().filter(|run| !is_found(run)).cloned());
        }
        resolved
    }
}

/// The entry itself, and then the sets of parts that it may stand for.
fn spellings(entry: &str) -> Vec<Vec<String>> {
    let (scope, last) = split_last(entry);
    let parts = fused_modules().get(last).into_iter().flatten();
    let parts = parts.map(|parts| parts.iter().map(|part| format!("{scope}{part}")).collect());
    [vec![entry.to_owned()]].into_iter().chain(parts).collect()
}

/// The modules of the model's tier, if it has one.
pub fn modules(model: &Model) -> Option<BTreeSet<String>> {
    model.declarations.tables.get(FILE).map(|table| table.keys().cloned().collect())
}

/// Gives the model a tier file that lists `modules`.
pub fn set(model: &mut Model, modules: impl IntoIterator<Item = String>) {
    model.declarations.tables.insert(FILE, modules.into_iter().map(|module| (module, Value::Null)).collect());
}

/// What the side file lists. A file that fits nothing in this model is not its tier.
fn in_side_file(model: &Model) -> Option<Resolved<'_>> {
    let contents = model.side_files.get(FILE)?.read_object(FILE).ok()?;
    let tier = Tier::deserialize(Value::Object(contents.values)).ok()?;
    let stacks = model
        .weights
        .iter()
        .filter(|(name, weight)| stacks::stack(name, weight.shape(), &model.config).is_some());
    let mut modules = model.matrices();
    modules.extend(stacks.map(|(name, _)| names::module_of(name)));
    let resolved = tier.resolve(&modules);
    (!resolved.modules.is_empty() || tier.module_prefixes.is_empty()).then_some(resolved)
}

/// Reads the tier of a model whose weights have been recognised.
pub(crate) fn lift(model: &mut Model) {
    if let Some(resolved) = in_side_file(model) {
        let modules: Vec<String> = resolved.modules.into_iter().map(str::to_owned).collect();
        set(model, modules);
    }
}

fn is_for_hybrid(model: &Model) -> bool {
    model.declarations.blocks.first().is_some_and(|block| is_hybrid(&block.object))
}

/// Keeps in the tier what is MXFP8, and in a hybrid what its loader makes MXFP8 at load.
pub(super) fn tidy(model: &mut Model) {
    let is_for_hybrid = is_for_hybrid(model);
    let belongs =
        |weight: &Weight| is_for_hybrid || weight.quantized().is_some_and(|weight| *weight.layout == MXFP8);
    if let Some(table) = model.declarations.tables.get_mut(FILE) {
        table.retain(|module, _| {
            model.weights.get(&names::weight_of(module)).or(model.weights.get(module)).is_some_and(belongs)
        });
        if table.is_empty() && !is_for_hybrid {
            model.declarations.tables.remove(FILE);
            model.side_files.remove(FILE);
        }
    }
}

pub(super) fn lower(model: &mut Model) {
    let Some(modules) = modules(model) else { return };
    // A copy keeps the file as it is, even if some of its entries match nothing.
    let is_copy = model.declarations.lifted == model.declarations.described;
    let is_true =
        |listed: Resolved| listed.modules.iter().eq(&modules) && (is_copy || listed.dead.is_empty());
    if modules.is_empty() && !is_for_hybrid(model) {
        model.side_files.remove(FILE);
    } else if !in_side_file(model).is_some_and(is_true) {
        model.side_files.insert(FILE.into(), SideFile::Text(render_entries(&entries(&modules))));
    }
}

/// The entries that stand for `modules`, under their fused runtime names.
pub fn entries(modules: &BTreeSet<String>) -> BTreeSet<String> {
    let entry = |module: &String| {
        let (scope, last) = split_last(module);
        let is_whole = |parts: &[String]| {
            parts.iter().any(|part| part == last)
                && parts.iter().all(|part| modules.contains(&format!("{scope}{part}")))
        };
        let fused = fused_modules().iter().find(|(_, spellings)| is_whole(&spellings[0]));
        let name = format!("{scope}{}", fused.map_or(last, |(fused, _)| fused));
        // The server drops whatever comes before the first `layers.`.
        let start = name.find(".layers.").filter(|_| !name.starts_with("layers.")).map_or(0, |dot| dot + 1);
        name[start..].to_owned()
    };
    modules.iter().map(entry).collect()
}

/// A tier file, laid out as the published one is.
pub fn render_entries(entries: &BTreeSet<String>) -> String {
    let lines: Vec<String> = entries.iter().map(|entry| Value::from(entry.as_str()).to_string()).collect();
    format!("{{\n\"module_prefixes\": [\n{}\n]\n}}", lines.join(",\n"))
}
