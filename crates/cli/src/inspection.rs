//! The text summary of `inspect`.

use std::cmp::Reverse;
use std::collections::HashMap;

use ckptforge_pipeline::{Folded, Inspection, OverlayInfo};

use crate::summary::{
    WIDEST_COLUMN, clipped, column_widths, component_lines, counted, loader_lines, percent, size, totals,
};

/// How many lines the summary has at most without `--all`, unless that leaves the table fewer than `FEWEST_ROWS`.
const SCREEN_LINES: usize = 40;
const FEWEST_ROWS: usize = 10;

/// One line of the table of tensors.
struct Row<'a> {
    name: String,
    dtype: &'a str,
    /// `None` if the tensors differ in shape.
    shape: Option<&'a [usize]>,
    count: usize,
    bytes: u64,
}

impl Row<'_> {
    fn of(folded: &Folded) -> Row<'_> {
        let Folded { name, dtype, shape, count, bytes, .. } = folded;
        Row { name: name.clone(), dtype, shape: shape.as_deref(), count: *count, bytes: *bytes }
    }
}

/// A folded name with `*` for its numbers: `layers.*.experts.*` for `layers.3.experts.{0..5,9}`.
fn without_numbers(folded: &str) -> String {
    let is_numbers = |segment: &str| {
        segment.contains(|c: char| c.is_ascii_digit())
            && segment.chars().all(|c| c.is_ascii_digit() || "{,~}".contains(c))
    };
    // The dots of a range would otherwise end a segment.
    let marked = folded.replace("..", "~");
    let segments = marked.split('.').map(|segment| if is_numbers(segment) { "*" } else { segment });
    segments.collect::<Vec<_>>().join(".")
}

/// Joins the rows of one dtype whose names differ only in their numbers. A hybrid has a row for each layer's
/// choice of experts, which this brings down to a row for each format.
fn join_layers(rows: Vec<Row>) -> Vec<Row> {
    let mut joined: Vec<Row> = Vec::new();
    let mut places = HashMap::new();
    for mut row in rows {
        let pattern = without_numbers(&row.name);
        let place = *places.entry((pattern.clone(), row.dtype)).or_insert(joined.len());
        if let Some(earlier) = joined.get_mut(place) {
            earlier.name = pattern;
            earlier.shape = earlier.shape.filter(|_| earlier.shape == row.shape);
            earlier.count += row.count;
            earlier.bytes += row.bytes;
            continue;
        }
        if row.name.len() > WIDEST_COLUMN {
            row.name = pattern;
        }
        joined.push(row);
    }
    joined
}

/// Keeps the `most` largest of `rows`, in their order.
fn keep_largest(rows: Vec<Row>, most: usize) -> Vec<Row> {
    let mut numbered: Vec<(usize, Row)> = rows.into_iter().enumerate().collect();
    numbered.sort_by_key(|(_, row)| Reverse(row.bytes));
    numbered.truncate(most);
    numbered.sort_by_key(|(place, _)| *place);
    numbered.into_iter().map(|(_, row)| row).collect()
}

fn table(rows: &[Row]) -> Vec<String> {
    let cells = |row: &Row| {
        let shape = row.shape.map_or("varies".into(), |shape| format!("{shape:?}"));
        [row.name.clone(), row.dtype.into(), shape, format!("x{}", row.count), size(row.bytes)]
    };
    let rows: Vec<[String; 5]> = rows.iter().map(cells).collect();
    let [names, dtypes, shapes, counts, sizes] = column_widths(&rows);
    let line = |[name, dtype, shape, count, size]: &[String; 5]| {
        format!("{name:names$}  {dtype:dtypes$}  {shape:shapes$}  {count:>counts$}  {size:>sizes$}")
    };
    rows.iter().map(line).collect()
}

/// A table of `rows` in at most `most` lines. The last says what it leaves out.
fn short_table(rows: Vec<Row>, most: usize, inspection: &Inspection) -> Vec<String> {
    let shown = keep_largest(join_layers(rows), most - 1);
    let mut lines = table(&shown);
    let whole = inspection.input;
    let hidden = whole.tensors - shown.iter().map(|row| row.count).sum::<usize>();
    let hidden_bytes = whole.bytes - shown.iter().map(|row| row.bytes).sum::<u64>();
    lines.push(if hidden == 0 {
        "* stands for several numbers; --all lists them".into()
    } else {
        let share = percent(hidden_bytes, whole.bytes);
        format!(
            "... and {}, {} ({share}); --all lists them",
            counted(hidden, "more tensor"),
            size(hidden_bytes)
        )
    });
    lines
}

fn layouts(inspection: &Inspection) -> String {
    let mut layouts = Vec::new();
    for (layout, count) in &inspection.layouts {
        let noun = if *layout == "df11" { "group" } else { "weight" };
        layouts.push(format!("{layout} ({})", counted(*count, noun)));
    }
    if layouts.is_empty() { "none".into() } else { layouts.join(", ") }
}

fn overlay_lines(overlay: &OverlayInfo) -> Vec<String> {
    let made_from = if overlay.has_other_source { "; the recipe ran on another source" } else { "" };
    let mut lines = vec![
        format!("base       {}{made_from}", totals(overlay.base)),
        format!(
            "  from the base come {} unchanged, and {} renamed or rearranged",
            counted(overlay.unchanged, "tensor"),
            overlay.rearranged
        ),
        "recipe".into(),
    ];
    let stages = overlay.recipe["stage"].as_array().into_iter().flatten();
    lines.extend(stages.map(|stage| format!("  {}", clipped(&stage.to_string()))));
    lines.push("an overlay: `ckptforge apply BASE OVERLAY DST` makes the model".into());
    lines
}

/// All that follows the table of tensors.
fn fact_lines(inspection: &Inspection) -> Vec<String> {
    let files = counted(inspection.files.len(), "file");
    let mut lines = vec![String::new()];
    lines.push(format!("total      {} in {files}", totals(inspection.input)));
    lines.extend(inspection.ranks.map(|ranks| format!("ranks      {ranks}, shown merged")));
    for (dtype, of_dtype) in &inspection.dtypes {
        let share = percent(of_dtype.bytes, inspection.input.bytes);
        lines.push(format!("  {dtype:8} {} ({share})", totals(*of_dtype)));
    }
    if !inspection.components.is_empty() {
        lines.push("components".into());
        lines.extend(component_lines(&inspection.components));
    }
    lines.push(format!("quantised  {}", layouts(inspection)));
    if let Some(method) = &inspection.quant_method {
        lines.push(format!("method     {method}"));
    }
    if let Some(architecture) = &inspection.architecture {
        lines.push(format!("GGUF       {architecture}, with {}", counted(inspection.metadata.len(), "key")));
    }
    if let Some(family) = &inspection.family {
        let dialect = family.dialect.as_deref().unwrap_or("mixed or ambiguous");
        lines.push(format!("key map    {}, dialect {dialect}", family.map));
    }
    if !inspection.made_by.is_empty() {
        lines.push(format!("made by    ckptforge: {}", inspection.made_by.join(", ")));
    }
    if let Some(overlay) = &inspection.overlay {
        lines.extend(overlay_lines(overlay));
        return lines;
    }
    lines.push("loaders".into());
    lines.extend(loader_lines(&inspection.compatibility));
    lines
}

/// With `all`, the table has every folded name, however many there are.
pub fn lines(inspection: &Inspection, all: bool) -> Vec<String> {
    let facts = fact_lines(inspection);
    let most = SCREEN_LINES.saturating_sub(facts.len()).max(FEWEST_ROWS);
    let rows: Vec<Row> = inspection.folded.iter().map(Row::of).collect();
    let mut lines =
        if all || rows.len() <= most { table(&rows) } else { short_table(rows, most, inspection) };
    lines.extend(facts);
    lines
}
