//! The names of an imatrix's entries, by `mappings/imatrix.toml`.

use std::sync::LazyLock;

use ckptforge_engine::{Checksum, names};
use indexmap::IndexMap;
use regex::{Regex, RegexSet};
use serde::Deserialize;

use crate::roles;

/// llama.cpp refuses a file in which a name has more than 63 bytes, and `.in_sum2` takes eight.
const LONGEST_NAME: usize = 55;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    stack: String,
    grouped: Vec<String>,
    outside: IndexMap<String, String>,
    layer: IndexMap<String, String>,
    fused: IndexMap<String, Vec<String>>,
}

struct Rules {
    table: Table,
    in_layer: Regex,
    outside: RegexSet,
    layer: RegexSet,
}

static RULES: LazyLock<Rules> = LazyLock::new(|| {
    let table: Table =
        toml::from_str(include_str!("../../../../mappings/imatrix.toml")).expect("a valid built-in table");
    let set = |regexes: &IndexMap<String, String>| {
        RegexSet::new(regexes.values().map(|regex| format!("^(?:{regex})$"))).expect("valid built-in regexes")
    };
    let in_layer = Regex::new(&format!(r"^(?:{})\.", table.stack)).expect("a valid built-in regex");
    Rules { in_layer, outside: set(&table.outside), layer: set(&table.layer), table }
});

/// The layer of the language model that `module` is in, and the rest of its name.
pub(super) fn split_layer(module: &str) -> Option<(u32, &str)> {
    let (number, rest) = module[RULES.in_layer.find(module)?.end()..].split_once('.')?;
    Some((names::number(number)?, rest))
}

/// The entries that may hold the statistics of `weight`, the likeliest first.
pub(super) fn entries_of(weight: &str) -> Vec<String> {
    let module = names::module_of(weight);
    let stacked = roles::expert(module).map(|expert| format!("{}.experts.{}", expert.scope, expert.rest));
    let module = stacked.as_deref().unwrap_or(module);
    let (prefix, rest, table, set) = match split_layer(module) {
        Some((layer, rest)) => (format!("blk.{layer}."), rest, &RULES.table.layer, &RULES.layer),
        None => (String::new(), module, &RULES.table.outside, &RULES.outside),
    };
    let matched = set.matches(rest).into_iter().filter_map(|index| table.get_index(index));
    let mut keys: Vec<&str> = matched.map(|(key, _)| key.as_str()).collect();
    let wholes =
        RULES.table.fused.iter().filter(|(_, parts)| parts.iter().any(|part| keys.contains(&&**part)));
    let wholes: Vec<&str> = wholes.map(|(whole, _)| whole.as_str()).collect();
    keys.extend(wholes);
    if keys.is_empty() {
        keys.push(rest);
    }
    keys.iter().map(|key| shortened(format!("{prefix}{key}.weight"))).collect()
}

/// A long name becomes its start and the CRC-32 of the whole.
fn shortened(name: String) -> String {
    if name.len() <= LONGEST_NAME {
        return name;
    }
    let start = &name[..name.floor_char_boundary(LONGEST_NAME - 9)];
    format!("{start}~{}", Checksum(Checksum::share(name.as_bytes(), 0)))
}

/// The layer of an entry, and its key in the table.
pub(super) fn split_entry(entry: &str) -> Option<(u32, &str)> {
    let (number, key) = entry.strip_prefix("blk.")?.split_once('.')?;
    Some((names::number(number)?, names::module_of(key)))
}

pub(super) fn is_of_experts(entry: &str) -> bool {
    split_entry(entry).is_some_and(|(_, key)| key.ends_with("_exps"))
}

/// Whether the entry may have statistics for each of several groups of the weight's rows.
pub(super) fn is_grouped(entry: &str) -> bool {
    split_entry(entry).is_some_and(|(_, key)| RULES.table.grouped.iter().any(|grouped| grouped == key))
}
