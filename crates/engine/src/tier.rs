//! The tier file: which modules are MXFP8, under the names that a server gives them.

use std::collections::{BTreeSet, HashMap};

use ckptforge_store::document;
use serde::Deserialize;

use crate::checkpoint::Checkpoint;
use crate::names::split_last;
use crate::roles::fused_modules;
use crate::{Input, PlanContext, Result, layout, names};

pub const FILE: &str = "mxfp8_tier.json";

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

/// The modules of the checkpoint's tier file, if it has one that is true of it.
pub fn modules_of(checkpoint: &Checkpoint) -> Option<BTreeSet<String>> {
    if checkpoint.tier.is_some() {
        return checkpoint.tier.clone();
    }
    let tier = Tier::deserialize(document::read(checkpoint.side_files.get(FILE)?).ok()?.value).ok()?;
    let weights = layout::logical_shapes(&checkpoint.tensors);
    let matrices = weights.iter().filter(|(_, shape)| shape.len() == 2);
    let resolved =
        tier.resolve(&matrices.filter_map(|(name, _)| names::module_of_weight(name)).collect::<Vec<_>>());
    (!resolved.modules.is_empty()).then(|| resolved.modules.into_iter().map(str::to_owned).collect())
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
    let lines: Vec<String> =
        entries.iter().map(|entry| serde_json::Value::from(entry.as_str()).to_string()).collect();
    format!("{{\n\"module_prefixes\": [\n{}\n]\n}}", lines.join(",\n"))
}
