//! The files of tensor-parallel ranks. Each holds a slice of the model, under the same tensor names.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use crate::error::Fault;
use crate::naming::EXTENSION;
use crate::{limits, location};

/// The name of the file that ckptforge writes for `rank`, from 0, of `count`.
pub fn rank_file(rank: usize, count: usize) -> String {
    format!("model{rank}-mp{count}{EXTENSION}")
}

pub fn is_rank_file(path: &Path) -> bool {
    path.file_name().is_some_and(|name| RankName::parse(&name.to_string_lossy()).is_some())
}

/// A name such as `model2-mp8.safetensors` or `consolidated.02.pth`.
pub(crate) struct RankName<'a> {
    pub stem: &'a str,
    rank: usize,
    /// The number of ranks, which only the first of the two forms states.
    count: Option<usize>,
    extension: &'a str,
}

impl RankName<'_> {
    pub fn parse(file_name: &str) -> Option<RankName<'_>> {
        static RANK: LazyLock<Regex> = LazyLock::new(|| {
            let forms =
                r"^(?:(model)([0-9]+)-mp([0-9]+)|(consolidated)\.([0-9]{2}))(\.safetensors|\.pth|\.pt)$";
            Regex::new(forms).expect("a valid regex")
        });
        let found = RANK.captures(file_name)?;
        let number = |group| found.get(group).map(|digits| digits.as_str().parse().unwrap_or(usize::MAX));
        Some(RankName {
            stem: found.get(1).or(found.get(4))?.as_str(),
            rank: number(2).or(number(5))?,
            count: number(3),
            extension: found.get(6)?.as_str(),
        })
    }

    /// The name of another rank's file in the same set.
    fn of_rank(&self, rank: usize) -> String {
        let RankName { stem, extension, .. } = self;
        match self.count {
            Some(count) => format!("{stem}{rank}-mp{count}{extension}"),
            None => format!("{stem}.{rank:02}{extension}"),
        }
    }

    /// Whether the file of this name, at `path`, is one rank of several.
    pub fn has_siblings(&self, path: &Path) -> bool {
        let is_followed = || location::is_file(&path.with_file_name(self.of_rank(1)));
        self.count.map_or_else(|| self.rank > 0 || is_followed(), |count| count > 1)
    }
}

/// `files` in the order of their ranks, or `None` if they are not the ranks of one model.
pub(crate) fn in_rank_order(files: &BTreeSet<String>) -> Result<Option<Vec<String>>, Fault> {
    let names: Option<Vec<RankName>> = files.iter().map(|name| RankName::parse(name)).collect();
    let Some(last) = names.iter().flatten().max_by_key(|name| name.rank) else { return Ok(None) };
    let count = last.count.unwrap_or(last.rank + 1);
    limits::RANKS.check(count)?;
    let expected: Vec<String> = (0..count).map(|rank| last.of_rank(rank)).collect();
    // A lone `consolidated.00.pth` is a whole model.
    if files.iter().any(|name| !expected.contains(name)) || (last.count.is_none() && count == 1) {
        return Ok(None);
    }
    let missing: Vec<String> = expected.iter().filter(|name| !files.contains(*name)).cloned().collect();
    if missing.is_empty() { Ok(Some(expected)) } else { Err(Fault::MissingShards(missing)) }
}
