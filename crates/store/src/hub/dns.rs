//! Remembers where a host is.
//!
//! ureq looks the host up for every request, even one on a kept connection. A model takes hundreds of requests a
//! second, a name server drops some of so many, and each dropped one costs a wait of five seconds.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use ureq::config::Config;
use ureq::http::Uri;
use ureq::http::uri::{Authority, Scheme};
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;

/// Less than the time that retries take, so that a host which has moved is found before a run gives up.
const LIFETIME: Duration = Duration::from_secs(20);

type Origin = (Option<Scheme>, Option<Authority>);

#[derive(Debug, Default)]
pub(super) struct CachedDns<R> {
    inner: R,
    known: Mutex<HashMap<Origin, (Instant, ResolvedSocketAddrs)>>,
}

impl<R: Resolver> Resolver for CachedDns<R> {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let origin = (uri.scheme().cloned(), uri.authority().cloned());
        // Whoever asks holds the lock, so that others wait rather than ask again.
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, addresses)) = known.get(&origin).filter(|(since, _)| since.elapsed() < LIFETIME) {
            return Ok(addresses.clone());
        }
        let addresses = self.inner.resolve(uri, config, timeout)?;
        known.insert(origin, (Instant::now(), addresses.clone()));
        Ok(addresses)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU16;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    /// Answers each lookup with the next port.
    #[derive(Debug, Default)]
    struct Counter(AtomicU16);

    impl Resolver for Counter {
        fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
            let mut addresses = self.empty();
            addresses.push(([127, 0, 0, 1], self.0.fetch_add(1, Relaxed)).into());
            Ok(addresses)
        }
    }

    #[test]
    fn an_origin_is_looked_up_once_in_a_lifetime() {
        let dns = CachedDns::<Counter>::default();
        let port = |uri| {
            dns.resolve(&Uri::from_static(uri), &Config::default(), NextTimeout::default()).unwrap()[0].port()
        };
        let uris = ["https://hub/a", "https://cdn/a", "https://hub/b", "http://hub/a", "https://cdn/b"];
        assert_eq!(uris.map(port), [0, 1, 0, 2, 1]);
        dns.known.lock().unwrap().values_mut().for_each(|(since, _)| *since -= LIFETIME);
        assert_eq!(uris.map(port), [3, 4, 3, 5, 4]);
    }
}
