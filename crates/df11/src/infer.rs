//! A pattern_dict from tensor names alone: a group for each numbered block, of its Linear weights.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::names::{self, is_numbered};
use ckptforge_engine::{Checkpoint, Result};
use fancy_regex::escape;
use indexmap::IndexMap;

use crate::group::modules_of;
use crate::patterns::PatternDict;
use crate::plain::Classifier;
use crate::tied;

/// A block with this many values is near the limit of the kernel's 32-bit counters, so each of its
/// weights becomes a group of its own.
const SPLIT_FROM_VALUES: u64 = 1 << 31;

pub struct Inferred<'a> {
    /// The members of each group. The list is empty if the group is itself a weight's module.
    groups: BTreeMap<&'a str, Vec<&'a str>>,
    /// The number of values in all the groups.
    pub values: u64,
}

/// The modules of one numbered block that can be compressed, and the number of their values.
#[derive(Default)]
struct Block<'a> {
    modules: Vec<&'a str>,
    values: u64,
}

impl<'a> Inferred<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Inferred<'a> {
        let classifier = Classifier::new(checkpoint);
        let mut blocks: BTreeMap<&str, Block> = BTreeMap::new();
        for (name, tensor) in &checkpoint.tensors {
            if let Some(module) = names::module_of_weight(name)
                && classifier.objection(name, &tensor.spec).is_none()
                && let Some(block) = block_of(module)
            {
                let block = blocks.entry(block).or_default();
                block.modules.push(module);
                block.values += tensor.spec.values();
            }
        }
        let mut inferred = Inferred { groups: BTreeMap::new(), values: 0 };
        for (block, Block { mut modules, values }) in blocks {
            inferred.values += values;
            if modules == [block] || values >= SPLIT_FROM_VALUES {
                inferred.groups.extend(modules.into_iter().map(|module| (module, Vec::new())));
            } else {
                modules.sort_by(|a, b| names::natural_order(a, b));
                inferred
                    .groups
                    .insert(block, modules.iter().map(|module| &module[block.len() + 1..]).collect());
            }
        }
        inferred
    }

    /// Builds the pattern_dict. Groups that differ only in their numbers and have the same members share a regex.
    pub fn dict(&self, checkpoint: &Checkpoint) -> Result<PatternDict> {
        let mut namesakes: BTreeMap<String, Vec<Vec<u32>>> = BTreeMap::new();
        for module in modules_of(checkpoint.tensors.keys().map(String::as_str)) {
            namesakes.entry(any_number(module)).or_default().push(numbers_in(module));
        }
        let mut alike: IndexMap<(String, &Vec<&str>), Vec<&str>> = IndexMap::new();
        for (group, members) in &self.groups {
            alike.entry((any_number(group), members)).or_default().push(group);
        }
        let mut dict = IndexMap::new();
        for ((template, members), groups) in alike {
            let members: Vec<String> = members.iter().map(|member| member.to_string()).collect();
            let regexes = match &namesakes[&template] {
                all if all.len() == groups.len() => vec![template],
                all => listing(&groups, all),
            };
            dict.extend(regexes.into_iter().map(|regex| (regex, members.clone())));
        }
        PatternDict::new(dict)
    }
}

/// The group that `module` belongs in: its outermost numbered ancestor, unless that is a list of
/// numbered modules, which is never called. The embedding and the head are groups of their own.
fn block_of(module: &str) -> Option<&str> {
    let mut path = names::ancestors(module).chain([module]).skip_while(|outer| !is_numbered(outer));
    match path.by_ref().take_while(|outer| is_numbered(outer)).last() {
        None => tied::is_end(module).then_some(module),
        Some(block) => (block != module && !tied::is_end(module)).then_some(block),
    }
}

fn numbers_in(module: &str) -> Vec<u32> {
    module.split('.').filter_map(names::number).collect()
}

/// A regex for `module`, with what `number` gives in place of each of its numbers.
fn regex_for(module: &str, mut number: impl FnMut() -> String) -> String {
    let segment = |segment| if names::number(segment).is_some() { number() } else { escape(segment).into() };
    module.split('.').map(segment).collect::<Vec<_>>().join(r"\.")
}

fn any_number(module: &str) -> String {
    regex_for(module, || r"\d+".into())
}

/// Regexes that match exactly `groups`. `all` has the numbers of every module whose name differs from
/// theirs only in its numbers.
fn listing(groups: &[&str], all: &[Vec<u32>]) -> Vec<String> {
    let own: Vec<Vec<u32>> = groups.iter().map(|group| numbers_in(group)).collect();
    let sets: Vec<BTreeSet<u32>> =
        (0..own[0].len()).map(|at| own.iter().map(|numbers| numbers[at]).collect()).collect();
    let is_matched =
        |numbers: &&Vec<u32>| numbers.iter().zip(&sets).all(|(number, set)| set.contains(number));
    if groups.len() == 1 || all.iter().filter(is_matched).count() > groups.len() {
        return groups.iter().map(|group| escape(group).into()).collect();
    }
    let mut choices = sets.iter().map(|set| set.iter().map(u32::to_string).collect::<Vec<_>>().join("|"));
    vec![regex_for(groups[0], || format!("({})", choices.next().unwrap_or_default()))]
}
