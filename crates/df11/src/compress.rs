//! The compress stage: from a pattern_dict to groups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ckptforge_codec::df11::MAX_VALUES;
use ckptforge_engine::{
    Checkpoint, Dtype, Error, Input, Notes, Result, Stage, layout, names, roles, some_of,
};
use serde::{Deserialize, Serialize};

use crate::error::Df11Error;
use crate::group::{PARTS, part_name, weight_name};
use crate::packer::GroupPacker;
use crate::patterns::{CONFIG_KEY, Entry, PatternDict};

#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Compress {
    /// A config.json with `dfloat11_config`, or a bare pattern_dict
    #[arg(long, value_name = "FILE")]
    patterns: Option<Input>,
}

/// The members of each group.
type Groups<'a> = BTreeMap<&'a str, Vec<&'a str>>;

impl Stage for Compress {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        self.patterns.iter_mut().map(|patterns| ("patterns", patterns)).collect()
    }

    fn apply(&self, checkpoint: &mut Checkpoint, notes: &mut Notes) -> Result<()> {
        let dict = PatternDict::read(
            self.patterns.as_ref().ok_or_else(|| Error::rejected(Df11Error::NoPatterns))?,
            notes,
        )?;
        let tied = roles::tied_embedding(checkpoint).map(|(name, tensor)| (name.clone(), tensor.clone()));
        let head = names::weight_of(roles::head_module());
        checkpoint.tensors.extend(tied.iter().map(|(_, embedding)| (head.clone(), embedding.clone())));

        let modules: BTreeSet<&str> =
            checkpoint.tensors.keys().flat_map(|name| names::ancestors(name)).collect();
        let modules: Vec<String> = modules.into_iter().map(str::to_owned).collect();
        let assigned = dict.assign(modules.iter().map(String::as_str))?;
        let dead: Vec<&String> = dict
            .0
            .iter()
            .filter(|entry| !entry.pattern.has_matched())
            .map(|entry| &entry.pattern.text)
            .collect();
        notes.unmatched("the pattern_dict", &dead, &modules);
        check_nesting(&assigned, notes);
        let groups = usable_members(&assigned, checkpoint, notes);
        notes.check()?;
        notes.mismatch(groups.is_empty().then(|| "there is no weight to compress".into()));

        // The loader does not tie a head to a compressed embedding: it would give wrong logits.
        let holds = |group: &str, weight: &String| {
            groups[group].iter().any(|member| weight_name(group, member) == *weight)
        };
        let holder = tied.as_ref().and_then(|(embedding, _)| {
            groups.keys().find(|group| holds(group, embedding) || holds(group, &head))
        });
        match (&tied, holder) {
            (Some((embedding, _)), Some(_)) => notes.warn(format!(
                "`{head}` is tied to `{embedding}`; the loader needs both once either is compressed, so the head is stored too. \
                 Leaving both out of the pattern_dict gives a smaller file"
            )),
            (Some(_), None) => drop(checkpoint.tensors.remove(&head)),
            (None, _) => {}
        }

        for (group, members) in &groups {
            let take = |member: &&str| {
                Some((member.to_string(), checkpoint.tensors.remove(&weight_name(group, member))?))
            };
            let tied_copy = (holder == Some(group)).then(|| head.clone());
            let packer = GroupPacker::new(
                group,
                members.iter().filter_map(take).collect(),
                tied_copy,
                notes.remarks.clone(),
            );
            checkpoint.packers.push(Arc::new(packer));
            notes.changed("compressed to DF11, as groups", *group);
        }
        layout::logical_shapes(&checkpoint.tensors)
            .into_keys()
            .for_each(|name| notes.left_alone("in no group", name));
        if !groups.is_empty() {
            checkpoint.config.values.insert(CONFIG_KEY.into(), dict.render(&assigned, &groups));
        }
        Ok(())
    }
}

/// All groups decode into one buffer, so an inner one would overwrite the one around it.
fn check_nesting(assigned: &BTreeMap<&str, &Entry>, notes: &mut Notes) {
    let outer_of = |inner: &&str| {
        Some((
            inner.to_string(),
            names::ancestors(inner).find(|outer| assigned.contains_key(outer))?.to_owned(),
        ))
    };
    if let Some((inner, outer)) = assigned.keys().find_map(outer_of) {
        notes.problem(Df11Error::Nested { inner, outer });
    }
}

/// The groups that can be made. Members that are absent or quantised count as unmatched.
fn usable_members<'a>(
    assigned: &BTreeMap<&'a str, &'a Entry>,
    checkpoint: &Checkpoint,
    notes: &mut Notes,
) -> Groups<'a> {
    let quantised: BTreeSet<String> =
        layout::recognise(&checkpoint.tensors).into_iter().map(|weight| weight.name).collect();
    let (mut groups, mut absent, mut taken) = (Groups::new(), Vec::new(), Vec::new());
    let mut other_dtypes: BTreeMap<Dtype, Vec<String>> = BTreeMap::new();
    for (group, entry) in assigned {
        let (mut members, mut values) = (Vec::new(), 0);
        for member in entry.member_names() {
            let name = weight_name(group, member);
            match checkpoint.tensors.get(&name).map(|tensor| &tensor.spec) {
                _ if quantised.contains(&name) => taken.push(name),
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
        if let Some(name) =
            PARTS.iter().map(|part| part_name(group, part)).find(|name| checkpoint.tensors.contains_key(name))
        {
            notes.problem(Df11Error::NameTaken(name));
        } else if values > MAX_VALUES {
            notes.warn(format!("group `{group}` stays plain: the DF11 kernel cannot count its {values} values; split it into smaller groups"));
        } else if !members.is_empty() {
            if values >= 1 << 31 {
                notes.warn(format!(
                    "group `{group}` has 2^31 values or more; no group that large has been tried on a GPU"
                ));
            }
            groups.insert(group, members);
        }
    }
    notes.unmatched("the pattern_dict's members", &absent, &checkpoint.tensors.keys().collect::<Vec<_>>());
    if !taken.is_empty() {
        notes.mismatch(Some(format!(
            "the pattern_dict lists weights that are quantised, which DF11 cannot hold: {}",
            some_of(&names::fold(taken))
        )));
    }
    for (dtype, members) in other_dtypes {
        notes.problem(Df11Error::NotBf16 { dtype: dtype.to_string(), members: names::fold(members) });
    }
    groups
}
