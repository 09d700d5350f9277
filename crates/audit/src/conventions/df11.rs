//! `dfloat11_config`, as the dfloat11 loader reads it, and ckptforge's own records of the groups.
//!
//! A group's tensors give only the number of values in each member. The order of members of equal size
//! can therefore be checked only against a record.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::block::{parse, skip_unknown_keys};
use crate::findings::{Fault, Findings, Reason};
use crate::matcher::{Matcher, Rule};
use crate::records::{self, Record, Records};
use crate::subject::{CONFIG_FILE, Subject};

const KEY: &str = "dfloat11_config";
const IN_CONFIG: &str = "`dfloat11_config` in config.json";
const IN_HEADER: &str = "the header's `dfloat11_config`";
const RECORDS: &str = "the header's `ckptforge.groups`";
const KEYS: [&str; 4] = ["version", "threads_per_block", "bytes_per_thread", "pattern_dict"];

#[derive(Deserialize)]
struct Config<'a> {
    threads_per_block: Vec<u64>,
    bytes_per_thread: u64,
    #[serde(borrow)]
    pattern_dict: BTreeMap<&'a str, Vec<&'a str>>,
}

pub(super) fn check(subject: &Subject, findings: &mut Findings) {
    let groups: Vec<&str> =
        subject.tensors.keys().filter_map(|name| name.strip_suffix(".encoded_exponent")).collect();
    let records = records::read(subject).unwrap_or_else(|fault| {
        findings.fault(RECORDS, fault);
        Records::new()
    });
    for group in &groups {
        match records.get(*group) {
            Some(record) if !has_shapes(group, record, subject) => {
                findings.fault_in(RECORDS, Fault::GroupShapes, group)
            }
            Some(_) => findings.note_compared(RECORDS),
            None => findings.skip_name("the order of the members in DF11 groups", Reason::NotRecorded, group),
        }
    }

    let in_config = subject.config_value(KEY);
    let in_header = subject.metadata.get(KEY);
    if let Some(Err(fault)) =
        in_config.map(|block| check_block(IN_CONFIG, block, &groups, &records, subject, findings))
    {
        findings.fault(IN_CONFIG, fault);
    }
    if let Some(text) = in_header {
        let block = serde_json::from_str(text).map_err(Fault::malformed);
        if let Err(fault) =
            block.and_then(|block| check_block(IN_HEADER, &block, &groups, &records, subject, findings))
        {
            findings.fault(IN_HEADER, fault);
        }
    }
    // Groups that are only for storage have records, and no block in either place.
    let is_for_loader = in_header.is_some() || groups.iter().any(|group| !records.contains_key(*group));
    if !groups.is_empty() && is_for_loader && subject.config.is_some() && in_config.is_none() {
        findings.fault(CONFIG_FILE, Fault::MissingKey(KEY));
    }
}

/// Whether the recorded shapes end where `split_positions` and `sign_mantissa` say that the members do.
fn has_shapes(group: &str, record: &Record, subject: &Subject) -> bool {
    let splits = subject.bytes(&format!("{group}.split_positions"));
    // A group that lacks one of its tensors is reported by the check of its tables.
    let (Some(splits), Some(values)) = (splits, subject.tensor(group, ".sign_mantissa")) else { return true };
    let stored = splits.as_chunks().0.iter().map(|split| u64::from_le_bytes(*split));
    let recorded = record.members.iter().scan(0, |end: &mut u64, member| {
        *end = end.saturating_add(member.shape.iter().fold(1, |size, side| side.saturating_mul(size)));
        Some(*end)
    });
    stored.chain([values.values() as u64]).eq(recorded)
}

fn check_block(
    place: &str,
    block: &Value,
    groups: &[&str],
    records: &Records,
    subject: &Subject,
    findings: &mut Findings,
) -> Result<(), Fault> {
    let config: Config = parse(block)?;
    skip_unknown_keys(block, &KEYS, place, findings);
    // The tables are laid out for these two values, and the kernel is compiled for the second.
    if config.threads_per_block != [512] {
        return Err(Fault::wrong_value("threads_per_block", json!(config.threads_per_block), "[512]"));
    }
    if config.bytes_per_thread != 8 {
        return Err(Fault::wrong_value("bytes_per_thread", config.bytes_per_thread, "8"));
    }
    let rules = config.pattern_dict.iter().map(|(regex, members)| Ok((Rule::regex_whole(regex)?, members)));
    let patterns = Matcher::new(rules.collect::<Result<_, Fault>>()?);
    for group in groups {
        let matches = patterns.matches(group);
        if patterns.has_given_up() {
            findings.skip(place, Reason::CostlyPatterns);
            return Ok(());
        }
        match matches[..] {
            [members] if has_members(group, members, records.get(*group), subject) => {}
            [_] => findings.fault_in(place, Fault::GroupMembers, group),
            _ => findings.fault_in(place, Fault::GroupPattern, group),
        }
    }
    findings.note_compared(place);
    Ok(())
}

fn has_members(group: &str, listed: &[&str], record: Option<&Record>, subject: &Subject) -> bool {
    let listed = if listed.is_empty() { &[""] } else { listed };
    if let Some(record) = record {
        return record.members.iter().map(|member| member.name.as_str()).eq(listed.iter().copied());
    }
    let has_count =
        subject.tensor(group, ".split_positions").is_none_or(|splits| splits.values() == listed.len() - 1);
    let is_stored_plain = |member: &&str| subject.tensor(group, &format!(".{member}.weight")).is_some();
    has_count && !listed.iter().any(is_stored_plain)
}
