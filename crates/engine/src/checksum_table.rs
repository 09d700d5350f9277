//! A checksum for each of very many tensors, in little more memory than the names' text.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::checksum::Checksum;

/// A sorted map that is built once. Clones share it.
#[derive(Clone, Debug)]
pub struct ChecksumTable(Arc<Rows>);

#[derive(Debug)]
struct Rows {
    /// The names, end to end.
    text: String,
    /// Where each name ends in `text`.
    ends: Vec<usize>,
    checksums: Vec<Checksum>,
}

impl Rows {
    fn new() -> Rows {
        Rows { text: String::new(), ends: Vec::new(), checksums: Vec::new() }
    }

    fn name(&self, row: usize) -> &str {
        &self.text[row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]]
    }

    fn push(&mut self, name: &str, checksum: Checksum) {
        self.text.push_str(name);
        self.ends.push(self.text.len());
        self.checksums.push(checksum);
    }

    /// Of two rows with one name, the later counts.
    fn into_table(mut self) -> ChecksumTable {
        let rows = 0..self.ends.len();
        if !rows.clone().map(|row| self.name(row)).is_sorted_by(|a, b| a < b) {
            let mut order = Vec::from_iter(rows.rev());
            order.sort_by_key(|row| self.name(*row));
            order.dedup_by_key(|row| self.name(*row));
            let mut sorted = Rows::new();
            for row in order {
                sorted.push(self.name(row), self.checksums[row]);
            }
            self = sorted;
        }
        self.text.shrink_to_fit();
        self.ends.shrink_to_fit();
        ChecksumTable(Arc::new(self))
    }
}

impl ChecksumTable {
    pub fn len(&self) -> usize {
        self.0.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The place of `name` among the names.
    pub fn row_of(&self, name: &str) -> Option<usize> {
        let mut rows = 0..self.len();
        while !rows.is_empty() {
            let middle = rows.start.midpoint(rows.end);
            match self.0.name(middle).cmp(name) {
                Ordering::Less => rows.start = middle + 1,
                Ordering::Equal => return Some(middle),
                Ordering::Greater => rows.end = middle,
            }
        }
        None
    }

    pub fn contains(&self, name: &str) -> bool {
        self.row_of(name).is_some()
    }

    pub fn row(&self, row: usize) -> (&str, Checksum) {
        (self.0.name(row), self.0.checksums[row])
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Checksum)> {
        (0..self.len()).map(|row| self.row(row))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.iter().map(|(name, _)| name)
    }

    /// This table and `others`, whose checksums prevail.
    pub fn with<'a>(&'a self, others: impl IntoIterator<Item = (&'a str, Checksum)>) -> ChecksumTable {
        self.iter().chain(others).collect()
    }
}

impl Default for ChecksumTable {
    fn default() -> ChecksumTable {
        Rows::new().into_table()
    }
}

impl<'a> FromIterator<(&'a str, Checksum)> for ChecksumTable {
    fn from_iter<I: IntoIterator<Item = (&'a str, Checksum)>>(entries: I) -> ChecksumTable {
        let mut rows = Rows::new();
        for (name, checksum) in entries {
            rows.push(name, checksum);
        }
        rows.into_table()
    }
}

impl Serialize for ChecksumTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for ChecksumTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<ChecksumTable, D::Error> {
        deserializer.deserialize_map(Entries)
    }
}

struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = ChecksumTable;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<ChecksumTable, A::Error> {
        let mut rows = Rows::new();
        while let Some((name, checksum)) = map.next_entry::<String, Checksum>()? {
            rows.push(&name, checksum);
        }
        Ok(rows.into_table())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_reads_and_answers_as_a_sorted_map_does() {
        let texts = [
            "{}",
            r#"{"a": "00000001", "b": "00000002"}"#,
            r#"{"b": "00000001", "": "00000002", "\u00e9": "00000003", "a.b": "00000004", "b": "00000005", "a": "00000006"}"#,
        ];
        for text in texts {
            let table: ChecksumTable = serde_json::from_str(text).unwrap();
            let mut map: BTreeMap<String, Checksum> = serde_json::from_str(text).unwrap();
            assert_eq!(serde_json::to_string(&table).unwrap(), serde_json::to_string(&map).unwrap());
            for name in ["", "a", "a.", "a.b", "b", "c", "\u{e9}"] {
                assert_eq!(table.row_of(name).map(|row| table.row(row).1), map.get(name).copied());
            }
            map.extend([("a".into(), Checksum(7)), ("aa".into(), Checksum(8))]);
            let larger = table.with([("aa", Checksum(8)), ("a", Checksum(7))]);
            assert!(larger.iter().eq(map.iter().map(|(name, checksum)| (name.as_str(), *checksum))));
        }
    }
}
