//! ckptforge's own records of what each DF11 group holds.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::findings::Fault;
use crate::subject::{DF11_RECORDS_KEY, Subject};

/// By the name of the group.
pub(crate) type Records = BTreeMap<String, Record>;

#[derive(Deserialize)]
pub(crate) struct Record {
    pub members: Vec<Member>,
}

#[derive(Deserialize)]
pub(crate) struct Member {
    /// A module beneath the group, or empty for the group's own module.
    pub name: String,
    /// Whether `name` is a tensor's whole name instead.
    #[serde(default)]
    is_whole_name: bool,
    pub shape: Vec<u64>,
}

pub(crate) fn read(subject: &Subject) -> Result<Records, Fault> {
    match subject.metadata.get(DF11_RECORDS_KEY) {
        Some(text) => serde_json::from_str(text).map_err(Fault::malformed),
        None => Ok(Records::new()),
    }
}

/// The modules whose matrices are in the groups. They are plain once the groups are decompressed.
pub(crate) fn matrices(subject: &Subject) -> Vec<String> {
    let mut modules = Vec::new();
    for (group, record) in read(subject).unwrap_or_default() {
        for member in record.members.iter().filter(|member| member.shape.len() == 2) {
            match member.name.as_str() {
                name if member.is_whole_name => {
                    modules.extend(name.strip_suffix(".weight").map(str::to_owned))
                }
                "" => modules.push(group.clone()),
                name => modules.push(format!("{group}.{name}")),
            }
        }
    }
    modules
}
