//! Runs of values that share something, such as a scale.

use std::ops::Range;

/// Cuts `values` where a span ends. Gives each part's span, and its place within `values`.
pub fn split_at_spans(values: Range<u64>, span: u64) -> impl Iterator<Item = (usize, Range<usize>)> {
    (values.start / span..values.end.div_ceil(span)).map(move |index| {
        let within = |value: u64| (value.clamp(values.start, values.end) - values.start) as usize;
        (index as usize, within(index * span)..within((index + 1) * span))
    })
}
