//! Which failed requests are tried again, and when.

use std::io;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

use super::failure::{Failure, TransportError};
use crate::process;

const ATTEMPTS: usize = 9;
/// The pause doubles after each attempt. With jitter, all the pauses add up to about a minute.
const FIRST_PAUSE: Duration = Duration::from_millis(170);
const ANNOUNCED_PAUSE: Duration = Duration::from_secs(2);

/// Why one attempt at a request failed.
pub(super) enum AttemptError {
    /// Another attempt may succeed. `pause` takes the place of the planned one.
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
pub(super) fn retry<T>(mut attempt: impl FnMut() -> Result<T, AttemptError>) -> Result<T, Failure> {
    // The jitter keeps the threads, and the machines of a cluster, from all returning at once.
    let mut pauses = ExponentialBuilder::new()
        .with_min_delay(FIRST_PAUSE)
        .with_max_times(ATTEMPTS - 1)
        .with_jitter()
        .build();
    while !process::is_cancelled() {
        let (cause, asked) = match attempt() {
            Ok(value) => return Ok(value),
            Err(AttemptError::Fatal(failure)) => return Err(failure),
            Err(AttemptError::Retryable { cause, pause }) => (cause, pause),
        };
        let Some(planned) = pauses.next() else {
            return Err(TransportError::GaveUp { last: cause.into(), attempts: ATTEMPTS }.into());
        };
        // At the end of its window the Hub asks for no pause at all, and trying at once would use up every attempt.
        let is_rate_limit = matches!(cause, TransportError::Status { status, .. } if status == 429);
        let pause = asked.map_or(planned, |asked| if is_rate_limit { asked.max(planned) } else { asked });
        if pause >= ANNOUNCED_PAUSE {
            process::announce(&format!("the Hub: {cause}; trying again in {} s", pause.as_secs()));
        }
        process::pause(pause);
    }
    Err(Failure::Interrupted)
}
