//! What ckptforge does not understand about a model, and why it refuses to change one.

use ckptforge_codec::grouped::Unencodable;
use ckptforge_engine::{Dtype, some_of};

/// Something in a checkpoint that may change what its tensors mean. Lists of names are folded.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unknown {
    #[error("{home} has the quant_method `{method}`, which ckptforge does not read")]
    Method { home: String, method: String },
    #[error("{home} describes a quantisation that ckptforge does not read, with the keys {}", some_of(keys))]
    Nameless { home: String, keys: Vec<String> },
    #[error("{home} is not a JSON object that describes a quantisation")]
    Unreadable { home: String },
    #[error(
        "{home} has settings that ckptforge does not know, and that may change the values: {}",
        some_of(settings)
    )]
    Settings { home: String, settings: Vec<String> },
    #[error(
        "{home} declares another format than {layout}, which is how these are stored: {}",
        some_of(weights)
    )]
    Contradiction { home: String, layout: &'static str, weights: Vec<String> },
    #[error("these are stored as {layout}, but {why}: {}", some_of(weights))]
    Layout { layout: &'static str, why: String, weights: Vec<String> },
    #[error("ckptforge does not read what the marker {marker} says of {}", some_of(weights))]
    Marker { marker: String, weights: Vec<String> },
    #[error("ckptforge does not know what these tensors do to the weights beside them: {}", some_of(.0))]
    Companions(Vec<String>),
    #[error("these look like parts of quantised weights, but their companions are missing or do not fit them: {}", some_of(.0))]
    Incomplete(Vec<String>),
}

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("cannot {verb} this model: {cause}")]
    NotUnderstood { verb: &'static str, cause: Unknown },
    #[error(
        "no quantization_config can describe the result, and without one a loader cannot know that these weights have blocks of {block:?}: {}; \
         dequantize them first",
        some_of(weights)
    )]
    BlockSizeLost { block: [usize; 2], weights: Vec<String> },
    #[error(
        "these weights would stay in the format of {method}, whose config block ckptforge cannot write for the result: {}; dequantize them all first",
        some_of(weights)
    )]
    BlockLost { method: &'static str, weights: Vec<String> },
    #[error("the codes of `{name}` cannot be moved, since {why}; chain dequantize and quantize in a recipe")]
    Unmovable { name: String, why: &'static str },
    #[error("the weight `{name}` cannot be decoded, since {why}")]
    Damaged { name: String, why: &'static str },
    #[error(
        "two weights would each have a tensor called `{0}`; rename one of them, or leave it out with --exclude"
    )]
    NameShared(String),
    #[error("tensor `{name}` {why}, so it cannot be quantised; repair it, or leave it out with --exclude")]
    Unencodable { name: String, why: Unencodable },
    #[error(
        "tensor `{name}` holds a value too large for {dtype}; choose a wider --dtype, or leave it out with --exclude"
    )]
    Overflow { name: String, dtype: Dtype },
}
