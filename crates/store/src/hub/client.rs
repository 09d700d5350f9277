//! Requests to the Hub: redirects, the token, and trying again.

use std::io::{self, Read};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::error::{Failure, HubFault};
use crate::error::Fault;

const ATTEMPTS: u32 = 9;
/// Doubled after each attempt, so that all of them wait for about a minute.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The Hub's rate limits count in windows of five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(310);
const SILENCE: Duration = Duration::from_secs(60);
const REDIRECTS: usize = 8;
const LISTING_BYTES: u64 = 32 << 20;

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    model: String,
    token: Option<String>,
}

enum Setback {
    /// Worth another attempt, after the pause that the server asked for if it did.
    Passing(String, Option<Duration>),
    Final(Failure),
}

impl Client {
    pub fn new(endpoint: &str, model: &str, token: Option<String>) -> Client {
        #[allow(
            deprecated,
            reason = "ring lacks only post-quantum key exchange, and builds far faster than aws-lc"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("ckptforge/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(128)
            .max_idle_connections_per_host(64)
            .timeout_connect(Some(SILENCE))
            .timeout_per_read(Some(SILENCE));
        Client { agent: config.build().into(), endpoint: endpoint.into(), model: model.into(), token }
    }

    /// The answer at `url`, and the address of the next page if there is one.
    pub fn json<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>), Failure> {
        persist(|| {
            let (url, mut response) = self.get(url, None)?;
            let links = header(&response, "link").unwrap_or_default().split(',');
            let next = links
                .filter(|link| link.contains(r#"rel="next""#))
                .find_map(|link| Some(resolve(&url, link.split_once('<')?.1.split_once('>')?.0)));
            let bytes =
                response.body_mut().with_config().limit(LISTING_BYTES).read_to_vec().map_err(broken)?;
            let answer = serde_json::from_slice(&bytes)
                .map_err(|_| hopeless("the answer is not the Hub's; check HF_ENDPOINT and any proxy"))?;
            Ok((answer, next))
        })
    }

    /// Fills `out` from `offset` of the file of `size` bytes at `url`.
    ///
    /// `shortcut` keeps where the redirects led, since the Hub counts requests and its CDN does not.
    pub fn range(
        &self,
        (url, shortcut): (&str, &Mutex<Option<String>>),
        (offset, size): (u64, u64),
        out: &mut [u8],
    ) -> Result<(), Failure> {
        if out.is_empty() {
            return Ok(());
        }
        let range = format!("{offset}-{}", offset + out.len() as u64 - 1);
        let shortcut = || shortcut.lock().unwrap_or_else(PoisonError::into_inner);
        persist(|| {
            let known = shortcut().clone();
            let (last, mut response) = match known.map(|known| self.get(&known, Some(&range))) {
                // A signed address expires.
                None | Some(Err(Setback::Final(_))) => self.get(url, Some(&range))?,
                Some(answer) => answer.inspect_err(|_| *shortcut() = None)?,
            };
            *shortcut() = Some(last).filter(|last| last != url);
            let is_as_asked = match header(&response, "content-range") {
                Some(sent) => sent == format!("bytes {range}/{size}"),
                None => {
                    out.len() as u64 == size
                        && response.body().content_length().is_none_or(|sent| sent == size)
                }
            };
            if !is_as_asked {
                return Err(hopeless(
                    "the server did not send the range of bytes asked for; download the model",
                ));
            }
            let mut body = response.body_mut().as_reader();
            // Only a body that was read to its end frees the connection for the next request.
            let read = body.read_exact(out).and_then(|()| body.read(&mut [0]));
            read.map(drop).map_err(|error| broken(error.into()))
        })
    }

    /// Follows redirects to a success, and also returns where they ended.
    fn get(&self, url: &str, range: Option<&str>) -> Result<(String, Response<Body>), Setback> {
        let mut url = url.to_owned();
        for _ in 0..REDIRECTS {
            let is_hub = origin(&url).is_some_and(|there| Some(there) == origin(&self.endpoint));
            let mut request = self.agent.get(&url).header("accept-encoding", "identity");
            if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", format!("bytes={range}"));
            }
            let response = request.call().map_err(broken)?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200 | 206, _) => return Ok((url, response)),
                (300..400, Some(location)) => url = resolve(&url, location),
                (status, _) => return Err(self.refusal(status, &response, is_hub)),
            }
        }
        Err(hopeless("too many redirects"))
    }

    fn refusal(&self, status: u16, response: &Response<Body>, is_hub: bool) -> Setback {
        let answered = format!("the server answered {}", response.status());
        let fault = match (status, header(response, "x-error-code")) {
            (408 | 429 | 500.., _) => return Setback::Passing(answered, pause_asked(response)),
            _ if !is_hub => return hopeless(&answered),
            (_, Some("GatedRepo")) => HubFault::Gated { page: format!("{}/{}", self.endpoint, self.model) },
            (_, Some("RevisionNotFound")) => HubFault::NoRevision,
            (_, Some("EntryNotFound")) => return Setback::Final(Failure::Refused(Fault::NotFound)),
            (401 | 403 | 404, _) if self.token.is_some() => HubFault::NoModelForToken,
            (401 | 403 | 404, _) => HubFault::NoModel,
            _ => return hopeless(&answered),
        };
        Setback::Final(fault.into())
    }
}

fn persist<T>(mut attempt: impl FnMut() -> Result<T, Setback>) -> Result<T, Failure> {
    let mut made = 0;
    loop {
        made += 1;
        match attempt() {
            Ok(answer) => return Ok(answer),
            Err(Setback::Final(failure)) => return Err(failure),
            Err(Setback::Passing(why, _)) if made == ATTEMPTS => {
                let advice = "run the command again, or set HF_HUB_OFFLINE=1 to use the cache";
                return Err(Failure::Broken(format!("{why}, after {made} attempts; {advice}")));
            }
            // The jitter keeps the threads, and the machines of a cluster, from returning together.
            Err(Setback::Passing(_, asked)) => std::thread::sleep(
                asked.unwrap_or((FIRST_PAUSE * (1 << (made - 1))).mul_f32(0.75 + fastrand::f32() / 2.0)),
            ),
        }
    }
}

fn hopeless(why: &str) -> Setback {
    Setback::Final(Failure::Broken(why.into()))
}

fn broken(error: ureq::Error) -> Setback {
    use ureq::Error::{BadUri, BodyExceedsLimit, Http, Io, Rustls, Tls};
    match error {
        // Their own messages may quote the request.
        BadUri(_) | Http(_) => hopeless("no valid request can be made; check HF_ENDPOINT and the token"),
        // That is how a certificate is rejected.
        Io(error)
            if error.kind() == io::ErrorKind::InvalidData && error.to_string().contains("certificate") =>
        {
            hopeless(&format!("{error}; behind a proxy, set SSL_CERT_FILE"))
        }
        Rustls(_) | Tls(_) | BodyExceedsLimit(_) => hopeless(&error.to_string()),
        _ => Setback::Passing(format!("the connection failed ({error})"), None),
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `Retry-After: 20`, or from the Hub's `RateLimit: "api";r=0;t=20`.
fn pause_asked(response: &Response<Body>) -> Option<Duration> {
    let window = || header(response, "ratelimit").filter(|_| response.status() == 429)?.split("t=").nth(1);
    let seconds = header(response, "retry-after").or_else(window)?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds).min(LONGEST_PAUSE))
}

/// The scheme, host and port.
fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    Some(format!("{}://{}", url.scheme()?, url.authority()?).to_lowercase())
}

/// Where `location` leads from `url`.
fn resolve(url: &str, location: &str) -> String {
    let base = match location {
        _ if origin(location).is_some() => String::new(),
        _ if location.starts_with("//") => url.split("//").next().unwrap_or_default().into(),
        _ if location.starts_with('/') => origin(url).unwrap_or_default(),
        _ => url.split('?').next().unwrap_or_default().trim_end_matches(|last| last != '/').into(),
    };
    base + location
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_may_be_relative() {
        for (location, expected) in [
            ("http://cdn.test/x?sig=1", "http://cdn.test/x?sig=1"),
            ("//cdn.test/x", "https://cdn.test/x"),
            ("/api/x", "https://hub.test:8443/api/x"),
            ("x", "https://hub.test:8443/a/x"),
        ] {
            assert_eq!(resolve("https://hub.test:8443/a/b?c=/d", location), expected);
        }
    }
}
