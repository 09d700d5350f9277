//! One commit of a model: its files and their sizes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use serde::Deserialize;
use url::Url;

use super::address::Address;
use super::client::Client;
use super::failure::{Failure, TransportError};
use super::resolver::{Connection, Resolver};
use super::settings::Settings;
use crate::boundary::Boundary;
use crate::disk::files_beneath;
use crate::error::HubFault;
use crate::limits::HUB_FILES;
use crate::paths::stays_inside;

/// How many entries the Hub lists on one page.
const PAGE_ENTRIES: usize = 1000;

/// The repositories in use, by kind, name and revision. Sharing them keeps a run on one commit if its branch moves.
static PINNED: Mutex<BTreeMap<[String; 3], Weak<Repository>>> = Mutex::new(BTreeMap::new());

pub(super) struct Repository {
    pub connection: Connection,
    commit: String,
    pub files: BTreeMap<String, File>,
    /// Where huggingface_hub keeps those files of this commit that it has downloaded.
    pub snapshot: PathBuf,
    /// The repository's path on the Hub's site, such as `org/model` or `datasets/org/name`.
    page: String,
}

pub(super) struct File {
    /// The hash of its contents. A commit that leaves the file alone leaves this alone too.
    pub oid: String,
    pub resolver: Resolver,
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
    oid: Option<String>,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: Option<String>,
}

impl Repository {
    pub fn open(address: &Address) -> Result<Arc<Repository>, Failure> {
        let key = [&address.kind, &address.model, &address.revision].map(String::clone);
        let mut pinned = PINNED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(repository) = pinned.get(&key).and_then(Weak::upgrade) {
            return Ok(repository);
        }
        let repository = Arc::new(Repository::list(address)?);
        pinned.insert(key, Arc::downgrade(&repository));
        Ok(repository)
    }

    fn list(Address { kind, model, revision, .. }: &Address) -> Result<Repository, Failure> {
        let Settings { endpoint, token, cache, is_offline } = Settings::from_environment();
        let page = if kind == "models" { model.clone() } else { format!("{kind}/{model}") };
        let client = Client::new(&endpoint, &page, token);
        let cache = cache.join(format!("{kind}--{}", model.replace('/', "--")));
        let Listing { commit, files } = if is_offline {
            list_cached(&cache, revision).ok_or(HubFault::NotCached)?
        } else {
            list_online(&client, kind, model, revision)?
        };
        Ok(Repository {
            connection: Connection { client, kept_bytes: 0.into() },
            files,
            snapshot: cache.join("snapshots").join(&commit),
            page,
            commit,
        })
    }

    /// The URL of the file `name` at this commit.
    pub fn url(&self, name: &str) -> Result<Url, Failure> {
        self.connection
            .client
            .url(self.page.split('/').chain(["resolve", &self.commit]).chain(name.split('/')))
    }
}

struct Listing {
    commit: String,
    /// By their paths in the repository.
    files: BTreeMap<String, File>,
}

fn list_online(client: &Client, kind: &str, model: &str, revision: &str) -> Result<Listing, Failure> {
    let api = |route: &str, name: &str| {
        client.url(["api", kind].into_iter().chain(model.split('/')).chain([route, name]))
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
        for Entry { path, size, oid, lfs, .. } in usable {
            // This is the hash that the cache names a blob by. A mirror that lists none leaves only the commit.
            let oid = lfs.and_then(|lfs| lfs.oid).or(oid).unwrap_or_else(|| sha.clone());
            files.insert(path, File { oid, resolver: Resolver::new(size) });
        }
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
    let file = |(name, path): (String, PathBuf)| {
        let blob = fs::read_link(&path).ok().and_then(|blob| Some(blob.file_name()?.to_str()?.to_owned()));
        let resolver = Resolver::new(fs::metadata(path).ok()?.len());
        Some((name, File { oid: blob.unwrap_or_else(|| commit.clone()), resolver }))
    };
    let files = files.into_iter().filter_map(file).collect();
    Some(Listing { commit, files })
}
