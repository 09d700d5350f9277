//! Links, by their neighbours' names, the tensors whose values equal those of others: zeros, ones and tied weights.
//!
//! A link is made only where one tensor on each side fits. Names that merely look alike are no evidence: Llama's
//! `attention_norm` is `input_layernorm`, and not `post_attention_layernorm`.

use std::collections::{BTreeMap, HashMap};

use ckptforge_engine::{Result, names};
use ckptforge_formats::roles::Role;

use super::link::{Arrangement, Link, Stacking};
use super::sample::{Sample, Subject};
use super::search::Search;
use super::view::View;

pub fn settle(search: &mut Search, subjects: &[Subject; 2]) -> Result<()> {
    follow_weights(search)?;
    let scopes = Scopes::of(search);
    let role = |sample: &Sample| Role::of(names::module_of(sample.name), &subjects[sample.side].model.config);
    let clues: [ClueOf; 5] = [
        &|sample| Some(scopes.locate(sample)),
        &|sample| {
            Some(scopes.locate(sample))
                .map(|clue| Clue { name: names::split_last(&clue.name).1.into(), ..clue })
        },
        &|sample| Some(Clue { name: String::new(), ..scopes.locate(sample) }),
        // Outside the layers, one side often has a prefix that the other lacks, so scopes do not correspond.
        &|sample| {
            names::numbers(sample.name)
                .next()
                .is_none()
                .then(|| Clue { scope: 0, name: role(sample).name().into() })
        },
        &|_| Some(Clue::default()),
    ];
    // Each link leaves fewer candidates, so a second round may settle more.
    for clue in clues.iter().chain(&clues) {
        link_where_unique(search, clue);
    }
    follow_weights(search)
}

/// What two tensors must have in common, besides their values.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Clue {
    scope: u64,
    name: String,
}

/// Gives a tensor's clue of one kind, if that kind applies to it.
type ClueOf<'a> = &'a dyn Fn(&Sample) -> Option<Clue>;

fn link_where_unique(search: &mut Search, clue: ClueOf) {
    let mut groups: BTreeMap<(Clue, u64), [Vec<usize>; 2]> = BTreeMap::new();
    for id in search.unlinked(0).chain(search.unlinked(1)) {
        let sample = &search.samples[id];
        if let Some(clue) = clue(sample) {
            groups.entry((clue, sample.signature)).or_default()[sample.side].push(id);
        }
    }
    for sides in groups.values() {
        if let [[a], [b]] = sides.each_ref().map(Vec::as_slice) {
            search.add(Link::plain(*a, *b));
        }
    }
}

/// For each side, the modules that have linked tensors beneath them. Each has a number that stands for those links,
/// so two modules correspond if their numbers are equal.
struct Scopes<'a>([HashMap<&'a str, u64>; 2]);

impl<'a> Scopes<'a> {
    fn of(search: &Search<'a>) -> Scopes<'a> {
        let mut scopes = [HashMap::new(), HashMap::new()];
        for link in &search.links {
            let token = search.samples[link.whole].signature;
            for (side, ids) in link.by_side(search.samples).into_iter().enumerate() {
                let mut modules: Vec<&str> =
                    ids.iter().flat_map(|id| names::ancestors(search.samples[*id].name)).collect();
                modules.sort_unstable();
                modules.dedup();
                for module in modules {
                    let sum: &mut u64 = scopes[side].entry(module).or_default();
                    *sum = sum.wrapping_add(token);
                }
            }
        }
        Scopes(scopes)
    }

    /// The innermost such module around `sample`, and its name within that.
    fn locate(&self, sample: &Sample) -> Clue {
        let known = |module: &str| Some((module.len() + 1, *self.0[sample.side].get(module)?));
        let (start, scope) = names::ancestors(sample.name).filter_map(known).last().unwrap_or_default();
        Clue { scope, name: sample.name[start..].into() }
    }
}

/// Gives each bias the link of its weight. A bias of zeros cannot show that it is split or permuted as that is.
fn follow_weights(search: &mut Search) -> Result<()> {
    let samples = search.samples;
    let ids: HashMap<(usize, &str), usize> =
        samples.iter().map(|sample| (sample.side, sample.name)).zip(0..).collect();
    for index in 0..search.links.len() {
        let Link { whole, members, arrangement } = &search.links[index];
        let bias = |id: &usize| {
            let name = format!("{}.bias", names::parent(samples[*id].name)?);
            ids.get(&(samples[*id].side, name.as_str())).copied().filter(|id| search.is_free(*id))
        };
        let parts: Option<Vec<usize>> = members[0].iter().map(bias).collect();
        let (Some(whole), Some(parts)) = (bias(whole), parts) else { continue };
        let Arrangement { order, is_interleaved, .. } = *arrangement;
        if arrangement.stacking == Stacking::Neither && arrangement.axis == 0 {
            let arrangement = Arrangement { order, is_interleaved, ..Arrangement::default() };
            if holds(&samples[whole], &Vec::from_iter(parts.iter().map(|id| &samples[*id])), &arrangement)? {
                search.add(Link { whole, members: vec![parts], arrangement });
            }
        }
    }
    Ok(())
}

/// Whether the vector `whole` is `parts` in that arrangement.
fn holds(whole: &Sample, parts: &[&Sample], arrangement: &Arrangement) -> Result<bool> {
    let sizes: Vec<usize> = parts.iter().filter_map(|part| part.shape().first().copied()).collect();
    let is_even = !arrangement.is_interleaved || sizes.iter().all(|size| *size == sizes[0]);
    let size = sizes.iter().sum();
    if sizes.len() < parts.len() || whole.shape() != [size] || !is_even || !arrangement.order.fits(size) {
        return Ok(false);
    }
    let view = View::of(whole).in_order(arrangement.order);
    let mut start = 0;
    for (part, size) in parts.iter().zip(&sizes) {
        let step = if arrangement.is_interleaved { parts.len() } else { 1 };
        if !view.slice(0, start, *size, step).agrees_with(part)? {
            return Ok(false);
        }
        start += if arrangement.is_interleaved { 1 } else { *size };
    }
    Ok(true)
}
