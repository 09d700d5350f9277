//! Dotted tensor names: their segments, their order, and how to show many of them.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ckptforge_store::some_of;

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
    let mut template = String::with_capacity(name.len());
    push_template(name, "*", &mut template, drop);
    template
}

/// Appends `name` with `hole` for each numeric segment, and passes the numbers to `found`.
fn push_template(name: &str, hole: &str, template: &mut String, mut found: impl FnMut(u32)) {
    let mut copied = 0;
    for (segment, number) in numeric_segments(name) {
        template.push_str(&name[copied..segment.start]);
        template.push_str(hole);
        copied = segment.end;
        found(number);
    }
    template.push_str(&name[copied..]);
}

fn numeric_segments(name: &str) -> impl Iterator<Item = (std::ops::Range<usize>, u32)> {
    let mut start = 0;
    // Splitting bytes is several times as fast as splitting text, for segments this short.
    name.as_bytes().split(|byte| *byte == b'.').filter_map(move |segment| {
        let range = start..start + segment.len();
        start = range.end + 1;
        segment.first().filter(|byte| byte.is_ascii_digit())?;
        Some((range.clone(), number(&name[range])?))
    })
}

/// The numeric segments of `name`.
pub fn numbers(name: &str) -> impl Iterator<Item = u32> {
    numeric_segments(name).map(|(_, number)| number)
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
    let words = a.as_bytes().as_chunks::<8>().0.iter().zip(b.as_bytes().as_chunks::<8>().0);
    let skipped = 8 * words.take_while(|(a, b)| a == b).count();
    let rest = a.as_bytes()[skipped..].iter().zip(&b.as_bytes()[skipped..]);
    let shared = skipped + rest.take_while(|(a, b)| a == b).count();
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
    let mut folding = Folding::default();
    for (name, bytes) in names {
        folding.add(name.as_ref(), bytes);
    }
    folding.lines()
}

const HOLE: &str = "\0";

/// Names that are to be folded. Of each it keeps only the numbers, so a million take little memory.
#[derive(Default)]
pub(crate) struct Folding {
    by_template: HashMap<String, Numbers>,
    scratch: (String, Vec<u32>),
}

/// The numbers of the names that have one template, end to end, and where each name's are, with its bytes.
#[derive(Default)]
struct Numbers {
    all: Vec<u32>,
    names: Vec<(std::ops::Range<u32>, u64)>,
}

impl Folding {
    pub fn add(&mut self, name: &str, bytes: u64) {
        let (template, numbers) = &mut self.scratch;
        template.clear();
        push_template(name, HOLE, template, |number| numbers.push(number));
        let own = match self.by_template.get_mut(template) {
            Some(own) => own,
            None => self.by_template.entry(template.clone()).or_default(),
        };
        let start = own.all.len() as u32;
        own.all.append(numbers);
        own.names.push((start..own.all.len() as u32, bytes));
    }

    /// Whether `is_true` holds for every name that was added.
    pub fn all(&self, is_true: impl Fn(&str) -> bool) -> bool {
        let mut name = String::new();
        self.by_template.iter().all(|(template, Numbers { all, names })| {
            let texts = Vec::from_iter(template.split(HOLE));
            names.iter().all(|(range, _)| {
                let mut numbers = all[range.start as usize..range.end as usize].iter();
                name.clear();
                for text in &texts {
                    name += text;
                    name.extend(numbers.next().map(u32::to_string));
                }
                is_true(&name)
            })
        })
    }

    pub fn names(self) -> Vec<String> {
        self.lines().into_iter().map(|line| line.name).collect()
    }

    fn lines(self) -> Vec<Line> {
        let mut lines = Vec::new();
        for (template, Numbers { all, names }) in self.by_template {
            let tuple = |(range, bytes): (std::ops::Range<u32>, u64)| {
                (&all[range.start as usize..range.end as usize], bytes)
            };
            let sizes: BTreeMap<&[u32], u64> = names.into_iter().map(tuple).collect();
            for sets in products(&Vec::from_iter(sizes.keys().copied())) {
                let mut shown = sets.iter().map(|set| show_numbers(set));
                let fill = |segment: &str| {
                    (segment == HOLE).then(|| shown.next()).flatten().unwrap_or(segment.into())
                };
                let name = template.split('.').map(fill).collect::<Vec<_>>().join(".");
                let first: Vec<u32> = sets.iter().filter_map(|set| set.first()).copied().collect();
                let last: Vec<u32> = sets.iter().filter_map(|set| set.last()).copied().collect();
                let is_covered = |tuple: &[u32]| {
                    tuple.iter().zip(&sets).all(|(number, set)| set.binary_search(number).is_ok())
                };
                let bytes = sizes
                    .range::<&[u32], _>(&first[..]..=&last[..])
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
    if width == 1 {
        return vec![vec![tuples.iter().map(|tuple| tuple[0]).collect()]];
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

/// How many names a message shows. A list that is no longer needs no folding.
const SHOWN: usize = 3;

/// The list that `name` is in and its number there: `model.layers` and 7 for `model.layers.7.mlp`.
fn block_of(name: &str) -> Option<(&str, u32)> {
    ancestors(name).find_map(|list| Some((list, number(name[list.len() + 1..].split('.').next()?)?)))
}

/// Sorted numbers as `block 3` or `blocks 2, 8 to 23`.
fn show_blocks(numbers: &[u32]) -> String {
    let run = |run: &[u32]| match run {
        [first, .., last] => format!("{first} to {last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<String> = numbers.chunk_by(|a, b| a + 1 == *b).map(run).collect();
    let noun = if numbers.len() == 1 { "block" } else { "blocks" };
    format!("{noun} {}", some_of(&runs))
}

/// Sorts `absent` into the blocks that `real` lacks altogether, as phrases, and the other names.
fn absent_blocks(
    absent: Vec<&str>,
    real: impl IntoIterator<Item = impl AsRef<str>>,
) -> (Vec<String>, Vec<&str>) {
    if absent.len() <= SHOWN {
        return (Vec::new(), absent);
    }
    // A list has an entry only if some of its blocks are there. Otherwise the names are wrong, and not the depth.
    let wanted: HashSet<&str> = absent.iter().filter_map(|name| Some(block_of(name)?.0)).collect();
    let mut present: HashMap<&str, HashSet<u32>> = HashMap::new();
    for name in real {
        let Some((list, block)) = block_of(name.as_ref()) else { continue };
        // An entry may leave out the start of a name, as `layers.3` does for `model.layers.3`.
        let tails = list.match_indices('.').map(|(at, _)| &list[at + 1..]);
        for list in tails.chain([list]).filter_map(|tail| wanted.get(tail)) {
            present.entry(list).or_default().insert(block);
        }
    }
    let mut lacking: BTreeMap<&str, BTreeSet<u32>> = BTreeMap::new();
    let mut others = Vec::new();
    for name in absent {
        match block_of(name) {
            Some((list, block)) if present.get(list).is_some_and(|blocks| !blocks.contains(&block)) => {
                lacking.entry(list).or_default().insert(block);
            }
            _ => others.push(name),
        }
    }
    let phrase = |(list, blocks)| format!("{} of `{list}`", show_blocks(&Vec::from_iter(blocks)));
    (lacking.into_iter().map(phrase).collect(), others)
}

/// Like [`fold`], for names that are not among `real`. Blocks that `real` lacks altogether come first, as in
/// ``blocks 8 to 23 of `model.layers` ``.
pub fn fold_absent(
    absent: &[impl AsRef<str>],
    real: impl IntoIterator<Item = impl AsRef<str>>,
) -> Vec<String> {
    let (blocks, others) = absent_blocks(absent.iter().map(AsRef::as_ref).collect(), real);
    [blocks, fold(others)].concat()
}

/// Says which `entries` of a `kind` match nothing, and what is nearest. `None` if there are none.
/// `total` is how many entries there are in all, if they come from a file that has a count.
pub fn describe_unmatched(
    kind: &str,
    entries: &[impl AsRef<str>],
    total: Option<usize>,
    real: &[impl AsRef<str>],
) -> Option<String> {
    if entries.is_empty() {
        return None;
    }
    let describe = |entry: &&str| match nearest(entry, real) {
        // The two may look alike, and differ in how an accent or a space is encoded.
        Some(nearest) if !entry.is_ascii() => {
            format!("`{}` (nearest: `{}`)", entry.escape_default(), nearest.escape_default())
        }
        Some(nearest) => format!("`{entry}` (nearest: `{nearest}`)"),
        None => format!("`{entry}`"),
    };
    let (blocks, others) = absent_blocks(entries.iter().map(AsRef::as_ref).collect(), real);
    let count = blocks.len() + others.len();
    let shown: Vec<String> = blocks.into_iter().chain(others.iter().map(describe)).take(SHOWN).collect();
    let more = if count > SHOWN { format!(" and {} more", count - SHOWN) } else { String::new() };
    let share = match total {
        Some(total) if entries.len() > SHOWN => format!("{} of its {total} entries: ", entries.len()),
        _ => String::new(),
    };
    Some(format!("{kind}: nothing matches {share}{}{more}", shown.join(", ")))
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

    fn modules(list: &str, blocks: impl Iterator<Item = u32>) -> Vec<String> {
        blocks.flat_map(|block| ["q", "k"].map(|module| format!("{list}.{block}.{module}"))).collect()
    }

    #[test]
    fn absent_names_fold_to_blocks_only_where_whole_blocks_are_absent() {
        let real = modules("model.layers", 0..8);
        let mut absent = modules("model.layers", (8..24).chain([30]));
        absent.extend(["model.layers.2.v".into(), "model.layers.3.v".into(), "vision.0.q".into()]);
        let expected = ["blocks 8 to 23, 30 of `model.layers`", "model.layers.{2,3}.v", "vision.0.q"];
        assert_eq!(fold_absent(&absent, &real), expected);
    }

    #[test]
    fn many_unmatched_entries_get_their_share() {
        let real = modules("model.layers", 0..8);
        assert_eq!(
            describe_unmatched("the map", &modules("layers", 8..24), Some(48), &real).unwrap(),
            "the map: nothing matches 32 of its 48 entries: blocks 8 to 23 of `layers`"
        );
        let misspelt = describe_unmatched("the map", &modules("model.layer", 0..8), Some(16), &real).unwrap();
        assert!(misspelt.contains("(nearest: `model.layers.0.q`)") && misspelt.ends_with("and 13 more"));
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
