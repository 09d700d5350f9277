//! What can go wrong at the Hub. No message holds a token, or a URL that may be signed.

use std::io;
use std::path::Path;

use crate::error::{Error, Fault, failed};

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
    #[error("the model has no such branch, tag or commit")]
    NoRevision,
    #[error("HF_HUB_OFFLINE is set, and it is not in the cache; download it first, or unset that")]
    NotCached,
}

/// An error that does not know its path yet.
pub(super) enum Failure {
    Refused(Fault),
    Broken(String),
}

impl From<HubFault> for Failure {
    fn from(fault: HubFault) -> Failure {
        Failure::Refused(Fault::Hub(fault))
    }
}

impl Failure {
    pub fn at(self, path: &Path) -> Error {
        match self {
            Failure::Refused(fault) => fault.at(path),
            Failure::Broken(why) => failed("fetch", path)(io::Error::other(why)),
        }
    }
}
