//! The HTML report of a verification: one page, with no script and nothing to fetch.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use ckptforge_engine::names;
use ckptforge_store::FileKind;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::findings::{Measured, Verification};
use crate::escape::for_terminal;
use crate::report::NotChecked;

/// How many rows the table of the worst tensors has. `--json` has them all.
const WORST_SHOWN: usize = 25;
/// The browser enforces this policy, so the name of a tensor can never load or run anything.
const CONTENT_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
const FIGURES: [&str; 4] = ["budget", "largest error", "saturated", "strays"];

/// A layer's number, or `None` for a tensor outside the layers.
type Layer = Option<u32>;

pub(super) const KIND: FileKind =
    FileKind { name: "a report of `verify`", matches: |start| start.contains(": ckptforge verify</title>") };

pub(super) fn page(title: &str, verification: &Verification) -> String {
    let Verification { checks, not_checked, problems, warnings, lossy, .. } = verification;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(CONTENT_POLICY);
                title { (title) ": ckptforge verify" }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body {
                h1 {
                    (title) " "
                    @if problems.is_empty() { span.passed { "passed" } } @else { span.failed { "failed" } }
                }
                ul {
                    @for problem in problems { li.failed { (problem) } }
                    @for warning in warnings { li.warning { (warning) } }
                    @for check in checks { li { (check) } }
                }
                @if !not_checked.is_empty() {
                    h2 { "Not checked" }
                    (not_checked_list(not_checked))
                }
                h2 { "Size by format" }
                (size_table(verification))
                @if lossy.is_empty() {
                    p { "No errors were measured: nothing is lossy, or there was no source to compare with." }
                } @else {
                    h2 { "Error by layer and module" }
                    (heat_map(lossy))
                    h2 { "Worst tensors" }
                    (worst_table(lossy))
                }
            }
        }
    };
    page.into_string().lines().map(|line| for_terminal(line) + "\n").collect()
}

/// Unlike the text summary, the page has room for every name.
fn not_checked_list(not_checked: &[NotChecked]) -> Markup {
    html! {
        ul {
            @for NotChecked { what, why, names } in not_checked {
                li {
                    (what) ", since " (why)
                    @if !names.is_empty() { ": " (names.join(", ")) }
                }
            }
        }
    }
}

fn size_table(verification: &Verification) -> Markup {
    let mut formats = Vec::from_iter(&verification.formats);
    formats.sort_by_key(|(_, totals)| std::cmp::Reverse(totals.bytes));
    html! {
        table {
            tr { th { "format" } th.number { "tensors" } th.number { "size" } th.number { "share" } th {} }
            @for (format, totals) in formats {
                @let percent = 100.0 * totals.bytes as f64 / verification.input.bytes.max(1) as f64;
                tr {
                    td { (format) }
                    td.number { (totals.tensors) }
                    td.number { (ByteSize(totals.bytes).display().si()) }
                    td.number { (format!("{percent:.1}%")) }
                    td.track { div.bar style=(format!("width: {percent:.1}%")) {} }
                }
            }
        }
    }
}

/// The column of a tensor in the heat map: the first number in its name.
fn layer_of(name: &str) -> Layer {
    name.split('.').find_map(names::number)
}

/// The row of a tensor in the heat map: its module, with `*` for each number.
fn row_of(name: &str) -> String {
    let mask = |segment| if names::number(segment).is_some() { "*" } else { segment };
    let segments: Vec<&str> = names::module_of(name).split('.').map(mask).collect();
    segments.join(".")
}

/// The errors that the lightest and the darkest cell stand for.
struct ColorScale {
    least: f64,
    most: f64,
}

impl ColorScale {
    /// Tensors beyond their budget are left out, since one huge error would make all other cells alike.
    fn new<'a>(cells: impl Iterator<Item = &'a Measured>) -> ColorScale {
        let mut scale = ColorScale { least: f64::INFINITY, most: 0.0 };
        for measured in cells.filter(|measured| measured.ok) {
            scale.least = scale.least.min(measured.relative_rms);
            scale.most = scale.most.max(measured.relative_rms);
        }
        scale
    }

    fn style(&self, relative_rms: f64) -> String {
        let range = (self.most - self.least).max(1e-12);
        let heat = ((relative_rms - self.least) / range).clamp(0.0, 1.0);
        format!("--heat: {heat:.2}")
    }
}

fn heat_map(lossy: &[Measured]) -> Markup {
    let mut rows: BTreeMap<String, BTreeMap<Layer, &Measured>> = BTreeMap::new();
    let mut layers = BTreeSet::new();
    for measured in lossy {
        let layer = layer_of(&measured.name);
        // The list is sorted worst first, so a cell that many experts share keeps the worst of them.
        rows.entry(row_of(&measured.name)).or_default().entry(layer).or_insert(measured);
        layers.insert(layer);
    }
    let scale = ColorScale::new(rows.values().flat_map(BTreeMap::values).copied());
    html! {
        p.legend {
            @if scale.least <= scale.most {
                "Relative RMS from " (format!("{:.4}", scale.least))
                span.ramp {}
                (format!("{:.4}", scale.most)) ". "
            }
            span.key { "×" } " is beyond its budget. "
            "A cell with several tensors shows the worst; point at it for the figures."
        }
        div.scroll { table.heat {
            tr {
                th { "layer" }
                @for layer in &layers { th { (layer.map_or("–".into(), |layer| layer.to_string())) } }
            }
            @for (module, cells) in &rows {
                tr {
                    th { (module) }
                    @for layer in &layers { (heat_cell(cells.get(layer).copied(), &scale)) }
                }
            }
        } }
    }
}

fn heat_cell(measured: Option<&Measured>, scale: &ColorScale) -> Markup {
    let Some(Measured { name, format, relative_rms, weighted_relative_rms, ok, .. }) = measured else {
        return html! { td {} };
    };
    let weighted = weighted_relative_rms.map_or(String::new(), |error| format!(", weighted {error:.4}"));
    let title = format!("{name}: {format}, relative RMS {relative_rms:.4}{weighted}");
    html! {
        @if *ok {
            td.cell style=(scale.style(*relative_rms)) title=(title) {}
        } @else {
            td.beyond title=(title) { "×" }
        }
    }
}

fn worst_table(lossy: &[Measured]) -> Markup {
    let is_weighted = lossy.iter().any(|measured| measured.weighted_relative_rms.is_some());
    html! {
        div.scroll { table {
            tr {
                th { "tensor" } th { "format" } th.number { "relative RMS" }
                @if is_weighted { th.number { "weighted by importance" } }
                @for heading in FIGURES { th.number { (heading) } }
            }
            @for measured in lossy.iter().take(WORST_SHOWN) {
                tr.failed[!measured.ok] {
                    td { (measured.name) }
                    td { (measured.format) }
                    td.number { (format!("{:.4}", measured.relative_rms)) }
                    @if is_weighted {
                        td.number { (measured.weighted_relative_rms.map_or("–".into(), |error| format!("{error:.4}"))) }
                    }
                    td.number { (format!("{:.4}", measured.limit)) }
                    td.number { (format!("{:.3e}", measured.largest_error)) }
                    td.number { (measured.saturated) }
                    td.number { (measured.strays) }
                }
            }
        } }
    }
}
