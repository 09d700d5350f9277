//! Works out the members and shapes of groups that another tool wrote, since its files record neither.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ckptforge_engine::{Checkpoint, Error, PlanContext, Result, names, some_of};
use ckptforge_formats::shapes::{Deducer, Shapes};
use serde_json::Value;

use crate::error::Df11Error;
use crate::group::{Member, Record, modules_of, weight_name};
use crate::patterns::PatternDict;
use crate::presets::{self, Preset};
use crate::reader::StoredGroup;

/// The bound on the search for missing blocks. It is more than any model has.
const MAX_BLOCKS: u32 = 4096;

pub struct Foreign<'a> {
    pub groups: Vec<&'a Arc<StoredGroup>>,
    pub checkpoint: &'a Checkpoint,
}

impl Foreign<'_> {
    fn names(&self) -> impl Iterator<Item = &str> {
        self.groups.iter().map(|group| group.name.as_str())
    }

    /// Picks a preset for files that came without a pattern_dict. Only a ComfyUI preset is safe to assume:
    /// its nodes fix the order of the members, whereas other files may follow their maker's own dict.
    pub fn preset_dict(&self, context: &mut PlanContext) -> Result<PatternDict> {
        let fitting: Vec<Preset> = presets::all().filter(|preset| self.fits(*preset)).collect();
        match fitting[..] {
            [preset] if preset.is_for_comfyui() => {
                context.warn(format!(
                    "the source has no pattern_dict, so the preset `{}`, which fits its groups, gives the members and their order",
                    preset.name
                ));
                Ok(preset.dict(true))
            }
            _ => Err(Error::rejected(Df11Error::UnknownMembers {
                groups: names::fold(self.names()),
                fitting: fitting.iter().map(|preset| preset.name).collect(),
            })),
        }
    }

    /// Whether the preset has just these groups, with as many members, and leaves no bias without a weight.
    fn fits(&self, preset: Preset) -> bool {
        let tensors = &self.checkpoint.tensors;
        let dict = preset.dict(true);
        let Ok(assigned) = dict.assign(self.names()) else { return false };
        let group_fits = |group: &&Arc<StoredGroup>| {
            let Some(entry) = assigned.get(group.name.as_str()) else { return false };
            let weights: BTreeSet<String> =
                entry.member_names().iter().map(|member| weight_name(&group.name, member)).collect();
            let prefix = format!("{}.", group.name);
            let beneath = tensors.range(prefix.clone()..).take_while(|(name, _)| name.starts_with(&prefix));
            let mut biased = beneath.filter_map(|(name, _)| name.strip_suffix(".bias")).map(names::weight_of);
            weights.len() == group.member_count()
                && !weights.iter().any(|weight| tensors.contains_key(weight))
                && biased.all(|weight| weights.contains(&weight) || tensors.contains_key(&weight))
        };
        let needed = preset.dict(false);
        self.groups.iter().all(group_fits)
            && needed.assign(self.names()).is_ok()
            && needed.0.iter().all(|entry| entry.pattern.has_matched())
    }

    /// Reports missing groups. No index lists their files, so a gap in the block numbers is the only sign.
    pub fn check_is_whole(&self, dict: &PatternDict, context: &mut PlanContext) -> Result<()> {
        let modules = modules_of(self.checkpoint.tensors.keys().map(String::as_str));
        let mut counts: BTreeMap<&str, u32> = BTreeMap::new();
        for (list, number) in self.names().filter_map(|group| group.rsplit_once('.')) {
            let count = counts.entry(list).or_default();
            *count = names::number(number).unwrap_or(0).max(*count);
        }
        let stated = self.checkpoint.config.get("num_hidden_layers").and_then(Value::as_u64);
        if let (Some(count), Some(stated)) = (counts.get_mut("model.layers"), stated) {
            *count = u32::try_from(stated).unwrap_or(0).max(*count);
        }
        let blocks = counts
            .iter()
            .flat_map(|(list, count)| (0..MAX_BLOCKS.min(*count)).map(move |at| format!("{list}.{at}")));
        let absent: Vec<String> =
            blocks.filter(|block| !modules.contains(block.as_str())).take(MAX_BLOCKS as usize).collect();
        let missing = names::fold(dict.assign(absent.iter().map(String::as_str))?.into_keys());
        if !missing.is_empty() {
            let missing = some_of(&missing);
            context.mismatch(Some(format!(
                "no file holds these groups, so the download is not whole: {missing}"
            )));
        }

        // Assigning marks the patterns that match, which is all that is needed here.
        dict.assign(modules)?;
        let dead: Vec<&String> = dict
            .0
            .iter()
            .filter(|entry| !entry.pattern.has_matched())
            .map(|entry| &entry.pattern.text)
            .collect();
        if !dead.is_empty() {
            context.warn(format!(
                "the pattern_dict names groups that no file holds; is one missing? {}",
                some_of(&dead)
            ));
        }
        Ok(())
    }

    /// The members of each group by `dict`, with the shapes that are `given` or that can be worked out.
    pub fn records(
        &self,
        dict: &PatternDict,
        given: &Shapes,
        context: &mut PlanContext,
    ) -> Result<BTreeMap<String, Record>> {
        let assigned = dict.assign(self.names())?;
        let unknown = names::fold(self.names().filter(|group| !assigned.contains_key(group)));
        if !unknown.is_empty() {
            context.problem(Df11Error::UnknownMembers { groups: unknown, fitting: Vec::new() });
        }
        let weights = assigned.iter().flat_map(|(group, entry)| {
            entry.member_names().into_iter().map(|member| weight_name(group, member))
        });
        let deducer = Deducer::new(&self.checkpoint.config, &self.checkpoint.tensors, weights.collect());
        let mut records = BTreeMap::new();
        let mut shapeless = Vec::new();
        for group in &self.groups {
            let Some(names) = assigned.get(group.name.as_str()).map(|entry| entry.member_names()) else {
                continue;
            };
            let ranges = context.keep(group.member_ranges(names.len())).unwrap_or_default();
            let mut record = Record::default();
            for (name, values) in names.into_iter().zip(ranges) {
                let weight = weight_name(&group.name, name);
                let found = given.get(&weight).map(|shape| (shape.clone(), "shaped by --shapes"));
                match found.or_else(|| deducer.shape(&weight, values.end - values.start)) {
                    Some((shape, source)) => {
                        record.members.push(Member::new(name, shape));
                        context.changed(source, weight);
                    }
                    None => shapeless.push(weight),
                }
            }
            records.insert(group.name.clone(), record);
        }
        if !shapeless.is_empty() {
            context.problem(Df11Error::UnknownShapes(names::fold(shapeless)));
        }
        context.check().map(|()| records)
    }
}
