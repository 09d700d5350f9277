//! The clients of buckets, and how the threads of a conversion wait for their requests.

use std::collections::BTreeMap;
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{env, io};

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{ClientConfigKey, ObjectStore};
use regex::Regex;
use tokio::runtime::Runtime;

use crate::error::{Error, Fault, Result, changed, failed};
use crate::process;

/// The crate's default of 30 s is too short for a store to copy 5 GiB.
const TIMEOUT: &str = "10m";
const ANNOUNCED_WAIT: Duration = Duration::from_secs(20);

static RUNTIME: LazyLock<io::Result<Runtime>> =
    LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build());

/// The client of the bucket at `url`, such as `s3://name`. It is made once, so that its connections are kept.
pub(super) fn client(url: &str, path: &Path) -> Result<Arc<dyn ObjectStore>> {
    static CLIENTS: Mutex<BTreeMap<String, Arc<dyn ObjectStore>>> = Mutex::new(BTreeMap::new());
    let mut clients = CLIENTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(client) = clients.get(url) {
        return Ok(client.clone());
    }
    // This fails only if the process has chosen a provider already, which then serves as well.
    #[allow(
        deprecated,
        reason = "ring lacks only post-quantum key exchange, and builds far faster than aws-lc"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let timeout = |variable| env::var(variable).unwrap_or(TIMEOUT.into());
    let client: object_store::Result<Arc<dyn ObjectStore>> = if url.starts_with("s3:") {
        let key = AmazonS3ConfigKey::Client(ClientConfigKey::Timeout);
        let builder = AmazonS3Builder::from_env().with_url(url).with_config(key, timeout("AWS_TIMEOUT"));
        builder.build().map(|client| Arc::new(client) as _)
    } else {
        let key = GoogleConfigKey::Client(ClientConfigKey::Timeout);
        let builder =
            GoogleCloudStorageBuilder::from_env().with_url(url).with_config(key, timeout("GOOGLE_TIMEOUT"));
        builder.build().map(|client| Arc::new(client) as _)
    };
    let client = client.map_err(|error| Fault::BucketSettings(describe(&error)).at(path))?;
    Ok(clients.entry(url.into()).or_insert(client).clone())
}

/// Runs `request`, which is to `action` the object at `path`. Ctrl-C ends the wait.
pub(super) fn wait<T>(
    action: &'static str,
    path: &Path,
    request: impl Future<Output = object_store::Result<T>>,
) -> Result<T> {
    let start = Instant::now();
    runtime(action, path)?.block_on(async {
        let mut request = pin!(request);
        while !process::is_cancelled() {
            if let Ok(outcome) = tokio::time::timeout(process::POLL, &mut request).await {
                return outcome.map_err(|error| explain(action, path, &error));
            }
            if start.elapsed() > ANNOUNCED_WAIT {
                let seconds = start.elapsed().as_secs();
                process::announce(&format!(
                    "the store has taken {seconds} s so far to {action} {}",
                    path.display()
                ));
            }
        }
        Err(Error::Interrupted)
    })
}

pub(super) fn runtime(action: &'static str, path: &Path) -> Result<&'static Runtime> {
    RUNTIME.as_ref().map_err(|error| failed(action, path)(io::Error::other(error)))
}

fn explain(action: &'static str, path: &Path, error: &object_store::Error) -> Error {
    let mut cause = describe(error);
    if matches!(error, object_store::Error::Precondition { .. }) {
        return changed(path);
    }
    if cause.contains("builder error") {
        cause += "; for an endpoint with http://, set AWS_ALLOW_HTTP=true";
    }
    failed(action, path)(io::Error::other(cause))
}

/// The error's text with no secret in it. A store's answer may repeat the request with its token, so only the code and
/// the message of an answer are kept.
fn describe(error: &object_store::Error) -> String {
    static ANSWER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?s)(?:<\?xml.*?)?<Error>.*?<Code>(.*?)</Code>(?:.*?<Message>(.*?)</Message>)?.*")
            .expect("a valid regex")
    });
    let mut text = ANSWER.replace(&error.to_string(), "$1: $2").into_owned();
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        let is_secret = (name.starts_with("AWS_") || name.starts_with("GOOGLE_"))
            && ["SECRET", "TOKEN", "KEY"].iter().any(|word| name.contains(word));
        if is_secret && value.len() > 3 {
            text = text.replace(&*value.to_string_lossy(), "***");
        }
    }
    text
}
