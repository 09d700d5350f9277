//! The text summaries of `diff` and `infer-map`.

use std::path::Path;

use ckptforge_pipeline::{ConfigDifference, Diff, Inference, StorageDifference, ValueDifference};
use serde_json::Value;

use crate::summary::{clipped, counted, listing, renamed_line, totals};

/// How many lines one kind of finding gets. `--json` has them all.
const LINES: usize = 40;

fn sections<const N: usize>(sections: [(&str, Vec<String>); N]) -> Vec<String> {
    let filled = sections.into_iter().filter(|(_, entries)| !entries.is_empty());
    let mut lines: Vec<String> =
        filled.flat_map(|(heading, entries)| listing(heading.into(), &entries, LINES)).collect();
    if !lines.is_empty() {
        lines.push(String::new());
    }
    lines
}

fn name_lines(names: &[String]) -> Vec<String> {
    names.iter().map(|name| clipped(name)).collect()
}

fn storage_lines(differences: &[StorageDifference]) -> Vec<String> {
    let lines = |StorageDifference { names, a, b }: &StorageDifference| -> Vec<String> {
        names.iter().map(|name| format!("{}: {a} -> {b}", clipped(name))).collect()
    };
    differences.iter().flat_map(lines).collect()
}

fn value_line(values: &ValueDifference) -> String {
    let ValueDifference { names, relative_rms, largest_error, .. } = values;
    format!(
        "{}: relative RMS {relative_rms:.2e}, largest error {largest_error:.2e}",
        clipped(&names.join(", "))
    )
}

fn config_line(ConfigDifference { key, a, b }: &ConfigDifference) -> String {
    let shown =
        |value: &Option<Value>| value.as_ref().map_or("absent".into(), |value| clipped(&value.to_string()));
    format!("{}: {} -> {}", clipped(key), shown(a), shown(b))
}

pub fn diff(diff: &Diff) -> Vec<String> {
    let values = |ok| diff.values.iter().filter(|values| values.ok == ok).map(value_line).collect();
    let mut lines = sections([
        ("only in A", name_lines(&diff.only_in_a)),
        ("only in B", name_lines(&diff.only_in_b)),
        ("only renamed", diff.renamed.iter().map(renamed_line).collect()),
        ("shapes", storage_lines(&diff.shapes)),
        ("dtypes", storage_lines(&diff.dtypes)),
        ("values", values(false)),
        ("values, within --max-error", values(true)),
        ("bytes", diff.unmeasured.iter().map(|entry| format!("not measured: {entry}")).collect()),
        ("config", diff.config.iter().map(config_line).collect()),
    ]);
    lines.push(format!("A         {}", totals(diff.a)));
    lines.push(format!("B         {}", totals(diff.b)));
    lines.push(format!("same      {} with one name and equal values", counted(diff.same, "weight")));
    lines.extend(diff.not_checked.iter().map(|skipped| format!("not checked: {skipped}")));
    lines.push(match diff.max_error {
        _ if !diff.equal => format!("DIFFERENT in {}", diff.differences().join(", ")),
        Some(limit) => format!("equal within a relative RMS error of {limit}"),
        None => "equal".into(),
    });
    lines
}

pub fn problems(diff: &Diff) -> Vec<String> {
    if diff.equal { Vec::new() } else { vec![format!("A and B differ in {}", diff.differences().join(", "))] }
}

pub fn inference(inference: &Inference, written: Option<&Path>) -> Vec<String> {
    let mut lines = sections([
        ("from A to B", inference.renamed.iter().map(renamed_line).collect()),
        (
            "paired by their neighbours' names, since their values equal those of others",
            inference.settled.iter().map(renamed_line).collect(),
        ),
        ("in another dtype, which a map does not change", storage_lines(&inference.casts)),
        ("no rule, in A", name_lines(&inference.unmatched_in_a)),
        ("no rule, in B", name_lines(&inference.unmatched_in_b)),
        ("with other values in B", name_lines(&inference.differing)),
    ]);
    let extent = if inference.complete { "all that it has" } else { "but the map is INCOMPLETE" };
    lines.push(format!(
        "checked   the map makes {} of B from A, {extent}",
        counted(inference.checked, "weight")
    ));
    lines.extend(
        written.map(|path| format!("wrote     {} ({})", path.display(), counted(inference.rules, "rule"))),
    );
    lines
}
