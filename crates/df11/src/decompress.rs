//! The decompress step: from groups back to their members.

use std::collections::BTreeMap;
use std::sync::Arc;

use ckptforge_engine::{Checkpoint, Dtype, Error, HasInputs, Input, PlanContext, Result, Spec};
use ckptforge_formats::df11::{self, CONFIG_KEY};
use ckptforge_formats::shapes;
use serde::{Deserialize, Serialize};

use crate::error::Df11Error;
use crate::foreign::Foreign;
use crate::group::{Record, SUFFIXES, child_name, modules_of, weight_name};
use crate::patterns::{Entry, PatternDict};
use crate::reader::StoredGroup;
use crate::{presets, respell, tied};

#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Decompress {
    /// For another tool's files: a model of the same architecture, or a JSON file of {"name": [rows, columns]}
    #[arg(long, value_name = "CHECKPOINT|FILE")]
    shapes: Option<Input>,

    /// For another tool's files: a preset or the pattern_dict, if their config.json lacks it
    #[arg(long, value_name = "NAME|FILE")]
    patterns: Option<Input>,
}

impl Decompress {
    /// A stage that takes from `shapes` the shape of each member whose file does not record it.
    pub fn with_shapes(shapes: &shapes::Shapes) -> Decompress {
        Decompress { shapes: Some(serde_json::json!(shapes).into()), ..Decompress::default() }
    }
}

impl HasInputs for Decompress {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        let patterns = self.patterns.as_mut().filter(|patterns| presets::named(patterns).is_none());
        let shapes = self.shapes.as_mut().map(|input| ("shapes", input));
        shapes.into_iter().chain(patterns.map(|input| ("patterns", input))).collect()
    }
}

impl Decompress {
    /// Replaces each group by its members. It runs before the checkpoint is lifted.
    pub fn apply(&self, checkpoint: &mut Checkpoint, context: &mut PlanContext) -> Result<()> {
        let shapes =
            self.shapes.as_ref().map(|input| shapes::read(input, context)).transpose()?.unwrap_or_default();
        let given = self.patterns.as_ref().map(|patterns| match presets::named(patterns) {
            Some(preset) => Ok(preset.dict(df11::groups(&checkpoint.tensors).into_iter().any(tied::is_end))),
            None => presets::read_dict(patterns, context),
        });
        let given = given.transpose()?;

        let find = |name| context.keep(StoredGroup::find(name, &checkpoint.tensors));
        let groups: Vec<_> = df11::groups(&checkpoint.tensors).into_iter().filter_map(find).collect();
        context.check()?;
        if groups.is_empty() {
            check_all_stayed_plain(checkpoint)?;
        }
        let recorded = |group: &Arc<StoredGroup>| {
            Some((group.name.clone(), Record::deserialize(checkpoint.group_records.get(&group.name)?).ok()?))
        };
        let mut records: BTreeMap<String, Record> = groups.iter().filter_map(recorded).collect();
        let foreign = Foreign {
            groups: groups.iter().filter(|group| !records.contains_key(&group.name)).collect(),
            checkpoint,
        };
        let is_foreign = !foreign.groups.is_empty();
        if is_foreign {
            let dict = match given {
                Some(given) => given,
                None => own_dict(checkpoint).unwrap_or_else(|| foreign.preset_dict(context))?,
            };
            foreign.check_is_whole(&dict, context)?;
            records.extend(foreign.records(&dict, &shapes, context)?);
        }

        for group in &groups {
            let restored = restore(group, &records[&group.name], checkpoint);
            context.keep(restored);
            context.changed("decompressed, as groups", &group.name);
        }
        context.check()?;
        for copy in records.values().filter_map(|record| record.tied_copy.as_ref()) {
            checkpoint.tensors.remove(copy);
            context.changed("dropped, as a copy of the embedding", copy);
        }
        if is_foreign {
            tied::drop_copy(checkpoint, &shapes, context)?;
        }
        respell::undo(checkpoint)?;
        checkpoint.group_records.clear();
        checkpoint.metadata.remove(CONFIG_KEY);
        checkpoint.config.values.shift_remove(CONFIG_KEY);
        checkpoint.check_limits()
    }
}

/// The dict in the source's config, or else in its header.
fn own_dict(checkpoint: &Checkpoint) -> Option<Result<PatternDict>> {
    if let Some(block) = checkpoint.config.get(CONFIG_KEY) {
        return Some(PatternDict::parse(block, &Input::named("config.json")));
    }
    let block = serde_json::from_str(checkpoint.metadata.get(CONFIG_KEY)?).ok()?;
    Some(PatternDict::parse(&block, &Input::named("the header's metadata")))
}

/// A source without groups counts as DF11 only if it has a pattern_dict, and stores every weight that
/// the dict names uncompressed.
fn check_all_stayed_plain(checkpoint: &Checkpoint) -> Result<()> {
    let dict = own_dict(checkpoint).ok_or_else(|| Error::rejected(Df11Error::NotCompressed))??;
    let assigned = dict.assign(modules_of(checkpoint.tensors.keys().map(String::as_str)))?;
    let is_plain = |(group, entry): (&&str, &&Entry)| {
        entry.member_names().iter().all(|member| checkpoint.tensors.contains_key(&weight_name(group, member)))
    };
    if dict.0.iter().all(|entry| entry.pattern.has_matched()) && assigned.iter().all(is_plain) {
        Ok(())
    } else {
        Err(Error::rejected(Df11Error::NoGroupFiles))
    }
}

fn restore(group: &Arc<StoredGroup>, record: &Record, checkpoint: &mut Checkpoint) -> Result<()> {
    for suffix in SUFFIXES {
        checkpoint.tensors.remove(&child_name(&group.name, suffix));
    }
    for (member, values) in record.members.iter().zip(group.member_ranges(record.members.len())?) {
        let name = member.tensor_name(&group.name);
        let found = values.end - values.start;
        if Spec::new(Dtype::BF16, member.shape.clone()).values() != found {
            return Err(Error::rejected(Df11Error::WrongShape {
                group: group.name.clone(),
                member: name,
                found,
                shape: member.shape.clone(),
            }));
        }
        if checkpoint.tensors.insert(name.clone(), group.member(values.start, member)).is_some() {
            return Err(Error::rejected(Df11Error::StoredTwice(name)));
        }
    }
    Ok(())
}
