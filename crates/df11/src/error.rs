//! Why compressing or decompressing is refused.

use ckptforge_engine::some_of;

#[derive(Debug, thiserror::Error)]
pub enum Df11Error {
    #[error("compress needs --patterns: a config.json with `dfloat11_config`, or a bare pattern_dict")]
    NoPatterns,
    #[error("the pattern_dict gives `{group}` to both `{first}` and `{second}`; make the two exclusive")]
    Overlap { group: String, first: String, second: String },
    #[error(
        "the group `{inner}` lies inside the group `{outer}`; the loader would give wrong results without an error, so keep only one"
    )]
    Nested { inner: String, outer: String },
    #[error("the pattern `{pattern}` lists the member `{member}` twice")]
    RepeatedMember { pattern: String, member: String },
    #[error(
        "DF11 compresses only BF16, but these are {dtype}: {}; casting them to BF16 first would be lossy",
        some_of(members)
    )]
    NotBf16 { dtype: String, members: Vec<String> },
    #[error("cannot store a group under the name `{0}`: a tensor has it already")]
    NameTaken(String),
    #[error("the values of group `{0}` changed between two reads of the source")]
    Changed(String),

    #[error("the source holds no DF11 group")]
    NotCompressed,
    #[error("no pattern_dict says what these groups hold: {}; give the one that they were made with, by --patterns", some_of(.0))]
    UnknownMembers(Vec<String>),
    #[error("DF11 files do not store shapes, and none is known for {}; give the original model, or a JSON file of shapes, by --shapes", some_of(.0))]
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
