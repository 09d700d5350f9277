//! Reports as lines for people.

use std::path::Path;

use bytesize::ByteSize;
use ckptforge_pipeline::{Demo, Inspection, MapInfo, Report, Tally, Totals, Verification};

/// Folded names shown for one thing that happened. `--json` has them all.
const CHANGED_LINES: usize = 12;
const WIDEST_NAME: usize = 110;
const LEFT_ALONE_LINES: usize = 3;
/// One long cell must not push every other row off the screen.
const WIDEST_COLUMN: usize = 72;

pub fn column_widths<const N: usize>(rows: &[[String; N]]) -> [usize; N] {
    std::array::from_fn(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.filter(|width| *width <= WIDEST_COLUMN).max().unwrap_or(0)
    })
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn totals(totals: Totals) -> String {
    format!(
        "{}, {}{}",
        counted(totals.tensors, "tensor"),
        if totals.estimate { "about " } else { "" },
        size(totals.bytes)
    )
}

fn tally(lines: &mut Vec<String>, heading: String, tally: &Tally, most: usize) {
    lines.push(format!("  {heading}: {}", tally.count));
    let shown = if tally.names.len() > most + 1 { most } else { tally.names.len() };
    // A scattered choice of experts can fold to a very long line.
    let clip = |name: &String| {
        if name.chars().count() > WIDEST_NAME {
            name.chars().take(WIDEST_NAME).chain("...".chars()).collect()
        } else {
            name.clone()
        }
    };
    lines.extend(tally.names[..shown].iter().map(|name| format!("    {}", clip(name))));
    if shown < tally.names.len() {
        lines.push(format!("    ... and {} more such lines", tally.names.len() - shown));
    }
}

pub fn conversion(report: &Report, destination: Option<&Path>) -> Vec<String> {
    let mut lines = Vec::new();
    // The stages of a chain share the screen, and what one leaves alone the next may well take.
    let is_chain = report.stages.len() > 1;
    for stage in &report.stages {
        lines.push(stage.kind.to_owned());
        for changed in &stage.changed {
            tally(
                &mut lines,
                changed.what.clone(),
                changed,
                if is_chain { CHANGED_LINES / 3 } else { CHANGED_LINES },
            );
        }
        if is_chain && !stage.left_alone.is_empty() {
            let reasons: Vec<String> =
                stage.left_alone.iter().map(|left| format!("{} ({})", left.count, left.what)).collect();
            lines.push(format!("  left alone: {}", reasons.join(", ")));
        }
        for left in stage.left_alone.iter().filter(|_| !is_chain) {
            tally(&mut lines, format!("left alone ({})", left.what), left, LEFT_ALONE_LINES);
        }
    }
    let share = 100.0 * report.output.bytes as f64 / report.input.bytes.max(1) as f64;
    lines.push(String::new());
    lines.push(format!("before    {}", totals(report.input)));
    lines.push(format!("after     {} ({share:.1}%)", totals(report.output)));
    for tier in &report.tiers {
        let error =
            tier.relative_rms.map_or(String::new(), |error| format!(", relative RMS error {error:.4}"));
        lines.push(format!(
            "  {:15} {}, {}, {:.2} bits a weight{error}",
            tier.format,
            counted(tier.weights, "tensor"),
            size(tier.bytes),
            tier.bits_per_weight
        ));
    }
    if !report.not_copied.is_empty() {
        lines.push(format!("skipped   {}", report.not_copied.join(", ")));
    }
    lines.push(format!("opens in  {}", report.loaders));
    lines.extend(checked(&report.checks));
    let files = counted(report.files.len(), "file");
    if report.resumed > 0 {
        lines.push(format!("resumed   {} from an earlier run", counted(report.resumed, "finished file")));
    }
    match destination {
        _ if report.dry_run => lines.push(format!("dry run   {files} planned, nothing written")),
        Some(destination) if report.part.is_some() => lines.extend(report.part.iter().map(|share| {
            let next = format!("when all parts are done: ckptforge finish {}", destination.display());
            format!("wrote     part {} ({files}); {next}", share.part)
        })),
        Some(destination) => lines.push(format!("wrote     {} ({files})", destination.display())),
        None => {}
    }
    lines
}

fn checked(checks: &[String]) -> impl Iterator<Item = String> {
    checks.iter().map(|check| format!("checked   {check}"))
}

pub fn verification(verification: &Verification) -> Vec<String> {
    let verdict = match verification.problems.len() {
        0 => format!("passed    {}", totals(verification.input)),
        problems => format!("FAILED    {}", counted(problems, "problem")),
    };
    let device = verification.device.iter().map(|device| format!("device    {device}"));
    let on_cpu = verification.on_cpu.iter().map(|work| format!("on CPU    {work}"));
    device.chain(on_cpu).chain(checked(&verification.checks)).chain([verdict]).collect()
}

pub fn finished(output: Totals, destination: &Path) -> Vec<String> {
    vec![format!("wrote     {} ({})", destination.display(), totals(output))]
}

pub fn demo(demo: &Demo) -> Vec<String> {
    let mut lines = conversion(&demo.report, None);
    lines.push(String::new());
    lines.push(match &demo.folder {
        Some(folder) => format!("{folder} has the source, the recipe and the output, and three models to try commands on: llama, moe and deepseek-v4."),
        None => "To keep these files, and get small models to try commands on: ckptforge demo DIR".into(),
    });
    lines
}

pub fn inspection(inspection: &Inspection) -> Vec<String> {
    let rows: Vec<[String; 5]> = (inspection.folded.iter())
        .map(|row| {
            let shape = row.shape.as_ref().map_or("varies".into(), |shape| format!("{shape:?}"));
            [row.name.clone(), row.dtype.clone(), shape, format!("x{}", row.count), size(row.bytes)]
        })
        .collect();
    let [a, b, c, d, e] = column_widths(&rows);
    let mut lines: Vec<String> = rows
        .iter()
        .map(|[name, dtype, shape, count, size]| {
            format!("{name:a$}  {dtype:b$}  {shape:c$}  {count:>d$}  {size:>e$}")
        })
        .collect();

    lines.push(String::new());
    lines.push(format!(
        "total      {} in {}",
        totals(inspection.input),
        counted(inspection.files.len(), "file")
    ));
    lines.extend(inspection.dtypes.iter().map(|(dtype, share)| format!("  {dtype:8} {}", totals(*share))));
    let layout = |(layout, count): (&&str, &usize)| {
        format!("{layout} ({})", counted(*count, if *layout == "df11" { "group" } else { "weight" }))
    };
    let layouts: Vec<String> = inspection.layouts.iter().map(layout).collect();
    lines.push(format!("quantised  {}", if layouts.is_empty() { "none".into() } else { layouts.join(", ") }));
    if let Some(family) = &inspection.family {
        lines.push(format!(
            "key map    {}, dialect {}",
            family.map,
            family.dialect.as_deref().unwrap_or("mixed or ambiguous")
        ));
    }
    if !inspection.made_by.is_empty() {
        lines.push(format!("made by    ckptforge: {}", inspection.made_by.join(", ")));
    }
    lines
}

pub fn maps(maps: &[MapInfo]) -> Vec<String> {
    let mut lines = Vec::new();
    for map in maps {
        if let Some(text) = map.text {
            return text.lines().map(str::to_owned).collect();
        }
        lines.push(format!("{}: {}", map.name, map.about));
        for dialect in &map.dialects {
            lines.push(format!(
                "  {:20}{}{}",
                dialect.name,
                dialect.about,
                if dialect.input_only { " (input only)" } else { "" }
            ));
        }
    }
    lines
}
