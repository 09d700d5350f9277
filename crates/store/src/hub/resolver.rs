//! Reads a file by ranges, and asks the Hub where it is as seldom as can be.
//!
//! The Hub counts every call to `/resolve/` against a quota, and its CDN counts none. The CDN binds a signed address
//! to the range that it was asked for with, so the Hub is asked with no range.

use std::io::Read;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use url::Url;

use super::client::{Client, header};
use super::failure::{Failure, TransportError};
use super::retry::{AttemptError, fatal, retry};

/// The Hub sends a small file itself. Up to this size it is kept, so that reading it takes no second call.
const KEPT_FILE_BYTES: u64 = 1 << 20;
/// The most that is kept of all of a repository's files.
const KEPT_BYTES: u64 = 32 << 20;

/// What the Hub has answered for a file.
enum Answer {
    Address(Url),
    Bytes(Vec<u8>),
}

/// One file of a repository.
pub(super) struct Resolver {
    pub size: u64,
    /// Whoever asks holds the lock, so that others wait rather than ask again.
    answer: Mutex<Option<Arc<Answer>>>,
}

/// What the files of one repository share.
pub(super) struct Connection {
    pub client: Client,
    pub kept_bytes: AtomicU64,
}

impl Resolver {
    pub fn new(size: u64) -> Resolver {
        Resolver { size, answer: Mutex::default() }
    }

    /// Fills `out` from `offset` of the file that the Hub resolves at `url`.
    pub fn read(
        &self,
        connection: &Connection,
        url: &Url,
        offset: u64,
        out: &mut [u8],
    ) -> Result<(), Failure> {
        let client = &connection.client;
        let mut was_refused = false;
        retry(|| {
            let answer = self.answer(connection, url)?;
            let address = match &*answer {
                Answer::Address(address) => address,
                Answer::Bytes(bytes) => {
                    let wanted = bytes.get(offset as usize..).and_then(|rest| rest.get(..out.len()));
                    out.copy_from_slice(wanted.ok_or_else(|| fatal(TransportError::WrongRange))?);
                    return Ok(());
                }
            };
            match self.fetch(client, address, offset, out) {
                // A signed address expires. The first refusal is expected, so only later ones are followed by a pause.
                Err(AttemptError::Fatal(Failure::Transport(cause @ TransportError::Status { .. })))
                    if !client.is_hub(address) =>
                {
                    let mut known = self.answer.lock().unwrap_or_else(PoisonError::into_inner);
                    known.take_if(|known| Arc::ptr_eq(known, &answer));
                    let pause = (!std::mem::replace(&mut was_refused, true)).then_some(Duration::ZERO);
                    Err(AttemptError::Retryable { cause, pause })
                }
                outcome => outcome,
            }
        })
    }

    fn answer(&self, connection: &Connection, url: &Url) -> Result<Arc<Answer>, AttemptError> {
        let mut known = self.answer.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(answer) = &*known {
            return Ok(answer.clone());
        }
        let has_room = || {
            self.size <= KEPT_FILE_BYTES && connection.kept_bytes.fetch_add(self.size, Relaxed) < KEPT_BYTES
        };
        let answer = match connection.client.follow(url, None, false)? {
            (_, Some(mut response)) if has_room() => {
                let bytes = response.body_mut().with_config().limit(2 * KEPT_FILE_BYTES).read_to_vec()?;
                if bytes.len() as u64 != self.size {
                    return Err(fatal(TransportError::WrongRange));
                }
                Answer::Bytes(bytes)
            }
            // A mirror sends large files itself too. Its answer is left unread, and it is asked for ranges.
            (address, _) => Answer::Address(address),
        };
        Ok(known.insert(answer.into()).clone())
    }

    fn fetch(&self, client: &Client, address: &Url, offset: u64, out: &mut [u8]) -> Result<(), AttemptError> {
        let range = format!("{offset}-{}", offset + out.len() as u64 - 1);
        let (_, mut response) = client.get(address, Some(&range))?;
        let is_as_asked = match header(&response, "content-range") {
            Some(sent) => sent == format!("bytes {range}/{}", self.size),
            None => {
                out.len() as u64 == self.size
                    && response.body().content_length().is_none_or(|sent| sent == self.size)
            }
        };
        if !is_as_asked {
            return Err(fatal(TransportError::WrongRange));
        }
        let mut body = response.body_mut().as_reader();
        body.read_exact(out).map_err(ureq::Error::from)?;
        // The connection is reused only if the body was read to its end.
        let _surplus = body.read(&mut [0]).map_err(ureq::Error::from)?;
        Ok(())
    }
}
