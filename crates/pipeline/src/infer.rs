//! `infer-map`: drafts a key map from samples of two copies of a model, and checks it on all their values.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ckptforge_engine::{
    self as engine, Executor, PlanContext, Progress, Renamed, document, names, parse_value, some_of,
};
use ckptforge_formats::Model;
use ckptforge_rename::Rename;
use ckptforge_rename::infer::{DIALECTS, Draft, Subject, draft};
use ckptforge_store::Guard;
use serde::Serialize;
use serde_json::json;

use crate::diff::StorageDifference;
use crate::diff::values::{Finding, compare_shared};
use crate::error::Error;
use crate::files::OneRank;
use crate::options::Options;
use crate::report::Totals;
use crate::sides::{Side, Source, open_both, take_apart_opaque};

/// The result of [`infer_map`]. Names are folded.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Inference {
    pub a: Totals,
    pub b: Totals,
    /// Whether the map takes every weight of A to an equal one of B, up to a cast, and leaves none of B out.
    pub complete: bool,
    /// The map, as TOML.
    pub map: String,
    pub rules: usize,
    /// How many weights of B the map made rightly.
    pub checked: usize,
    /// What the map does to A.
    pub renamed: Vec<Renamed>,
    /// The weights that B has in another dtype or format. A map does not change those.
    pub casts: Vec<StorageDifference>,
    /// The weights that were paired by their neighbours' names, since their values equal those of others.
    pub settled: Vec<Renamed>,
    /// The weights for which the map has no rule.
    pub unmatched_in_a: Vec<String>,
    pub unmatched_in_b: Vec<String>,
    /// The weights of B whose values differ from what the map makes.
    pub differing: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "no tensor of {a} has its values in {b}; infer-map needs the same weights twice, and not a fine-tune or a quantised copy"
)]
struct Unrelated {
    a: String,
    b: String,
}

/// The key map between `a` and `b`, also written to `output` if that is given.
pub fn infer_map(
    a: &Path,
    b: &Path,
    output: Option<&Path>,
    options: &Options,
    progress: &Progress,
) -> Result<Inference, Error> {
    let run = || {
        let sources = open_both(a, b, &[], Executor::new(progress))?;
        if let Some(source) = sources.iter().find(|source| source.origin.is_one_rank) {
            return Err(engine::Error::rejected(OneRank(source.origin.path.clone())));
        }
        let guard = Guard::new(&sources.each_ref().map(|source| source.origin.paths()).concat());
        let output = output.map(|output| guard.file(output, options.force)).transpose()?;
        let draft =
            draft(&[subject(&sources[0], &sources[1])?, subject(&sources[1], &sources[0])?], progress)?;
        let inference = check(draft, sources, Executor::new(progress))?;
        if let Some(output) = output {
            output.write(&inference.map)?;
        }
        Ok(inference)
    };
    options.on_threads(run).map_err(Error::new)
}

fn subject<'a>(source: &'a Source, other: &Source) -> engine::Result<Subject<'a>> {
    let model = &source.model;
    let side = Side::new(model, &other.model)?;
    let values = model.weights.iter().map(|(name, weight)| {
        (
            name.as_str(),
            side.values(name).map_or_else(|_| weight.tensors()[0].clone(), |values| values.floats),
        )
    });
    Ok(Subject { model, values: values.collect(), is_folder: source.origin.folder.is_some() })
}

/// Runs the map on A as `rename` would, and compares the result with B.
fn check(draft: Draft, [a, b]: [Source; 2], executor: Executor) -> engine::Result<Inference> {
    if draft.rules == 0 {
        let [a, b] = [a, b].map(|source| source.origin.path.display().to_string());
        return Err(engine::Error::rejected(Unrelated { a, b }));
    }
    let mut inference = Inference {
        a: a.stored,
        b: b.stored,
        rules: draft.rules,
        settled: fold_settled(&draft.settled),
        warnings: [a.origin.warnings, b.origin.warnings, draft.warnings].concat(),
        ..Inference::default()
    };
    let mut made = a.model;
    let mut context = PlanContext::default();
    context.allow_unmatched = true;
    context.name_map =
        Some(made.weights.iter().map(|(name, weight)| (name.clone(), weight.tensor_names(name))).collect());
    let names_in_a: Vec<String> = made.weights.keys().cloned().collect();
    match made.run(&rename_by(&draft.text)?, &mut context) {
        Ok(()) => {
            let kept = context.name_map.take().unwrap_or_default();
            let unmatched = names_in_a.into_iter().filter(|name| !kept.contains_key(name)).collect();
            inference.renamed = context.take_tallies().renamed;
            inference.compare(made, b.model, unmatched, &draft.tied, executor)?;
        }
        Err(error) => inference.warnings.extend(
            error
                .messages()
                .iter()
                .map(|why| format!("the map is not checked, since it does not run on A: {why}")),
        ),
    }
    inference.map = inference.comments() + &draft.text;
    Ok(inference)
}

fn rename_by(map: &str) -> engine::Result<Rename> {
    let map = document::toml_from_str(map).map_err(|fault| fault.at("the inferred map".as_ref()))?.value;
    let options = json!({"map": map, "from": DIALECTS[0], "to": DIALECTS[1], "unmapped": "drop"});
    Ok(parse_value(&options).expect("valid options"))
}

fn fold_settled(settled: &[[Vec<String>; 2]]) -> Vec<Renamed> {
    let mut lines: BTreeMap<[String; 2], [Vec<&String>; 2]> = BTreeMap::new();
    for sides in settled {
        let line = lines.entry(sides.each_ref().map(|names| names::template(&names[0]))).or_default();
        line[0].extend(&sides[0]);
        line[1].extend(&sides[1]);
    }
    lines.into_values().map(|[a, b]| Renamed::new(names::fold(a), names::fold(b), Vec::new())).collect()
}

impl Inference {
    fn compare(
        &mut self,
        mut made: Model,
        mut b: Model,
        unmatched_in_a: Vec<String>,
        tied: &[Vec<String>; 2],
        executor: Executor,
    ) -> engine::Result<()> {
        take_apart_opaque(&mut made, &mut b);
        let mut casts: BTreeMap<[String; 2], Vec<&String>> = BTreeMap::new();
        let mut differing = Vec::new();
        for outcome in compare_shared(&made, &b, executor)? {
            if !matches!(outcome.finding, Finding::Equal | Finding::Values { is_cast: true, .. }) {
                differing.push(outcome.name);
                continue;
            }
            self.checked += 1;
            if let Some(storage) = outcome.storage {
                casts.entry(storage).or_default().push(outcome.name);
            }
        }
        self.casts = StorageDifference::all_of(casts);
        self.differing = names::fold(differing);
        let lacking = |model: &Model, other: &Model| -> Vec<String> {
            model.weights.keys().filter(|name| !other.weights.contains_key(*name)).cloned().collect()
        };
        let unmatched = [unmatched_in_a, lacking(&b, &made)];
        let surplus = names::fold(lacking(&made, &b));
        self.unmatched_in_a = names::fold(&unmatched[0]);
        self.unmatched_in_b = names::fold(&unmatched[1]);
        self.complete =
            unmatched.iter().all(Vec::is_empty) && self.differing.is_empty() && surplus.is_empty();

        for ((side, unmatched), tied) in ["A", "B"].iter().zip(&unmatched).zip(tied) {
            let tied: BTreeSet<&String> = tied.iter().collect();
            let (tied, lone): (Vec<_>, Vec<_>) = unmatched.iter().partition(|name| tied.contains(name));
            self.warn(&format!("no rule for these tensors of {side}, which are constant or equal to others, and which their names do not settle"), &names::fold(tied));
            self.warn(
                &format!("no rule for these tensors of {side}, whose values were not found in the other"),
                &names::fold(lone),
            );
        }
        self.warn("the map makes tensors that B lacks", &surplus);
        self.warn("the map makes other values than B has, so check its rules for", &self.differing.clone());
        Ok(())
    }

    fn warn(&mut self, about: &str, names: &[String]) {
        if !names.is_empty() {
            self.warnings.push(format!("{about}: {}", some_of(names)));
        }
    }

    /// What a reader of the map must know, as TOML comments. Names are escaped, since one may hold a line break.
    fn comments(&self) -> String {
        let pair = |line: &Renamed| format!("{} -> {}", line.from.join(" + "), line.to.join(" + "));
        let cast = |cast: &StorageDifference| format!("{} to {}: {}", cast.a, cast.b, some_of(&cast.names));
        let sections = [
            (
                "Paired by their neighbours' names, since their values equal those of others",
                self.settled.iter().map(pair).collect(),
            ),
            ("No rule for these tensors of `a`", self.unmatched_in_a.clone()),
            ("No rule for these tensors of `b`", self.unmatched_in_b.clone()),
            ("The rules give other values than `b` has", self.differing.clone()),
            ("`b` has other dtypes, which a map does not change", self.casts.iter().map(cast).collect()),
        ];
        let mut text = String::new();
        for (heading, lines) in sections.into_iter().filter(|(_, lines): &(_, Vec<String>)| !lines.is_empty())
        {
            text += &format!("# {heading}:\n");
            text.extend(lines.iter().map(|line| format!("#   {}\n", line.escape_debug())));
            text += "\n";
        }
        text
    }
}
