//! Why compressing or decompressing is refused.

use ckptforge_engine::some_of;

#[derive(Debug, thiserror::Error)]
pub enum Df11Error {
    #[error("--patterns {name}: no such file or preset; the presets are {}", presets.join(", "))]
    NoSuchPreset { name: String, presets: Vec<&'static str> },
    #[error(
        "the pattern `{pattern}` uses `{syntax}`, which Python's `re`, and so the loader, does not read that way; write it in Python's syntax"
    )]
    NotPython { pattern: String, syntax: String },
    #[error(
        "nothing can be compressed for a loader: the model has no BF16 Linear inside a numbered block; give --patterns, or use --for storage"
    )]
    NothingToInfer,
    #[error(
        "the module `{group}` matches both `{first}` and `{second}` in the pattern_dict; change them so that only one matches"
    )]
    Overlap { group: String, first: String, second: String },
    #[error(
        "the group `{inner}` lies inside the group `{outer}`; the loader would give wrong results without an error, so keep only one"
    )]
    Nested { inner: String, outer: String },
    #[error("the pattern `{pattern}` lists the member `{member}` twice")]
    RepeatedMember { pattern: String, member: String },
    #[error(
        "DF11 compresses only BF16, but these are {dtype}: {}; `ckptforge cast SRC DST --dtype bf16` converts them, but that is lossy",
        some_of(members)
    )]
    NotBf16 { dtype: String, members: Vec<String> },
    #[error(
        "cannot store `{old}` as `{new}`, a name that is taken or unusable; drop the tensor, or compress with --keep-names"
    )]
    CannotRespell { old: String, new: String },
    #[error("the header's record of the source's names, `ckptforge.respelling`, is damaged")]
    BadRespelling,
    #[error("cannot store a group under the name `{0}`: a tensor has it already")]
    NameTaken(String),
    #[error("the values of group `{0}` changed between two reads of the source")]
    Changed(String),

    #[error("the source holds no DF11 group")]
    NotCompressed,
    #[error(
        "no pattern_dict says what these groups hold: {}; pass the one that they were made with as --patterns{}",
        some_of(groups),
        if fitting.is_empty() { String::new() } else { format!(" (presets that could fit: {})", fitting.join(", ")) }
    )]
    UnknownMembers { groups: Vec<String>, fitting: Vec<&'static str> },
    #[error(
        "DF11 group `{group}` has {found} members, but {expected} are listed for it; it is damaged, or was made with another pattern_dict"
    )]
    WrongMembers { group: String, found: usize, expected: usize },
    #[error(
        "the config describes DF11 groups, but no file holds any; download the whole model. DFloat11 0.1.0 kept them in pickles (.pkl), which are never opened"
    )]
    NoGroupFiles,
    #[error(
        "the official kernel cannot run DF11 group `{group}`: {problem}; run `ckptforge compress` on this checkpoint to write it again"
    )]
    BeyondKernel { group: String, problem: String },
    #[error("DF11 files do not store shapes, and none is known for {}; pass the original model, or a JSON file of shapes, as --shapes", some_of(.0))]
    UnknownShapes(Vec<String>),
    #[error("DF11 group `{group}` is damaged: {problem}")]
    Damaged { group: String, problem: String },
    #[error(
        "DF11 group `{group}` holds {found} values for `{member}`, but the shape {shape:?} was given for it"
    )]
    WrongShape { group: String, member: String, found: u64, shape: Vec<usize> },
    #[error("`{0}` is both in a DF11 group and stored plain; remove the file that does not belong")]
    StoredTwice(String),
}
