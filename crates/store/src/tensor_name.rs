//! A tensor's name in two parts, so that the tensors of one weight can share the first.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;

use serde::{Serialize, Serializer};

/// The name that `stem` and `ending` spell together. It compares, sorts and serialises as that name does.
#[derive(Clone, Copy)]
pub struct TensorName<'a> {
    pub stem: &'a str,
    pub ending: &'a str,
}

impl<'a> TensorName<'a> {
    pub fn whole(self) -> Cow<'a, str> {
        if self.ending.is_empty() { self.stem.into() } else { [self.stem, self.ending].concat().into() }
    }
}

impl<'a> From<&'a str> for TensorName<'a> {
    fn from(stem: &'a str) -> TensorName<'a> {
        TensorName { stem, ending: "" }
    }
}

impl Ord for TensorName<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        let shared = self.stem.len().min(other.stem.len());
        let rest = |name: &Self| name.stem.as_bytes()[shared..].iter().chain(name.ending.as_bytes());
        let by_stem = self.stem.as_bytes()[..shared].cmp(&other.stem.as_bytes()[..shared]);
        by_stem.then_with(|| rest(self).cmp(rest(other)))
    }
}

impl PartialOrd for TensorName<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for TensorName<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for TensorName<'_> {}

impl fmt::Display for TensorName<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.stem)?;
        formatter.write_str(self.ending)
    }
}

impl Serialize for TensorName<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.ending.is_empty() {
            serializer.serialize_str(self.stem)
        } else {
            serializer.collect_str(self)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_does_not_matter_where_a_name_is_split() {
        let wholes = ["", "a", "a.b", "a.b\"c", "a.bc", "a.\u{e9}", "a_b", "b"];
        let splits = wholes.iter().flat_map(|whole| {
            let parts = (0..=whole.len()).filter_map(|at| whole.split_at_checked(at));
            parts.map(move |(stem, ending)| (whole, TensorName { stem, ending }))
        });
        for (whole, name) in splits.clone() {
            assert_eq!(serde_json::to_string(&name).unwrap(), serde_json::to_string(whole).unwrap());
            assert!(splits.clone().all(|(other_whole, other)| name.cmp(&other) == whole.cmp(other_whole)));
        }
    }
}
