//! Which failed requests are tried again, and when.

use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use backon::{BackoffBuilder, BlockingRetryable, ExponentialBuilder};

use super::failure::{Failure, TransportError};

const ATTEMPTS: usize = 9;
/// The pause doubles after each attempt. With jitter, all the pauses add up to about a minute.
const FIRST_PAUSE: Duration = Duration::from_millis(170);

/// Why one attempt at a request failed.
pub(super) enum AttemptError {
    /// Another attempt may succeed. `pause` is how long the server asked us to wait, if it did.
    Retryable {
        cause: TransportError,
        pause: Option<Duration>,
    },
    Fatal(Failure),
}

pub(super) fn fatal(failure: impl Into<Failure>) -> AttemptError {
    AttemptError::Fatal(failure.into())
}

impl From<ureq::Error> for AttemptError {
    fn from(error: ureq::Error) -> AttemptError {
        use ureq::Error::{BadUri, BodyExceedsLimit, Http, Io, Rustls, Tls};
        match error {
            // The messages of these two may quote the request, and with it the token.
            BadUri(_) | Http(_) => fatal(TransportError::InvalidRequest),
            // rustls reports a rejected certificate as an I/O error.
            Io(error)
                if error.kind() == io::ErrorKind::InvalidData
                    && error.to_string().contains("certificate") =>
            {
                fatal(TransportError::Certificate(error))
            }
            Rustls(_) | Tls(_) | BodyExceedsLimit(_) => fatal(TransportError::Protocol(error)),
            _ => AttemptError::Retryable { cause: TransportError::Connection(error), pause: None },
        }
    }
}

/// Calls `attempt` until it succeeds, fails fatally, or has been tried [`ATTEMPTS`] times.
pub(super) fn retry<T>(attempt: impl FnMut() -> Result<T, AttemptError>) -> Result<T, Failure> {
    // The jitter keeps the threads, and the machines of a cluster, from all returning at once.
    let backoff =
        ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_times(ATTEMPTS - 1).with_jitter();
    // A pause that the server asks for takes the place of the next planned one.
    let asked = Mutex::new(None);
    let asked = || asked.lock().unwrap_or_else(PoisonError::into_inner);
    let pauses = backoff.build().map(|planned| asked().take().unwrap_or(planned));
    let is_retryable = |error: &AttemptError| {
        let AttemptError::Retryable { pause, .. } = error else { return false };
        *asked() = *pause;
        true
    };
    let outcome = attempt.retry(pauses).when(is_retryable).call();
    outcome.map_err(|error| match error {
        AttemptError::Fatal(failure) => failure,
        AttemptError::Retryable { cause, .. } => {
            TransportError::GaveUp { last: cause.into(), attempts: ATTEMPTS }.into()
        }
    })
}
