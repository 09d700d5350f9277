//! The text summaries that commands print.

use std::collections::BTreeMap;
use std::path::Path;

use bytesize::ByteSize;
use ckptforge_pipeline::{
    Compatibility, ComponentReport, Demo, MapInfo, NotChecked, RENAMED, Renamed, Report, StageReport, Tally,
    TierReport, Totals, Verification,
};
use ckptforge_store::clipped_to;

/// How many folded names a summary shows for one tally. `--json` has them all.
const CHANGED_LINES: usize = 12;
const CHANGED_LINES_IN_CHAIN: usize = 4;
const RENAMED_LINES: usize = 60;
const LEFT_ALONE_LINES: usize = 3;
/// Nobody expects norms and biases to change, so a tally with this reason shows no names.
const NOT_A_MATRIX: &str = "no weight matrix";
/// A scattered choice of experts can fold to a very long name, which is cut at this width.
const WIDEST_NAME: usize = 110;
/// A wider cell does not widen its column, since it would push every other row off the screen.
pub const WIDEST_COLUMN: usize = 72;

const DEMO_INTRODUCTION: &str =
    "The demo makes a small DeepSeek-V4 with random weights, and converts it with four stages in one pass.";
const DEMO_MIXES_FORMATS: &str = "The demo mixes formats to show each stage. For a real model, --loader NAME picks one that the loader opens.";

pub fn column_widths<const N: usize>(rows: &[[String; N]]) -> [usize; N] {
    std::array::from_fn(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.filter(|width| *width <= WIDEST_COLUMN).max().unwrap_or(0)
    })
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

/// A count with its noun: `1 file`, `2 files`.
pub fn counted(count: usize, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{plural}")
}

pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

pub fn totals(totals: Totals) -> String {
    let about = if totals.estimate { "about " } else { "" };
    format!("{}, {about}{}", counted(totals.tensors, "tensor"), size(totals.bytes))
}

pub fn clipped(name: &str) -> String {
    clipped_to(name, WIDEST_NAME)
}

/// A heading, and about `most` of `entries` beneath it.
pub fn listing(heading: String, entries: &[String], most: usize) -> Vec<String> {
    // A line that says "and 1 more" would take as much room as the entry that it hides.
    let shown = if entries.len().saturating_sub(1) > most { most } else { entries.len() };
    let mut lines = vec![heading];
    lines.extend(entries[..shown].iter().map(|entry| format!("    {entry}")));
    if shown < entries.len() {
        lines.push(format!("    ... and {} more such lines", entries.len() - shown));
    }
    lines
}

/// A tally's count, with its share if it counts weights: `18 of 30 weights`.
fn count_of(tally: &Tally) -> String {
    match tally.among {
        Some(all) => format!("{} of {}", tally.count, counted(all, "weight")),
        None => tally.count.to_string(),
    }
}

fn tally_lines(heading: &str, tally: &Tally, most: usize) -> Vec<String> {
    let names: Vec<String> = tally.names.iter().map(|name| clipped(name)).collect();
    listing(format!("  {heading}: {}", count_of(tally)), &names, most)
}

/// Old names and new, as in `a.{0..3}.qkv -> b.{0..3}.q + b.{0..3}.kv  (split)`.
pub fn renamed_line(line: &Renamed) -> String {
    let side = |names: &[String]| names.iter().map(|name| clipped(name)).collect::<Vec<_>>().join(" + ");
    let operations = if line.operations.is_empty() {
        String::new()
    } else {
        format!("  ({})", line.operations.join(", "))
    };
    format!("{} -> {}{operations}", side(&line.from), side(&line.to))
}

/// A stage of a chain gets fewer lines: the stages share the screen, and a later one may well take
/// what this one leaves alone.
fn stage_lines(stage: &StageReport, is_in_chain: bool, is_dry_run: bool) -> Vec<String> {
    let mut lines =
        vec![stage.component.as_ref().map_or(stage.kind.into(), |name| format!("{} {name}", stage.kind))];
    let most = if is_in_chain { CHANGED_LINES_IN_CHAIN } else { CHANGED_LINES };
    for changed in &stage.changed {
        let Some(map) = changed.what.strip_suffix(RENAMED) else {
            lines.extend(tally_lines(&changed.what, changed, most));
            continue;
        };
        // A dry run is how one looks at a rename, so it hides no line.
        let most = if is_dry_run {
            usize::MAX
        } else if is_in_chain {
            most
        } else {
            RENAMED_LINES
        };
        let pairs: Vec<String> = stage.renamed.iter().map(renamed_line).collect();
        lines.extend(listing(format!("  {map}renamed: {}", count_of(changed)), &pairs, most));
    }
    if !is_in_chain {
        for left in &stage.left_alone {
            let heading = format!("left alone ({})", left.what);
            if left.what == NOT_A_MATRIX {
                lines.push(format!("  {heading}: {}", count_of(left)));
            } else {
                lines.extend(tally_lines(&heading, left, LEFT_ALONE_LINES));
            }
        }
    } else if !stage.left_alone.is_empty() {
        let reason = |left: &Tally| format!("{} ({})", left.count, left.what);
        let reasons: Vec<String> = stage.left_alone.iter().map(reason).collect();
        lines.push(format!("  left alone: {}", reasons.join(", ")));
    }
    lines
}

fn tier_line(tier: &TierReport) -> String {
    let tensors = counted(tier.weights, "tensor");
    let bits = tier.bits_per_weight;
    let error = tier.relative_rms.map_or(String::new(), |error| format!(", relative RMS error {error:.4}"));
    let weighted = tier
        .weighted_relative_rms
        .map_or(String::new(), |error| format!(" (weighted by importance {error:.4})"));
    let against = if tier.source_is_lossy && !error.is_empty() {
        " from a source that is itself quantised"
    } else {
        ""
    };
    format!(
        "  {:15} {tensors}, {}, {bits:.2} bits a weight{error}{weighted}{against}",
        tier.format,
        size(tier.bytes)
    )
}

fn cloning_line(cloned: u64, total: u64) -> String {
    match cloned {
        0 => format!(
            "copied    {}; nothing could be cloned, since that needs SRC and DST on one file system with reflinks",
            size(total)
        ),
        _ => format!("cloned    {}, which take no more disk; copied {}", size(cloned), size(total - cloned)),
    }
}

pub fn loader_lines(compatibility: &BTreeMap<String, Compatibility>) -> Vec<String> {
    let line = |(loader, entry): (&String, &Compatibility)| {
        format!("  {loader:13} {}: {}", entry.status, entry.reason)
    };
    compatibility.iter().map(line).collect()
}

pub fn component_lines(components: &[ComponentReport]) -> Vec<String> {
    let cells = |component: &ComponentReport| {
        let carried = (component.converted == Some(false)).then_some("carried over");
        let notes: Vec<&str> = component.layouts.iter().copied().chain(carried).collect();
        [clipped(&component.name), totals(component.size), notes.join(", ")]
    };
    let rows: Vec<[String; 3]> = components.iter().map(cells).collect();
    let [names, sizes, _] = column_widths(&rows);
    let line = |[name, size, notes]: &[String; 3]| {
        format!("  {name:names$}  {size:sizes$}  {notes}").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

fn check_lines(checks: &[String], not_checked: &[NotChecked]) -> Vec<String> {
    let checked = checks.iter().map(|check| format!("checked   {check}"));
    let skipped = not_checked.iter().map(|skipped| format!("not checked: {skipped}"));
    checked.chain(skipped).collect()
}

/// The last line of a conversion's summary. The demo has no destination to name.
fn outcome_line(report: &Report, destination: Option<&Path>) -> Option<String> {
    let files = counted(report.files.len(), "file");
    if report.dry_run {
        return Some(format!("dry run   {files} planned, nothing written"));
    }
    let destination = destination?.display();
    Some(match &report.part {
        Some(share) => format!(
            "wrote     part {} ({files}); when all parts are done: ckptforge finish {destination}",
            share.part
        ),
        None => format!("wrote     {destination} ({files})"),
    })
}

pub fn conversion(report: &Report, destination: Option<&Path>) -> Vec<String> {
    let mut lines = Vec::new();
    for stage in &report.stages {
        lines.extend(stage_lines(stage, report.stages.len() > 1, report.dry_run));
    }
    lines.push(String::new());
    lines.push(format!("before    {}", totals(report.input)));
    // A part's size says nothing of how much the model shrinks.
    let share = match &report.part {
        Some(_) if !report.dry_run => "this part".into(),
        _ => percent(report.output.bytes, report.input.bytes),
    };
    lines.push(format!("after     {} ({share})", totals(report.output)));
    lines.extend(component_lines(&report.components));
    lines.extend(report.tiers.iter().map(tier_line));
    lines.extend(report.cloned_bytes.map(|cloned| cloning_line(cloned, report.output.bytes)));
    lines.push(format!("opens in  {}", report.loaders));
    lines.extend(loader_lines(&report.compatibility));
    if !report.not_copied.is_empty() {
        lines.push(format!("skipped   {}", report.not_copied.join(", ")));
    }
    lines.extend(check_lines(&report.checks, &report.not_checked));
    if report.resumed > 0 {
        lines.push(format!("resumed   {} from an earlier run", counted(report.resumed, "finished file")));
    }
    lines.extend(outcome_line(report, destination));
    lines
}

pub fn verification(verification: &Verification) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(device) = &verification.device {
        lines.push(format!("device    {device}"));
    }
    for work in &verification.on_cpu {
        lines.push(format!("on CPU    {work}"));
    }
    lines.extend(check_lines(&verification.checks, &verification.not_checked));
    lines.push(match verification.problems.len() {
        0 => format!("passed    {}", totals(verification.input)),
        problems => format!("FAILED    {}", counted(problems, "problem")),
    });
    lines
}

pub fn finished(output: Totals, destination: &Path) -> Vec<String> {
    vec![format!("wrote     {} ({})", destination.display(), totals(output))]
}

pub fn demo(demo: &Demo) -> Vec<String> {
    let mut lines = vec![DEMO_INTRODUCTION.into(), String::new()];
    lines.extend(conversion(&demo.report, None));
    lines.push(String::new());
    lines.push(DEMO_MIXES_FORMATS.into());
    match &demo.folder {
        Some(folder) => {
            lines.push(format!(
                "{folder} has source/, recipe.toml and output/, and small models to try commands on:"
            ));
            lines.push(
                "llama/ with adapter/, moe/, deepseek-v4/, pipeline/ and all-in-one.safetensors".into(),
            );
        }
        None => lines
            .push("To keep these files, and get small models to try commands on: ckptforge demo DIR".into()),
    }
    lines
}

/// The list of key maps, or the text of the one map that the user named.
pub fn maps(maps: &[MapInfo]) -> Vec<String> {
    if let Some(text) = maps.iter().find_map(|map| map.text) {
        return text.lines().map(str::to_owned).collect();
    }
    let mut lines = Vec::new();
    for map in maps {
        lines.push(format!("{}: {}", map.name, map.about));
        for dialect in &map.dialects {
            let note = if dialect.input_only { " (input only)" } else { "" };
            lines.push(format!("  {:20}{}{note}", dialect.name, dialect.about));
        }
    }
    lines
}
