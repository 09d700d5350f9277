//! Finds the weights that one model has under another name than the other.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{Dtype, Executor, Renamed, Result, names};
use ckptforge_formats::{Model, Weight};
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

const BY_ORDER: &str = "equal to others, so paired by order";

pub(super) struct Pairing<'a> {
    pub renamed: Vec<Renamed>,
    pub only_in_a: Vec<&'a String>,
    pub only_in_b: Vec<&'a String>,
}

/// The dtype and shape of each of a weight's tensors.
type Form = Vec<(Dtype, Vec<usize>)>;

fn form(weight: &Weight) -> Form {
    weight.tensors().iter().map(|tensor| (tensor.spec.dtype, tensor.spec.shape.clone())).collect()
}

pub(super) fn pair_by_content<'a>(a: &'a Model, b: &'a Model, executor: Executor) -> Result<Pairing<'a>> {
    let lone = |model: &'a Model, other: &Model| -> Vec<(&'a String, &'a Weight)> {
        model.weights.iter().filter(|(name, _)| !other.weights.contains_key(*name)).collect()
    };
    let lone = [lone(a, b), lone(b, a)];
    let mut by_content: BTreeMap<(Form, Option<u128>), [Vec<&String>; 2]> = BTreeMap::new();
    for side in 0..2 {
        // A weight is read only if the other side has one of its form.
        let wanted: BTreeSet<Form> = lone[1 - side].iter().map(|(_, weight)| form(weight)).collect();
        let is_wanted = |weight: &Weight| wanted.contains(&form(weight));
        executor.progress.expect(
            lone[side].iter().filter(|(_, weight)| is_wanted(weight)).map(|(_, weight)| weight.bytes()).sum(),
        );
        let hashes = lone[side]
            .par_iter()
            .map(|(_, weight)| is_wanted(weight).then(|| hash(weight, executor)).transpose());
        for ((name, weight), hash) in lone[side].iter().zip(hashes.collect::<Result<Vec<_>>>()?) {
            by_content.entry((form(weight), hash)).or_default()[side].push(name);
        }
    }

    let mut pairing = Pairing { renamed: Vec::new(), only_in_a: Vec::new(), only_in_b: Vec::new() };
    let mut pairs = Vec::new();
    for [mut in_a, mut in_b] in by_content.into_values() {
        for names in [&mut in_a, &mut in_b] {
            names.sort_by_cached_key(|name| (Vec::from_iter(names::numbers(name)), *name));
        }
        let count = in_a.len().min(in_b.len());
        let is_by_order = in_a.len().max(in_b.len()) > 1;
        pairing.only_in_a.extend(in_a.split_off(count));
        pairing.only_in_b.extend(in_b.split_off(count));
        pairs.extend(in_a.into_iter().zip(in_b).map(|(a, b)| Pair { a, b, is_by_order }));
    }
    Ok(Pairing { renamed: fold(pairs), ..pairing })
}

fn hash(weight: &Weight, executor: Executor) -> Result<u128> {
    let mut whole = Xxh3::new();
    for tensor in weight.tensors() {
        let tensor = executor.prepare(tensor)?;
        for block in executor.survey(tensor.spec().bytes(), 1, |bytes| Ok(xxh3_128(&tensor.read(bytes)?)))? {
            whole.update(&block.to_le_bytes());
        }
    }
    Ok(whole.digest128())
}

struct Pair<'a> {
    a: &'a String,
    b: &'a String,
    is_by_order: bool,
}

/// Pairs share a line if their numbers change alike. Folded names alone would hide that two layers swap.
fn fold(pairs: Vec<Pair>) -> Vec<Renamed> {
    let mut lines: BTreeMap<_, Vec<Pair>> = BTreeMap::new();
    for pair in pairs {
        let shifts = names::shifts(pair.a, pair.b);
        lines
            .entry((names::template(pair.a), names::template(pair.b), shifts, pair.is_by_order))
            .or_default()
            .push(pair);
    }
    let line = |pairs: Vec<Pair>| {
        let notes = if pairs[0].is_by_order { vec![BY_ORDER] } else { Vec::new() };
        Renamed::new(
            names::fold(pairs.iter().map(|pair| pair.a)),
            names::fold(pairs.iter().map(|pair| pair.b)),
            notes,
        )
    };
    lines.into_values().map(line).collect()
}
