//! The names of a GGUF's files. `model.gguf` stands for that file, or for `model-00001-of-00003.gguf` and its siblings.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::location::names_in;
use crate::naming::gguf_stem;

pub(super) const NUMBER_KEY: &str = "split.no";
pub(super) const COUNT_KEY: &str = "split.count";
pub(super) const TENSORS_KEY: &str = "split.tensors.count";

/// A name such as `model-00001-of-00003.gguf`.
pub(crate) struct SplitName<'a> {
    pub stem: &'a str,
    /// Counted from 1.
    pub number: usize,
    pub count: usize,
}

impl SplitName<'_> {
    pub fn parse(file_name: &str) -> Option<SplitName<'_>> {
        let five_digits = |text: &str| {
            let are_digits = text.len() == 5 && text.bytes().all(|digit| digit.is_ascii_digit());
            text.parse().ok().filter(|_| are_digits)
        };
        let (rest, count) = gguf_stem(file_name)?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        Some(SplitName { stem, number: five_digits(number)?, count: five_digits(count)? })
    }

    /// llama.cpp finds the other splits by this spelling of the first one's name.
    pub fn render(&self) -> String {
        format!("{}-{:05}-of-{:05}.gguf", self.stem, self.number, self.count)
    }
}

/// Whether `file_name` is a split of the GGUF that is called `whole`.
pub(crate) fn is_split_of(file_name: &str, whole: &str) -> bool {
    SplitName::parse(file_name).is_some_and(|split| Some(split.stem) == gguf_stem(whole))
}

/// Whether a loader opens `file_name` to load the GGUF that is called `whole`.
pub(crate) fn is_head_of(file_name: &str, whole: &str) -> bool {
    let is_first = SplitName::parse(file_name).is_some_and(|split| split.number == 1);
    file_name == whole || (is_first && is_split_of(file_name, whole))
}

/// The splits that are there of the GGUF at `whole`, in order. None if that is no GGUF's name.
pub(crate) fn splits_of(whole: &Path) -> Result<Vec<PathBuf>> {
    let name = whole.file_name().unwrap_or_default().to_string_lossy();
    if gguf_stem(&name).is_none() {
        return Ok(Vec::new());
    }
    let folder = whole.parent().filter(|parent| !parent.as_os_str().is_empty());
    let splits =
        names_in(folder.unwrap_or(Path::new(".")))?.into_iter().filter(|file| is_split_of(file, &name));
    Ok(splits.map(|file| whole.with_file_name(file)).collect())
}

/// The first splits that are there of the GGUF at `whole`. There are several if it was split in several ways.
pub(crate) fn first_splits_of(whole: &Path) -> Result<Vec<PathBuf>> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut splits = splits_of(whole)?;
    splits.retain(|split| is_head_of(&name(split), &name(whole)));
    Ok(splits)
}
