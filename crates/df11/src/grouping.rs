//! From a pattern_dict to the groups that it makes of a checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_codec::df11::MAX_VALUES;
use ckptforge_engine::{Checkpoint, Dtype, PlanContext, Result, names, some_of};
use serde_json::Value;

use crate::error::Df11Error;
use crate::group::{SUFFIXES, child_name, modules_of, weight_name};
use crate::lowered::Lowered;
use crate::patterns::{Entry, PatternDict};

/// The members of each group.
type Groups<'a> = BTreeMap<&'a str, Vec<&'a str>>;

pub struct Grouping {
    pub groups: BTreeMap<String, Vec<String>>,
    /// The `dfloat11_config` that describes them.
    pub config: Value,
}

impl Grouping {
    pub fn new(dict: &PatternDict, lowered: &Lowered, context: &mut PlanContext) -> Result<Grouping> {
        let modules = Vec::from_iter(modules_of(lowered.checkpoint.tensors.keys().map(String::as_str)));
        let assigned = dict.assign(modules.iter().copied())?;
        let dead = dict.0.iter().filter(|entry| !entry.pattern.has_matched());
        context.unmatched(
            "the pattern_dict",
            &Vec::from_iter(dead.map(|entry| &entry.pattern.text)),
            &modules,
        );
        check_nesting(&assigned, context);
        let groups = usable_members(&assigned, lowered, context);
        context.check()?;
        let config = dict.render(&assigned, &groups);
        let owned = |(group, members): (&str, Vec<&str>)| {
            (group.to_owned(), members.into_iter().map(str::to_owned).collect())
        };
        Ok(Grouping { groups: groups.into_iter().map(owned).collect(), config })
    }

    /// The group that holds the tensor `weight`.
    pub fn holder_of(&self, weight: &str) -> Option<&String> {
        let mut around = names::ancestors(weight).filter_map(|module| self.groups.get_key_value(module));
        around
            .find(|(group, members)| members.iter().any(|member| weight_name(group, member) == weight))
            .map(|(group, _)| group)
    }
}

/// Whether a group of `values` values can be stored under the name `group`. If not, `context` is told why.
pub fn can_store(group: &str, values: u64, checkpoint: &Checkpoint, context: &mut PlanContext) -> bool {
    if let Some(name) = SUFFIXES
        .iter()
        .map(|suffix| child_name(group, suffix))
        .find(|name| checkpoint.tensors.contains_key(name))
    {
        context.problem(Df11Error::NameTaken(name));
        return false;
    }
    if values > MAX_VALUES {
        context.warn(format!("group `{group}` stays plain: the DF11 kernel cannot count its {values} values; split it into smaller groups"));
    }
    values <= MAX_VALUES
}

/// Refuses nested groups. The loader decodes all groups into one buffer, so the inner would overwrite the outer.
fn check_nesting(assigned: &BTreeMap<&str, &Entry>, context: &mut PlanContext) {
    for inner in assigned.keys() {
        if let Some(outer) = names::ancestors(inner).find(|outer| assigned.contains_key(outer)) {
            context.problem(Df11Error::Nested { inner: inner.to_string(), outer: outer.into() });
            return;
        }
    }
}

/// The groups that can be made. Members that are absent or quantised count as unmatched.
fn usable_members<'a>(
    assigned: &BTreeMap<&'a str, &'a Entry>,
    lowered: &Lowered,
    context: &mut PlanContext,
) -> Groups<'a> {
    let checkpoint = &lowered.checkpoint;
    let quantized: BTreeSet<&String> =
        lowered.weights.iter().flat_map(|weight| weight.tensors.iter().chain([&weight.name])).collect();
    let mut groups = Groups::new();
    let mut absent = Vec::new();
    let mut quantized_members = Vec::new();
    let mut other_dtypes: BTreeMap<Dtype, Vec<String>> = BTreeMap::new();
    for (group, entry) in assigned {
        let mut members = Vec::new();
        let mut values = 0;
        for member in entry.member_names() {
            let name = weight_name(group, member);
            match checkpoint.tensors.get(&name).map(|tensor| &tensor.spec) {
                _ if quantized.contains(&name) => quantized_members.push(name),
                None => absent.push(name),
                Some(spec) if spec.dtype != Dtype::BF16 => {
                    other_dtypes.entry(spec.dtype).or_default().push(name)
                }
                Some(spec) if spec.values() == 0 => {}
                Some(spec) => {
                    members.push(member);
                    values += spec.values();
                }
            }
        }
        if can_store(group, values, checkpoint, context) && !members.is_empty() {
            if values >= 1 << 31 {
                context.warn(format!(
                    "group `{group}` has 2^31 values or more; no group that large has been tried on a GPU"
                ));
            }
            groups.insert(group, members);
        }
    }
    context.unmatched("the pattern_dict's members", &absent, &checkpoint.tensors.keys().collect::<Vec<_>>());
    if !quantized_members.is_empty() {
        context.mismatch(Some(format!(
            "the pattern_dict lists weights that are quantised, which DF11 cannot hold: {}",
            some_of(&names::fold(quantized_members))
        )));
    }
    for (dtype, members) in other_dtypes {
        context.problem(Df11Error::NotBf16 { dtype: dtype.to_string(), members: names::fold(members) });
    }
    groups
}
