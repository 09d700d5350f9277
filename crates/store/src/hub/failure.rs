//! A request that has failed for good. No message holds a token, or a URL that may be signed.

use std::io;
use std::path::Path;

use ureq::http::StatusCode;

use crate::error::{Error, Fault, HubFault, failed};

/// An error that does not know its path yet.
pub(super) enum Failure {
    /// The user asked for something that is not there, or not theirs.
    Refused(Fault),
    Transport(TransportError),
    Interrupted,
}

/// A failure of the network or the server.
#[derive(Debug, thiserror::Error)]
pub(super) enum TransportError {
    #[error("no valid request can be made; check HF_ENDPOINT and the token")]
    InvalidRequest,
    #[error("the connection failed ({0})")]
    Connection(ureq::Error),
    #[error("{0}; behind a proxy, set SSL_CERT_FILE")]
    Certificate(io::Error),
    #[error(transparent)]
    Protocol(ureq::Error),
    #[error("the proxy's address is not valid; check https_proxy, http_proxy and all_proxy")]
    InvalidProxy,
    #[error("the server answered {status}{}", reason.as_ref().map_or(String::new(), |reason| format!(" ({reason})")))]
    Status { status: StatusCode, reason: Option<String> },
    #[error("too many redirects")]
    TooManyRedirects,
    #[error("the answer is not the Hub's; check HF_ENDPOINT and any proxy")]
    NotTheHub,
    #[error("the server named no commit; check HF_ENDPOINT")]
    NoCommit,
    #[error("the server did not send the range of bytes asked for; download the model")]
    WrongRange,
    #[error(
        "{last}, after {attempts} attempts; run the command again, or set HF_HUB_OFFLINE=1 to use the cache"
    )]
    GaveUp { last: Box<TransportError>, attempts: usize },
}

impl From<HubFault> for Failure {
    fn from(fault: HubFault) -> Failure {
        Failure::Refused(Fault::Hub(fault))
    }
}

impl From<TransportError> for Failure {
    fn from(error: TransportError) -> Failure {
        Failure::Transport(error)
    }
}

impl Failure {
    pub fn at(self, path: &Path) -> Error {
        match self {
            Failure::Refused(fault) => fault.at(path),
            Failure::Interrupted => Error::Interrupted,
            Failure::Transport(error) => failed("fetch", path)(io::Error::other(error)),
        }
    }
}
