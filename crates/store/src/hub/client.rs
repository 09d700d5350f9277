//! Requests to the Hub: their URLs, the token, and redirects.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::DefaultConnector;
use ureq::{Agent, Body};
use url::Url;

use super::dns::CachedDns;
use super::failure::{Failure, TransportError};
use super::proxy::proxy_for;
use super::retry::{AttemptError, fatal, retry};
use crate::error::{Fault, HubFault};

/// The Hub's rate limits count in windows of five minutes, so no longer pause is ever needed.
const LONGEST_PAUSE: Duration = Duration::from_secs(310);
const TIMEOUT: Duration = Duration::from_secs(60);
const REDIRECTS: usize = 8;
const LISTING_BYTES: u64 = 32 << 20;
const DISCARDED_BYTES: u64 = 64 << 10;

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
        let agent = Agent::with_parts(
            config.build(),
            DefaultConnector::default(),
            CachedDns::<DefaultResolver>::default(),
        );
        Client { agent, endpoint: endpoint.into(), model: model.into(), token }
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

    /// Follows redirects to a success, and returns its URL with the response.
    pub fn get(&self, url: &Url, range: Option<&str>) -> Result<(Url, Response<Body>), AttemptError> {
        match self.follow(url, range, true)? {
            (url, Some(response)) => Ok((url, response)),
            (_, None) => unreachable!("every redirect is followed"),
        }
    }

    /// As [`Client::get`]. Unless it `leaves_hub`, a redirect to another server gives only its URL.
    /// Only the Hub gets the token.
    pub fn follow(
        &self,
        url: &Url,
        range: Option<&str>,
        leaves_hub: bool,
    ) -> Result<(Url, Option<Response<Body>>), AttemptError> {
        let mut url = url.clone();
        for _ in 0..REDIRECTS {
            let is_hub = self.is_hub(&url);
            if !is_hub && !leaves_hub {
                return Ok((url, None));
            }
            let request =
                self.agent.get(url.as_str()).config().proxy(proxy_for(&url).map_err(fatal)?).build();
            let mut request = request.header("accept-encoding", "identity");
            if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", format!("bytes={range}"));
            }
            let mut response = request.call()?;
            if [200, 206].contains(&response.status().as_u16()) {
                return Ok((url, Some(response)));
            }
            // The connection is used again only if the body is read to its end.
            let _ = response.body_mut().with_config().limit(DISCARDED_BYTES).read_to_vec();
            match header(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(location) => url = url.join(location).map_err(|_| fatal(TransportError::NotTheHub))?,
                None => return Err(self.explain(&response, is_hub)),
            }
        }
        Err(fatal(TransportError::TooManyRedirects))
    }

    pub fn is_hub(&self, url: &Url) -> bool {
        self.url([]).is_ok_and(|hub| hub.origin() == url.origin())
    }

    /// The error for a response that is neither a success nor a redirect.
    fn explain(&self, response: &Response<Body>, is_hub: bool) -> AttemptError {
        let status = response.status();
        let reason = header(response, "x-error-message").filter(|_| is_hub).map(|reason| match &self.token {
            Some(token) => reason.replace(token, "***"),
            None => reason.to_owned(),
        });
        let fault = match (status.as_u16(), header(response, "x-error-code")) {
            (408 | 429 | 500.., _) => {
                let cause = TransportError::Status { status, reason };
                return AttemptError::Retryable { cause, pause: pause_asked(response) };
            }
            _ if !is_hub => return fatal(TransportError::Status { status, reason }),
            (_, Some("GatedRepo")) => {
                Fault::Hub(HubFault::Gated { page: format!("{}/{}", self.endpoint, self.model) })
            }
            (_, Some("RevisionNotFound")) => Fault::Hub(HubFault::NoRevision),
            (_, Some("EntryNotFound")) => Fault::NotFound,
            (403, None) if reason.is_some() => Fault::Hub(HubFault::Forbidden),
            (401 | 403 | 404, _) if self.token.is_some() => Fault::Hub(HubFault::NoModelForToken),
            (401 | 403 | 404, _) => Fault::Hub(HubFault::NoModel),
            _ => return fatal(TransportError::Status { status, reason }),
        };
        fatal(Failure::Refused(match reason {
            Some(reason) => Fault::WithReason { fault: fault.into(), reason },
            None => fault,
        }))
    }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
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
