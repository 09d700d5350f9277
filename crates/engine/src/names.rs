//! Dotted tensor names: their segments, their order, and how to show many of them.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// The module whose weight `name` is: `a.b` for `a.b.weight`.
pub fn module_of_weight(name: &str) -> Option<&str> {
    name.strip_suffix(".weight")
}

/// Like [`module_of_weight`], but a name with no `.weight`, such as a stack of experts, is returned whole.
pub fn module_of(name: &str) -> &str {
    module_of_weight(name).unwrap_or(name)
}

pub fn weight_of(module: &str) -> String {
    [module, ".weight"].concat()
}

/// `name` without its last segment.
pub fn parent(name: &str) -> Option<&str> {
    name.rsplit_once('.').map(|(parent, _)| parent)
}

/// Every module that `name` lies beneath, outermost first.
pub fn ancestors(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(at, _)| &name[..at])
}

/// The value of a numeric segment, such as a layer's number. `07` is not numeric: it would not round-trip.
pub fn number(segment: &str) -> Option<u32> {
    let is_plain =
        segment.bytes().all(|byte| byte.is_ascii_digit()) && (segment == "0" || !segment.starts_with('0'));
    is_plain.then(|| segment.parse().ok()).flatten()
}

/// Whether `module` is a numbered block, such as `layers.3`.
pub fn is_numbered(module: &str) -> bool {
    module.rsplit('.').next().and_then(number).is_some()
}

/// `name` with `*` for each numeric segment: `layers.*.mlp` for `layers.7.mlp`.
pub fn template(name: &str) -> String {
    let segments = name.split('.').map(|segment| if number(segment).is_some() { "*" } else { segment });
    segments.collect::<Vec<_>>().join(".")
}

/// The numeric segments of `name`.
pub fn numbers(name: &str) -> impl Iterator<Item = u32> {
    name.split('.').filter_map(number)
}

/// By how much each number changes from `old` to `new`. Empty if the two differ in how many numbers they have.
pub fn shifts(old: &str, new: &str) -> Vec<i64> {
    if numbers(old).count() != numbers(new).count() {
        return Vec::new();
    }
    numbers(old).zip(numbers(new)).map(|(old, new)| i64::from(new) - i64::from(old)).collect()
}

/// Splits `a.b.c` into `a.b.` and `c`.
pub fn split_last(name: &str) -> (&str, &str) {
    name.split_at(name.rfind('.').map_or(0, |dot| dot + 1))
}

/// Orders `layers.2` before `layers.10`.
pub fn natural_order(a: &str, b: &str) -> Ordering {
    let shared = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
    let start = a.as_bytes()[..shared].iter().rposition(|byte| *byte == b'.').map_or(0, |dot| dot + 1);
    // The first segment that differs decides. If none does, one name is the other's ancestor.
    fn first_segment(rest: &str) -> (Option<u32>, &str) {
        let segment = &rest[..rest.bytes().position(|byte| byte == b'.').unwrap_or(rest.len())];
        (number(segment), segment)
    }
    first_segment(&a[start..]).cmp(&first_segment(&b[start..])).then(a.len().cmp(&b.len()))
}

/// Folds names that differ only in numbered segments: `layers.{0..77}.attention.o_proj`.
pub fn fold(names: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    fold_with_bytes(names.into_iter().map(|name| (name, 0))).into_iter().map(|line| line.name).collect()
}

/// One folded name. Lines sort by the name without its numbers, and then by their first numbers.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Line {
    template: String,
    first: Vec<u32>,
    pub name: String,
    /// How many names the line stands for.
    pub count: usize,
    /// The sum of the bytes of those names.
    pub bytes: u64,
}

/// Like [`fold`], for names that each have a size in bytes.
pub fn fold_with_bytes(names: impl IntoIterator<Item = (impl AsRef<str>, u64)>) -> Vec<Line> {
    const HOLE: &str = "\0";
    let mut by_template: HashMap<String, BTreeMap<Vec<u32>, u64>> = HashMap::new();
    for (name, bytes) in names {
        let segments = || name.as_ref().split('.');
        let template: Vec<&str> =
            segments().map(|segment| if number(segment).is_some() { HOLE } else { segment }).collect();
        by_template
            .entry(template.join("."))
            .or_default()
            .insert(segments().filter_map(number).collect(), bytes);
    }
    let mut lines = Vec::new();
    for (template, sizes) in by_template {
        for sets in products(&sizes.keys().map(Vec::as_slice).collect::<Vec<_>>()) {
            let mut shown = sets.iter().map(|set| show_numbers(set));
            let fill =
                |segment: &str| (segment == HOLE).then(|| shown.next()).flatten().unwrap_or(segment.into());
            let name = template.split('.').map(fill).collect::<Vec<_>>().join(".");
            let first: Vec<u32> = sets.iter().filter_map(|set| set.first()).copied().collect();
            let last: Vec<u32> = sets.iter().filter_map(|set| set.last()).copied().collect();
            let is_covered = |tuple: &[u32]| {
                tuple.iter().zip(&sets).all(|(number, set)| set.binary_search(number).is_ok())
            };
            let bytes = sizes
                .range(first.clone()..=last)
                .filter(|(tuple, _)| is_covered(tuple))
                .map(|(_, bytes)| bytes)
                .sum();
            lines.push(Line {
                template: template.clone(),
                first,
                name,
                count: sets.iter().map(Vec::len).product(),
                bytes,
            });
        }
    }
    lines.sort();
    lines
}

/// Writes sorted `tuples` as products of sets: (0, 0), (0, 1), (1, 0), (1, 1) is {0, 1} x {0, 1}.
/// The products cover exactly the tuples, so a folded name never implies a tensor that is absent.
fn products(tuples: &[&[u32]]) -> Vec<Vec<Vec<u32>>> {
    // Each number adds a level of recursion, so a name with very many could overflow the stack.
    const DEEPEST: usize = 16;
    let width = tuples[0].len();
    if width == 0 || width > DEEPEST || tuples.iter().any(|tuple| tuple.len() != width) {
        return tuples.iter().map(|tuple| tuple.iter().map(|number| vec![*number]).collect()).collect();
    }
    let mut heads_by_tail: HashMap<Vec<Vec<u32>>, Vec<u32>> = HashMap::new();
    for same_head in tuples.chunk_by(|a, b| a[0] == b[0]) {
        let tails: BTreeSet<&[u32]> = same_head.iter().map(|tuple| &tuple[1..]).collect();
        for tail in products(&Vec::from_iter(tails)) {
            heads_by_tail.entry(tail).or_default().push(same_head[0][0]);
        }
    }
    heads_by_tail.into_iter().map(|(tail, heads)| [vec![heads], tail].concat()).collect()
}

/// Sorted numbers as `3` or `{0..7,9}`.
fn show_numbers(numbers: &[u32]) -> String {
    let run = |run: &[u32]| match run {
        [first, _, .., last] => format!("{first}..{last}"),
        _ => run.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
    };
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(run).collect::<Vec<_>>().join(",");
    if numbers.len() == 1 { runs } else { format!("{{{runs}}}") }
}

/// The name in `real` that is most like `wanted`, either as a whole or in a run of its segments.
pub fn nearest<'a>(wanted: &str, real: &'a [impl AsRef<str>]) -> Option<&'a str> {
    // Edit distance is slow, so it only decides among those that share the most letter pairs.
    const FINALISTS: usize = 400;
    let wanted: String = wanted.chars().take(200).collect();
    let mut is_wanted = vec![false; 1 << 16];
    let pairs = |name: &'_ str| {
        name.as_bytes()
            .windows(2)
            .map(|pair| usize::from(pair[0]) << 8 | usize::from(pair[1]))
            .collect::<Vec<_>>()
    };
    for pair in pairs(&wanted) {
        is_wanted[pair] = true;
    }
    let mut finalists: Vec<&str> = real.iter().map(AsRef::as_ref).filter(|name| name.len() <= 500).collect();
    finalists.sort_by_cached_key(|name| {
        Reverse(pairs(name).into_iter().filter(|pair| is_wanted[*pair]).collect::<BTreeSet<_>>().len())
    });

    let run_len = wanted.split('.').count();
    let distance = |name: &&str| {
        let segments: Vec<&str> = name.split('.').collect();
        let whole = strsim::levenshtein(&wanted, name);
        let in_run = segments.windows(run_len).map(|run| strsim::levenshtein(&wanted, &run.join("."))).min();
        (in_run.unwrap_or(whole).min(whole), whole)
    };
    finalists.into_iter().take(FINALISTS).min_by_key(distance)
}

/// Says which `entries` of a `kind` match nothing, and what is nearest. `None` if there are none.
pub fn describe_unmatched(
    kind: &str,
    entries: &[impl AsRef<str>],
    real: &[impl AsRef<str>],
) -> Option<String> {
    const SHOWN: usize = 3;
    let describe = |entry: &str| match nearest(entry, real) {
        // The two may look alike, and differ in how an accent or a space is encoded.
        Some(nearest) if !entry.is_ascii() => {
            format!("`{}` (nearest: `{}`)", entry.escape_default(), nearest.escape_default())
        }
        Some(nearest) => format!("`{entry}` (nearest: `{nearest}`)"),
        None => format!("`{entry}`"),
    };
    let shown =
        entries.iter().take(SHOWN).map(|entry| describe(entry.as_ref())).collect::<Vec<_>>().join(", ");
    match entries.len().checked_sub(1)? {
        ..SHOWN => Some(format!("{kind}: nothing matches {shown}")),
        _ => Some(format!("{kind}: nothing matches {shown} and {} more", entries.len() - SHOWN)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folding_is_exact() {
        let mut names = vec!["norm".to_owned(), "l.07.w".to_owned(), "l.9.e.0".to_owned()];
        names.extend(
            [0, 1, 2, 3, 5]
                .iter()
                .flat_map(|layer| (0..12).map(move |expert| format!("l.{layer}.e.{expert}"))),
        );
        let expected = [("l.{0..3,5}.e.{0..11}", 60), ("l.9.e.0", 1), ("l.07.w", 1), ("norm", 1)];
        let lines = fold_with_bytes(names.iter().map(|name| (name, 2)));
        assert_eq!(lines.iter().map(|line| (line.name.as_str(), line.count)).collect::<Vec<_>>(), expected);
        assert!(lines.iter().all(|line| line.bytes == 2 * line.count as u64));
    }

    #[test]
    fn numbers_sort_by_value() {
        let mut names = ["l.10.a", "l.2.b", "l.2.a", "l.1", "l.1.é", "l.1.è"];
        names.sort_by(|a, b| natural_order(a, b));
        assert_eq!(names, ["l.1", "l.1.è", "l.1.é", "l.2.a", "l.2.b", "l.10.a"]);
    }

    #[test]
    fn the_nearest_name_may_match_a_run_of_segments() {
        let real = ["model.layers.0.mlp.up_proj", "model.layers.0.attention.q_proj", "norm"];
        assert_eq!(nearest("atention", &real), Some(real[1]));
        assert_eq!(nearest("layers.0.mlp.upproj", &real), Some(real[0]));
    }
}
