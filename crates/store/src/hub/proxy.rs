//! Which proxy a request goes through. ureq's own choice prefers `all_proxy`, and huggingface_hub's does not.

use ureq::Proxy;
use ureq::http::Uri;
use url::Url;

use super::failure::TransportError;
use super::settings::variable;

pub(super) fn proxy_for(url: &Url) -> Result<Option<Proxy>, TransportError> {
    let in_either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
    let address = in_either_case(&format!("{}_proxy", url.scheme())).or_else(|| in_either_case("all_proxy"));
    let Some(address) = address else { return Ok(None) };
    let proxy = Proxy::new(&address).map_err(|_| TransportError::InvalidProxy)?;

    // Only a built proxy takes exceptions. As in curl, an entry stands for its subdomains too.
    let mut exceptions = Proxy::builder(proxy.protocol());
    for entry in in_either_case("no_proxy").unwrap_or_default().split(',').map(str::trim) {
        let host = entry.trim_start_matches('.');
        if !host.is_empty() {
            exceptions = exceptions.no_proxy(host).no_proxy(&format!(".{host}"));
        }
    }
    let uri: Uri = url.as_str().parse().map_err(|_| TransportError::InvalidRequest)?;
    let is_excepted = exceptions.build().is_ok_and(|exceptions| exceptions.is_no_proxy(&uri));
    Ok(Some(proxy).filter(|_| !is_excepted))
}
