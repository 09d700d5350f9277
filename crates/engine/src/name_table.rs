//! A value for each of very many names, in little more memory than the names' text.

use std::cmp::Ordering;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A sorted map that is built once. Clones share it.
#[derive(Clone, Debug)]
pub struct NameTable<T>(Arc<Rows<T>>);

#[derive(Debug)]
struct Rows<T> {
    /// The names, end to end.
    text: String,
    /// Where each name ends in `text`.
    ends: Vec<usize>,
    values: Vec<T>,
}

impl<T: Copy> Rows<T> {
    fn new() -> Rows<T> {
        Rows { text: String::new(), ends: Vec::new(), values: Vec::new() }
    }

    fn name(&self, row: usize) -> &str {
        &self.text[row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]]
    }

    fn push(&mut self, name: &str, value: T) {
        self.text.push_str(name);
        self.ends.push(self.text.len());
        self.values.push(value);
    }

    /// Of two rows with one name, the later counts.
    fn into_table(mut self) -> NameTable<T> {
        let rows = 0..self.ends.len();
        if !rows.clone().map(|row| self.name(row)).is_sorted_by(|a, b| a < b) {
            let mut order = Vec::from_iter(rows.rev());
            order.sort_by_key(|row| self.name(*row));
            order.dedup_by_key(|row| self.name(*row));
            let mut sorted = Rows::new();
            for row in order {
                sorted.push(self.name(row), self.values[row]);
            }
            self = sorted;
        }
        self.text.shrink_to_fit();
        self.ends.shrink_to_fit();
        NameTable(Arc::new(self))
    }
}

impl<T: Copy> NameTable<T> {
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

    pub fn row(&self, row: usize) -> (&str, T) {
        (self.0.name(row), self.0.values[row])
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, T)> {
        (0..self.len()).map(|row| self.row(row))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.iter().map(|(name, _)| name)
    }

    /// This table and `others`, whose values prevail.
    pub fn with<'a>(&'a self, others: impl IntoIterator<Item = (&'a str, T)>) -> NameTable<T> {
        self.iter().chain(others).collect()
    }
}

impl<T: Copy> Default for NameTable<T> {
    fn default() -> NameTable<T> {
        Rows::new().into_table()
    }
}

impl<'a, T: Copy> FromIterator<(&'a str, T)> for NameTable<T> {
    fn from_iter<I: IntoIterator<Item = (&'a str, T)>>(entries: I) -> NameTable<T> {
        let mut rows = Rows::new();
        for (name, value) in entries {
            rows.push(name, value);
        }
        rows.into_table()
    }
}

impl<T: Copy + Serialize> Serialize for NameTable<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de, T: Copy + Deserialize<'de>> Deserialize<'de> for NameTable<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<NameTable<T>, D::Error> {
        deserializer.deserialize_map(Entries(PhantomData))
    }
}

struct Entries<T>(PhantomData<T>);

impl<'de, T: Copy + Deserialize<'de>> Visitor<'de> for Entries<T> {
    type Value = NameTable<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<NameTable<T>, A::Error> {
        let mut rows = Rows::new();
        while let Some((name, value)) = map.next_entry::<String, T>()? {
            rows.push(&name, value);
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
        let texts =
            ["{}", r#"{"a": 1, "b": 2}"#, r#"{"b": 1, "": 2, "\u00e9": 3, "a.b": 4, "b": 5, "a": 6}"#];
        for text in texts {
            let table: NameTable<u32> = serde_json::from_str(text).unwrap();
            let mut map: BTreeMap<String, u32> = serde_json::from_str(text).unwrap();
            assert_eq!(serde_json::to_string(&table).unwrap(), serde_json::to_string(&map).unwrap());
            for name in ["", "a", "a.", "a.b", "b", "c", "\u{e9}"] {
                assert_eq!(table.row_of(name).map(|row| table.row(row).1), map.get(name).copied());
            }
            map.extend([("a".into(), 7), ("aa".into(), 8)]);
            let larger = table.with([("aa", 8), ("a", 7)]);
            assert!(larger.iter().eq(map.iter().map(|(name, value)| (name.as_str(), *value))));
        }
    }
}
