//! The decompress stage: from groups back to their members.

use std::collections::BTreeMap;
use std::path::Path;

use ckptforge_engine::{
    Checkpoint, Dtype, Error, Input, Notes, Result, Spec, Stage, document, layout, names,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::Df11Error;
use crate::group::{Member, Record, weight_name};
use crate::patterns::{CONFIG_KEY, PatternDict};
use crate::reader::StoredGroup;

#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Decompress {
    /// For another tool's files: a model of the same architecture, or a JSON file of {"name": [rows, columns]}
    #[arg(long, value_name = "CHECKPOINT|FILE")]
    shapes: Option<Input>,

    /// For another tool's files: the pattern_dict, if their config.json lacks it
    #[arg(long, value_name = "FILE")]
    patterns: Option<Input>,
}

impl Stage for Decompress {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        [("shapes", &mut self.shapes), ("patterns", &mut self.patterns)]
            .into_iter()
            .filter_map(|(key, input)| Some((key, input.as_mut()?)))
            .collect()
    }

    fn apply(&self, checkpoint: &mut Checkpoint, notes: &mut Notes) -> Result<()> {
        let groups: Vec<String> =
            layout::df11_groups(&checkpoint.tensors).into_iter().map(str::to_owned).collect();
        if groups.is_empty() && checkpoint.config.get(CONFIG_KEY).is_none() {
            return Err(Error::rejected(Df11Error::NotCompressed));
        }
        let records = self.records(&groups, checkpoint, notes)?;
        for (group, record) in &records {
            let restored = restore(group, record, checkpoint);
            notes.keep(restored);
            notes.changed("decompressed, as groups", *group);
        }
        for copy in records.values().filter_map(|record| record.tied_copy.as_ref()) {
            checkpoint.tensors.remove(copy);
            notes.changed("dropped, as a copy of the embedding", copy);
        }
        checkpoint.group_records.clear();
        checkpoint.config.values.shift_remove(CONFIG_KEY);
        Ok(())
    }
}

impl Decompress {
    /// What each group holds: as our own files record it, else by the pattern_dict and `--shapes`.
    fn records<'a>(
        &self,
        groups: &'a [String],
        checkpoint: &Checkpoint,
        notes: &mut Notes,
    ) -> Result<BTreeMap<&'a str, Record>> {
        let recorded = |group: &'a String| {
            Some((group.as_str(), Record::deserialize(checkpoint.group_records.get(group)?).ok()?))
        };
        let mut records: BTreeMap<&str, Record> = groups.iter().filter_map(recorded).collect();
        let foreign: Vec<&str> =
            groups.iter().map(String::as_str).filter(|group| !records.contains_key(group)).collect();

        let shapes =
            self.shapes.as_ref().map(|shapes| read_shapes(shapes, notes)).transpose()?.unwrap_or_default();
        let dict = match (&self.patterns, checkpoint.config.get(CONFIG_KEY)) {
            (Some(patterns), _) => PatternDict::read(patterns, notes)?,
            (None, Some(block)) if !foreign.is_empty() => {
                PatternDict::parse(block, &Input::named("config.json"))?
            }
            _ => PatternDict(Vec::new()),
        };
        let assigned = dict.assign(foreign.iter().copied())?;
        let mut shapeless = Vec::new();
        for (group, entry) in &assigned {
            let member = |name: &str| {
                let shape = shapes.get(&weight_name(group, name)).cloned();
                shapeless.extend(shape.is_none().then(|| weight_name(group, name)));
                Member { name: name.into(), shape: shape.unwrap_or_default(), crc32: None }
            };
            records.insert(
                group,
                Record { members: entry.member_names().into_iter().map(member).collect(), tied_copy: None },
            );
        }
        let unknown = names::fold(foreign.iter().filter(|group| !assigned.contains_key(*group)));
        if !unknown.is_empty() {
            notes.problem(Df11Error::UnknownMembers(unknown));
        }
        if !shapeless.is_empty() {
            notes.problem(Df11Error::UnknownShapes(names::fold(shapeless)));
        }
        notes.check().map(|()| records)
    }
}

fn read_shapes(input: &Input, notes: &mut Notes) -> Result<BTreeMap<String, Vec<usize>>> {
    let read = |path: &Path| -> Result<Value> {
        if path.extension().is_some_and(|extension| extension == "json") {
            let document = document::read(path)?;
            if document.value.get("weight_map").is_none() {
                notes.read_past(path, &document.liberties);
                return Ok(document.value);
            }
        }
        Ok(json!(layout::logical_shapes(&Checkpoint::open(path)?.0.tensors)))
    };
    input.parse(input.contents_or(read)?, r#"shapes by tensor name, {"a.weight": [4096, 1024]}"#)
}

fn restore(group: &str, record: &Record, checkpoint: &mut Checkpoint) -> Result<()> {
    let stored = StoredGroup::take(group, &mut checkpoint.tensors)?;
    for (member, values) in record.members.iter().zip(stored.member_ranges(record.members.len())?) {
        let (name, found) = (weight_name(group, &member.name), values.end - values.start);
        if Spec::new(Dtype::BF16, member.shape.clone()).values() != found {
            return Err(Error::rejected(Df11Error::WrongShape {
                group: group.into(),
                member: name,
                found,
                shape: member.shape.clone(),
            }));
        }
        if checkpoint.tensors.insert(name.clone(), stored.member(values.start, member)).is_some() {
            return Err(Error::rejected(Df11Error::StoredTwice(name)));
        }
    }
    Ok(())
}
