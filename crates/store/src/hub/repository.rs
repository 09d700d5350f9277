//! One commit of a model: its files and their sizes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use serde::Deserialize;

use super::address::{Address, escaped};
use super::chunks::Chunks;
use super::client::Client;
use super::error::{Failure, HubFault};
use super::settings::Settings;
use crate::boundary::{Boundary, stays_inside};
use crate::limits::HUB_FILES;
use crate::side_files::files_beneath;

/// What the Hub lists at a time.
const PAGE_ENTRIES: usize = 1000;

/// What is in use, by model and revision. So a branch that moves cannot give one run two commits.
static PINNED: Mutex<BTreeMap<(String, String), Weak<Repository>>> = Mutex::new(BTreeMap::new());

pub(super) struct Repository {
    pub client: Client,
    pub commit: String,
    pub files: BTreeMap<String, u64>,
    /// Where huggingface_hub keeps those files of this commit that it has downloaded.
    pub snapshot: PathBuf,
    pub chunks: Chunks,
    files_url: String,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
}

impl Repository {
    pub fn open(address: &Address) -> Result<Arc<Repository>, Failure> {
        let key = (address.model.clone(), address.revision.clone());
        let mut pinned = PINNED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(repository) = pinned.get(&key).and_then(Weak::upgrade) {
            return Ok(repository);
        }
        let repository = Arc::new(Repository::list(address)?);
        pinned.insert(key, Arc::downgrade(&repository));
        Ok(repository)
    }

    fn list(Address { model, revision, .. }: &Address) -> Result<Repository, Failure> {
        let Settings { endpoint, token, cache, is_offline } = Settings::from_environment();
        let client = Client::new(&endpoint, model, token);
        let cache = cache.join(format!("models--{}", model.replace('/', "--")));
        let (commit, files) = if is_offline {
            list_cached(&cache, revision).ok_or(HubFault::NotCached)?
        } else {
            list_online(&client, &format!("{endpoint}/api/models/{model}"), revision)?
        };
        Ok(Repository {
            client,
            files,
            snapshot: cache.join("snapshots").join(&commit),
            chunks: Chunks::default(),
            files_url: format!("{endpoint}/{model}/resolve/{commit}"),
            commit,
        })
    }

    pub fn url(&self, name: &str) -> String {
        name.split('/').fold(self.files_url.clone(), |url, segment| url + "/" + &escaped(segment))
    }
}

type Listing = (String, BTreeMap<String, u64>);

fn list_online(client: &Client, api: &str, revision: &str) -> Result<Listing, Failure> {
    let (Revision { sha }, _) = client.json(&format!("{api}/revision/{}", escaped(revision)))?;
    if sha.is_empty() || !sha.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Err(Failure::Broken("the server named no commit; check HF_ENDPOINT".into()));
    }
    let (mut files, mut page) = (BTreeMap::new(), Some(format!("{api}/tree/{sha}?recursive=true")));
    let mut listed = 0;
    while let Some(url) = page {
        let entries: Vec<Entry>;
        (entries, page) = client.json(&url)?;
        // A short page counts as a full one, so that pages which lead to each other come to an end.
        listed += entries.len().max(PAGE_ENTRIES);
        HUB_FILES.check(listed).map_err(|limit| Failure::Refused(limit.into()))?;
        let usable = entries.into_iter().filter(|entry| entry.r#type == "file" && stays_inside(&entry.path));
        files.extend(usable.map(|entry| (entry.path, entry.size)));
    }
    Ok((sha, files))
}

fn list_cached(cache: &Path, revision: &str) -> Option<Listing> {
    let named = fs::read_to_string(cache.join("refs").join(revision));
    let commit = named.as_deref().unwrap_or(revision).trim().to_owned();
    let snapshot = stays_inside(&commit).then(|| cache.join("snapshots").join(&commit))?;
    let (mut files, boundary) = (files_beneath(&snapshot, |_| false).ok()?, Boundary::of(&snapshot).ok()?);
    files.retain(|_, path| boundary.check(path).is_ok());
    let sizes = files.into_iter().filter_map(|(name, path)| Some((name, fs::metadata(path).ok()?.len())));
    Some((commit, sizes.collect()))
}
