//! Why the Hub refuses a model. No message holds a token, or a URL that may be signed.

const LOG_IN: &str = "set HF_TOKEN, or run `hf auth login`";

/// Why a model on the Hub cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum HubFault {
    #[error("expected hf://org/model, hf://org/model@revision, or either with /path after it")]
    Address,
    #[error("this model is gated; accept its terms at {page}, and {LOG_IN} with that account")]
    Gated { page: String },
    #[error("the Hub has no such model or revision; check the name, and if it is private, {LOG_IN}")]
    NoModel,
    #[error(
        "the Hub has no such model or revision, or your token has expired or may not read it; check both"
    )]
    NoModelForToken,
    #[error("the Hub does not let you read this model")]
    Forbidden,
    #[error("the model has no such branch, tag or commit")]
    NoRevision,
    #[error(
        "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set, and it is not in the cache; download it first, or unset that"
    )]
    NotCached,
}
