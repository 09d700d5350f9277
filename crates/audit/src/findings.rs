//! What an audit found wrong, and what it left unchecked.

use std::collections::{BTreeMap, BTreeSet};

/// How a declaration misleads a loader. Each message follows the declaration's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Fault {
    #[error("cannot be read ({0})")]
    Malformed(String),
    #[error("is empty, so no loader can tell which model this is")]
    Empty,
    #[error("describes a model, but the index or the weights files list no tensor")]
    NoTensors,
    #[error("lacks `{0}`")]
    MissingKey(&'static str),
    #[error("has no `{0}`, without which loaders misread these modules")]
    Undeclared(&'static str),
    #[error("has `{key}` = {found}, where loaders need {expected}")]
    WrongValue { key: &'static str, found: String, expected: &'static str },
    #[error("leaves out modules that are stored as {0}")]
    LeftOut(&'static str),
    #[error("calls modules quantised that are not")]
    NotQuantized,
    #[error("gives another format (`{key}` = {found}) for modules that are stored as {stored}")]
    OtherFormat { key: &'static str, found: String, stored: &'static str },
    #[error("makes loaders look for `{0}`, which these modules lack")]
    MissingTensor(&'static str),
    #[error("quantises the activations of modules whose activation scales were never calibrated")]
    Uncalibrated,
    #[error("names modules that the checkpoint does not hold")]
    NoSuchModule,
    #[error("has a bit map whose length is not the number of experts in these layers")]
    ExpertCount,
    #[error("turns off the `scaled_fp8` marker, so ComfyUI ignores the scales of these modules")]
    DisablesLegacyMarker,
    #[error("has no pattern, or more than one, for these DF11 groups")]
    GroupPattern,
    #[error("lists other members, or another order, than these DF11 groups hold")]
    GroupMembers,
    #[error("gives shapes that do not fit the members of these DF11 groups")]
    GroupShapes,
}

/// Why something was not checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Reason {
    #[error("ckptforge does not know how its loader reads it")]
    UnknownMethod,
    #[error("ckptforge does not know what they mean")]
    UnknownKeys,
    #[error("they are no part of a layout that ckptforge knows")]
    UnknownTensors,
    #[error("there is no config.json to describe them")]
    NoConfig,
    #[error("no config block can describe these formats together")]
    NoBlockFits,
    #[error("no quanto map is in the file's header or beside it")]
    NoQuantoMap,
    #[error("the folder has no tier file")]
    NoTier,
    #[error("only the loader of a hybrid reads a tier file")]
    TierWithoutHybrid,
    #[error("only the model's code tells whether a loader quantises them")]
    DependsOnModelCode,
    #[error("only the values can tell")]
    InTheValues,
    #[error("some loaders take a listed name for a part of these longer names, and others do not")]
    LoadersDiffer,
    #[error("its patterns are too costly to match, or in a syntax that ckptforge does not read")]
    CostlyPatterns,
    #[error("only the model's code knows what they mean, and no manifest has their checksum")]
    Architecture,
    #[error("the files do not record it")]
    NotRecorded,
}

/// One fault of one declaration.
#[derive(Clone, Copy, Debug)]
pub struct Problem<'a> {
    /// The file, key or header record at fault, such as `config.json`.
    pub declaration: &'a str,
    pub fault: &'a Fault,
    /// The modules, groups or entries concerned. It may be empty.
    pub names: &'a [String],
}

/// One thing that was not checked.
#[derive(Clone, Copy, Debug)]
pub struct NotChecked<'a> {
    pub what: &'a str,
    pub why: Reason,
    /// The keys, tensors or modules concerned. It may be empty.
    pub names: &'a [String],
}

/// The result of an audit. Findings that differ only in their names are merged.
#[derive(Debug, Default)]
pub struct Findings {
    problems: BTreeMap<(String, Fault), Vec<String>>,
    not_checked: BTreeMap<(String, Reason), Vec<String>>,
    compared: BTreeSet<String>,
}

impl Findings {
    pub fn problems(&self) -> impl Iterator<Item = Problem<'_>> {
        self.problems.iter().map(|((declaration, fault), names)| Problem { declaration, fault, names })
    }

    pub fn not_checked(&self) -> impl Iterator<Item = NotChecked<'_>> {
        self.not_checked.iter().map(|((what, why), names)| NotChecked { what, why: *why, names })
    }

    /// The declarations that were compared with the tensors.
    pub fn compared(&self) -> impl Iterator<Item = &str> {
        self.compared.iter().map(String::as_str)
    }

    pub(crate) fn fault(&mut self, declaration: &str, fault: Fault) {
        self.problems.entry((declaration.into(), fault)).or_default();
    }

    pub(crate) fn fault_in(&mut self, declaration: &str, fault: Fault, name: &str) {
        self.problems.entry((declaration.into(), fault)).or_default().push(name.into());
    }

    pub(crate) fn skip(&mut self, what: &str, why: Reason) {
        self.not_checked.entry((what.into(), why)).or_default();
    }

    pub(crate) fn skip_name(&mut self, what: &str, why: Reason, name: &str) {
        self.not_checked.entry((what.into(), why)).or_default().push(name.into());
    }

    pub(crate) fn note_compared(&mut self, declaration: &str) {
        self.compared.insert(declaration.into());
    }

    pub(crate) fn merge(&mut self, other: Findings) {
        for (key, names) in other.problems {
            self.problems.entry(key).or_default().extend(names);
        }
        for (key, names) in other.not_checked {
            self.not_checked.entry(key).or_default().extend(names);
        }
        self.compared.extend(other.compared);
    }
}

impl Fault {
    pub(crate) fn wrong_value(key: &'static str, found: impl ToString, expected: &'static str) -> Fault {
        Fault::WrongValue { key, found: clipped(found), expected }
    }

    pub(crate) fn malformed(cause: impl ToString) -> Fault {
        Fault::Malformed(clipped(cause))
    }
}

/// A value from a file, cut to a length that suits a message.
pub(crate) fn clipped(value: impl ToString) -> String {
    const SHOWN: usize = 160;
    let text = value.to_string();
    match text.char_indices().nth(SHOWN) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
