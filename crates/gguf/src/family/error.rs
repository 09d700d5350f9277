//! Why a language model cannot go into a GGUF, or come out of one.

use ckptforge_engine::{Error, Spec, some_of};
use ckptforge_formats::decode::Undecodable;

#[derive(Debug, thiserror::Error)]
pub enum FamilyError {
    #[error(
        "the config has no model_type, so the model's family is unknown; pass its config.json with --config"
    )]
    NoModelType,
    #[error("the source has no config.json, and none can be made for certain ({0}); pass one with --config")]
    NoConfig(String),
    #[error("ckptforge has no GGUF names for the model_type `{stated}`; it has them for {}", known.join(", "))]
    UnknownModelType { stated: String, known: Vec<&'static str> },
    #[error(
        "ckptforge has no Hugging Face names for the GGUF architecture `{stated}`; it has them for {}",
        known.join(", ")
    )]
    UnknownArchitecture { stated: String, known: Vec<String> },
    #[error("the model's class is {stated}, but only {class}, which generates text, has a GGUF form")]
    OtherClass { stated: String, class: String },
    #[error("the config is of a {model_type}, which does not match the GGUF architecture `{architecture}`")]
    OtherArchitecture { model_type: String, architecture: String },
    #[error("the config's `{what}` is {value}, but it must be {wanted}")]
    BadValue { what: String, value: String, wanted: &'static str },
    #[error("cannot compute `{formula}` from the config: {cause}")]
    Formula { formula: String, cause: String },
    #[error("{0}")]
    RunsOtherwise(String),
    #[error(
        "a {model_type} with this config has no place for {}; correct the config, or leave that out with `rename --drop`",
        some_of(names)
    )]
    NoPlace { model_type: String, names: Vec<String> },
    #[error("the GGUF has tensors that a {model_type} with its config has no place for: {}", some_of(names))]
    UnknownTensors { model_type: String, names: Vec<String> },
    #[error("the config calls for tensors that the source lacks: {}", some_of(.0))]
    Missing(Vec<String>),
    #[error("shapes contradict the config: {}", some_of(.0))]
    Shapes(Vec<String>),
    #[error("`{name}` is {spec}, but it must hold {wanted}")]
    Dtype { name: String, spec: Spec, wanted: &'static str },
    #[error("`{0}` holds an index that is negative or does not fit I32")]
    BadIndex(String),
    #[error("`{name}` cannot be decoded: {cause}")]
    Undecodable { name: String, cause: Undecodable },
    #[error("the config says that the model is quantised, but these FP8 weights have no scales: {}", some_of(.0))]
    LostScales(Vec<String>),
    #[error("the GGUF lacks the key `{0}`; pass the model's config.json with --config")]
    MissingKey(String),
    #[error("the GGUF's key `{0}` has more values than a model has layers")]
    LongKey(String),
    #[error("the GGUF has keys that ckptforge cannot put in a config: {}; pass the model's config.json with --config", some_of(.0))]
    UnknownKeys(Vec<String>),
    #[error("the GGUF's `{key}` is {stored}, but the config makes it {computed}")]
    Disagreement { key: String, stored: String, computed: String },
    #[error(
        "the GGUF's `rope_freqs.weight` matches none of the usual llama3 rope settings; pass the model's config.json with --config"
    )]
    RopeNotFitted,
    #[error(
        "the config's rope scaling disagrees with the GGUF, which stores such scaling as `rope_freqs.weight`"
    )]
    RopeDisagrees,
    #[error("`{0}` has a scale that is NaN or negative, which llama.cpp would read as another number")]
    UnfitScale(String),
}

impl From<FamilyError> for Error {
    fn from(error: FamilyError) -> Error {
        Error::rejected(error)
    }
}
