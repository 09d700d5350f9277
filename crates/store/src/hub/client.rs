//! Requests to the Hub: their URLs, the token, and redirects.

use std::io::Read;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use super::failure::{Failure, TransportError};
use super::retry::{AttemptError, fatal, retry};
use crate::error::{Fault, HubFault};

/// The Hub's rate limits count in windows of five minutes, so no longer pause is ever needed.
const LONGEST_PAUSE: Duration = Duration::from_secs(310);
const TIMEOUT: Duration = Duration::from_secs(60);
const REDIRECTS: usize = 8;
const LISTING_BYTES: u64 = 32 << 20;

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    model: String,
    token: Option<String>,
}

/// One page of a JSON answer.
pub(super) struct Page<T> {
    pub body: T,
    pub next: Option<Url>,
}

/// A file that is read by ranges.
pub(super) struct RemoteFile<'a> {
    pub url: Url,
    pub size: u64,
    /// Where the last redirects led. Going there directly spares the Hub's rate limit, which its CDN lacks.
    pub redirected: &'a Mutex<Option<Url>>,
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
            .timeout_connect(Some(TIMEOUT))
            .timeout_per_read(Some(TIMEOUT));
        Client { agent: config.build().into(), endpoint: endpoint.into(), model: model.into(), token }
    }

    /// The endpoint with `segments` added to its path, each one escaped.
    pub fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Result<Url, Failure> {
        let mut url = Url::parse(&self.endpoint).map_err(|_| TransportError::InvalidRequest)?;
        url.path_segments_mut().map_err(|()| TransportError::InvalidRequest)?.pop_if_empty().extend(segments);
        Ok(url)
    }

    pub fn json<T: DeserializeOwned>(&self, url: &Url) -> Result<Page<T>, Failure> {
        retry(|| {
            let (final_url, mut response) = self.get(url, None)?;
            let next = next_page(&response).map(|link| final_url.join(link)).transpose();
            let next = next.map_err(|_| fatal(TransportError::NotTheHub))?;
            let bytes = response.body_mut().with_config().limit(LISTING_BYTES).read_to_vec()?;
            let body = serde_json::from_slice(&bytes).map_err(|_| fatal(TransportError::NotTheHub))?;
            Ok(Page { body, next })
        })
    }

    /// Fills `out` from `offset` of `file`.
    pub fn range(&self, file: &RemoteFile, offset: u64, out: &mut [u8]) -> Result<(), Failure> {
        if out.is_empty() {
            return Ok(());
        }
        let range = format!("{offset}-{}", offset + out.len() as u64 - 1);
        let redirected = || file.redirected.lock().unwrap_or_else(PoisonError::into_inner);
        retry(|| {
            let known = redirected().clone();
            let (final_url, mut response) = match known.map(|known| self.get(&known, Some(&range))) {
                // The CDN's URLs are signed and expire, so after a refusal the Hub is asked for a new one.
                None | Some(Err(AttemptError::Fatal(_))) => self.get(&file.url, Some(&range))?,
                Some(answer) => answer.inspect_err(|_| *redirected() = None)?,
            };
            *redirected() = Some(final_url).filter(|final_url| *final_url != file.url);
            let is_as_asked = match header(&response, "content-range") {
                Some(sent) => sent == format!("bytes {range}/{}", file.size),
                None => {
                    out.len() as u64 == file.size
                        && response.body().content_length().is_none_or(|sent| sent == file.size)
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
        })
    }

    /// Follows redirects to a success, and returns its URL with the response. Only the Hub gets the token.
    fn get(&self, url: &Url, range: Option<&str>) -> Result<(Url, Response<Body>), AttemptError> {
        let hub = self.url([]).map_err(fatal)?.origin();
        let mut url = url.clone();
        for _ in 0..REDIRECTS {
            let is_hub = url.origin() == hub;
            let mut request = self.agent.get(url.as_str()).header("accept-encoding", "identity");
            if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", format!("bytes={range}"));
            }
            let response = request.call()?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200 | 206, _) => return Ok((url, response)),
                (300..400, Some(location)) => {
                    url = url.join(location).map_err(|_| fatal(TransportError::NotTheHub))?;
                }
                _ => return Err(self.explain(&response, is_hub)),
            }
        }
        Err(fatal(TransportError::TooManyRedirects))
    }

    /// The error for a response that is neither a success nor a redirect.
    fn explain(&self, response: &Response<Body>, is_hub: bool) -> AttemptError {
        let cause = TransportError::Status(response.status());
        match (response.status().as_u16(), header(response, "x-error-code")) {
            (408 | 429 | 500.., _) => AttemptError::Retryable { cause, pause: pause_asked(response) },
            _ if !is_hub => fatal(cause),
            (_, Some("GatedRepo")) => {
                fatal(HubFault::Gated { page: format!("{}/{}", self.endpoint, self.model) })
            }
            (_, Some("RevisionNotFound")) => fatal(HubFault::NoRevision),
            (_, Some("EntryNotFound")) => fatal(Failure::Refused(Fault::NotFound)),
            (401 | 403 | 404, _) if self.token.is_some() => fatal(HubFault::NoModelForToken),
            (401 | 403 | 404, _) => fatal(HubFault::NoModel),
            _ => fatal(cause),
        }
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The target in `Link: <target>; rel="next"`.
fn next_page(response: &Response<Body>) -> Option<&str> {
    let link = header(response, "link")?.split(',').find(|link| link.contains(r#"rel="next""#))?;
    let (_, rest) = link.split_once('<')?;
    let (target, _) = rest.split_once('>')?;
    Some(target)
}

/// The pause that the server asks for by `Retry-After: 20`, or by the Hub's `RateLimit: "api";r=0;t=20`.
fn pause_asked(response: &Response<Body>) -> Option<Duration> {
    let window = || header(response, "ratelimit").filter(|_| response.status() == 429)?.split("t=").nth(1);
    let seconds = header(response, "retry-after").or_else(window)?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds).min(LONGEST_PAUSE))
}
