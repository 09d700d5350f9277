//! A verification as one page, with no script and nothing to fetch.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use ckptforge_engine::names;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{Measured, Verification};

const WORST_SHOWN: usize = 25;

pub(super) fn page(title: &str, verification: &Verification) -> String {
    let Verification { checks, problems, warnings, lossy, .. } = verification;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) ": ckptforge verify" }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body {
                h1 { (title) " " @if problems.is_empty() { span.passed { "passed" } } @else { span.failed { "failed" } } }
                ul {
                    @for problem in problems { li.failed { (problem) } }
                    @for warning in warnings { li.warning { (warning) } }
                    @for check in checks { li { (check) } }
                }
                h2 { "Size by format" }
                (sizes(verification))
                @if lossy.is_empty() {
                    p { "No errors were measured: nothing is lossy, or there was no source to compare with." }
                } @else {
                    h2 { "Error by layer and module" }
                    (heat_map(lossy))
                    h2 { "Worst tensors" }
                    (worst(lossy))
                }
            }
        }
    };
    page.into_string()
}

fn sizes(verification: &Verification) -> Markup {
    let mut formats = Vec::from_iter(&verification.formats);
    formats.sort_by_key(|(_, totals)| std::cmp::Reverse(totals.bytes));
    html! {
        table {
            tr { th { "format" } th.number { "tensors" } th.number { "size" } th.number { "share" } th {} }
            @for (format, totals) in formats {
                @let share = 100.0 * totals.bytes as f64 / verification.input.bytes.max(1) as f64;
                tr {
                    td { (format) }
                    td.number { (totals.tensors) }
                    td.number { (ByteSize(totals.bytes).display().si()) }
                    td.number { (format!("{share:.1}%")) }
                    td.track { div.bar style=(format!("width: {share:.1}%")) {} }
                }
            }
        }
    }
}

/// A name's first number, and the name without its numbers.
fn place(name: &str) -> (Option<u32>, String) {
    let segments = || names::module_of(name).split('.');
    let general: Vec<&str> =
        segments().map(|segment| if names::number(segment).is_some() { "*" } else { segment }).collect();
    (segments().find_map(names::number), general.join("."))
}

fn heat_map(lossy: &[Measured]) -> Markup {
    // The list is worst first, so a cell for many experts keeps the worst of them.
    let (mut rows, mut layers) =
        (BTreeMap::<String, BTreeMap<Option<u32>, &Measured>>::new(), BTreeSet::new());
    for measured in lossy {
        let (layer, module) = place(&measured.name);
        rows.entry(module).or_default().entry(layer).or_insert(measured);
        layers.insert(layer);
    }
    let shown = || {
        rows.values()
            .flat_map(BTreeMap::values)
            .filter(|measured| measured.ok)
            .map(|measured| measured.relative_rms)
    };
    let (least, most) = (shown().fold(f64::INFINITY, f64::min), shown().fold(0.0, f64::max));
    let shade = |measured: &Measured| {
        format!(
            "--heat: {:.2}",
            ((measured.relative_rms - least) / (most - least).max(1e-12)).clamp(0.0, 1.0)
        )
    };
    html! {
        p.legend {
            @if least <= most { "Relative RMS from " (format!("{least:.4}")) span.ramp {} (format!("{most:.4}")) ". " }
            span.key { "×" } " is beyond its budget. A cell with several tensors shows the worst; point at it for the figures."
        }
        div.scroll { table.heat {
            tr { th { "layer" } @for layer in &layers { th { (layer.map_or("–".into(), |layer| layer.to_string())) } } }
            @for (module, cells) in &rows {
                tr {
                    th { (module) }
                    @for layer in &layers {
                        @match cells.get(layer) {
                            None => td {},
                            Some(measured) => {
                                @let title = format!("{}: {}, relative RMS {:.4}", measured.name, measured.format, measured.relative_rms);
                                @if measured.ok { td.cell style=(shade(measured)) title=(title) {} } @else { td.beyond title=(title) { "×" } }
                            }
                        }
                    }
                }
            }
        } }
    }
}

fn worst(lossy: &[Measured]) -> Markup {
    html! {
        div.scroll { table {
            tr {
                th { "tensor" } th { "format" }
                @for heading in ["relative RMS", "budget", "largest error", "saturated", "strays"] { th.number { (heading) } }
            }
            @for measured in lossy.iter().take(WORST_SHOWN) {
                tr.failed[!measured.ok] {
                    td { (measured.name) }
                    td { (measured.format) }
                    td.number { (format!("{:.4}", measured.relative_rms)) }
                    td.number { (format!("{:.4}", measured.limit)) }
                    td.number { (format!("{:.3e}", measured.largest_error)) }
                    td.number { (measured.saturated) }
                    td.number { (measured.strays) }
                }
            }
        } }
    }
}
