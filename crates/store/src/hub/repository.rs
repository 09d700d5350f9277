//! One commit of a model: its files and their sizes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use serde::Deserialize;
use url::Url;

use super::address::Address;
use super::chunks::Chunks;
use super::client::Client;
use super::failure::{Failure, TransportError};
use super::settings::Settings;
use crate::boundary::Boundary;
use crate::disk::files_beneath;
use crate::error::HubFault;
use crate::limits::HUB_FILES;
use crate::paths::stays_inside;

/// How many entries the Hub lists on one page.
const PAGE_ENTRIES: usize = 1000;

/// The repositories in use, by model and revision. Sharing them keeps a run on one commit if its branch moves.
static PINNED: Mutex<BTreeMap<(String, String), Weak<Repository>>> = Mutex::new(BTreeMap::new());

pub(super) struct Repository {
    pub client: Client,
    pub commit: String,
    pub files: BTreeMap<String, u64>,
    /// Where huggingface_hub keeps those files of this commit that it has downloaded.
    pub snapshot: PathBuf,
    pub chunks: Chunks,
    model: String,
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
        let Listing { commit, files } = if is_offline {
            list_cached(&cache, revision).ok_or(HubFault::NotCached)?
        } else {
            list_online(&client, model, revision)?
        };
        Ok(Repository {
            client,
            files,
            snapshot: cache.join("snapshots").join(&commit),
            chunks: Chunks::default(),
            model: model.clone(),
            commit,
        })
    }

    /// The URL of the file `name` at this commit.
    pub fn url(&self, name: &str) -> Result<Url, Failure> {
        self.client.url(self.model.split('/').chain(["resolve", &self.commit]).chain(name.split('/')))
    }
}

struct Listing {
    commit: String,
    /// The size of each file, by its path in the repository.
    files: BTreeMap<String, u64>,
}

fn list_online(client: &Client, model: &str, revision: &str) -> Result<Listing, Failure> {
    let api = |route: &str, name: &str| {
        client.url(["api", "models"].into_iter().chain(model.split('/')).chain([route, name]))
    };
    let Revision { sha } = client.json(&api("revision", revision)?)?.body;
    if sha.is_empty() || !sha.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Err(TransportError::NoCommit.into());
    }
    let mut first = api("tree", &sha)?;
    first.set_query(Some("recursive=true"));

    let mut files = BTreeMap::new();
    let mut listed = 0;
    let mut next = Some(first);
    while let Some(url) = next {
        let page = client.json::<Vec<Entry>>(&url)?;
        next = page.next;
        // A short page counts as a full one, so that pages which link to each other come to an end.
        listed += page.body.len().max(PAGE_ENTRIES);
        HUB_FILES.check(listed).map_err(|limit| Failure::Refused(limit.into()))?;
        let usable =
            page.body.into_iter().filter(|entry| entry.r#type == "file" && stays_inside(&entry.path));
        files.extend(usable.map(|entry| (entry.path, entry.size)));
    }
    Ok(Listing { commit: sha, files })
}

fn list_cached(cache: &Path, revision: &str) -> Option<Listing> {
    let named = fs::read_to_string(cache.join("refs").join(revision));
    let commit = named.as_deref().unwrap_or(revision).trim().to_owned();
    let snapshot = stays_inside(&commit).then(|| cache.join("snapshots").join(&commit))?;
    let boundary = Boundary::of(&snapshot).ok()?;
    let mut files = files_beneath(&snapshot, |_| false).ok()?;
    files.retain(|_, path| boundary.check(path).is_ok());
    let sizes = files.into_iter().filter_map(|(name, path)| Some((name, fs::metadata(path).ok()?.len())));
    Some(Listing { commit, files: sizes.collect() })
}
