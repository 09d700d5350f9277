//! An object in a bucket, or the prefix that stands for a folder.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, io};

use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use super::client::{client, wait};
use super::upload::upload;
use crate::disk::positioned;
use crate::error::{Fault, Result, failed};
use crate::limits::HUB_FILES;
use crate::paths::{is_in_bucket, stays_inside};

/// The most that S3 copies in one request. A larger object is read and uploaded again.
const COPY_BYTES: u64 = 5 << 30;
/// The variable that gives another limit than [`COPY_BYTES`], for a store that has one, and for tests.
const COPY_VARIABLE: &str = "CKPTFORGE_COPY_BYTES";

#[derive(Clone, Debug)]
pub(crate) struct Object {
    store: Arc<dyn ObjectStore>,
    key: Key,
    pub path: PathBuf,
}

#[derive(Clone, Debug)]
pub(crate) struct ObjectInfo {
    pub size: u64,
    e_tag: Option<String>,
    /// Text that changes with the contents.
    pub stamp: String,
}

impl From<ObjectMeta> for ObjectInfo {
    fn from(meta: ObjectMeta) -> ObjectInfo {
        let version = meta.e_tag.as_ref().map_or(meta.last_modified.to_string(), |tag| tag.replace('"', ""));
        ObjectInfo { size: meta.size, stamp: format!("{} {version}", meta.size), e_tag: meta.e_tag }
    }
}

impl ObjectInfo {
    /// Whether the store can copy the object by itself.
    pub fn can_be_copied(&self) -> bool {
        self.size <= env::var(COPY_VARIABLE).ok().and_then(|bytes| bytes.parse().ok()).unwrap_or(COPY_BYTES)
    }
}

/// Turns the error for an object that is not there into `None`.
fn if_there<T>(outcome: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match outcome {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Object {
    /// Returns `None` for a path that is in no bucket. It makes no request.
    pub fn at(path: &Path) -> Result<Option<Object>> {
        if !is_in_bucket(path) {
            return Ok(None);
        }
        // Windows joins paths with a backslash.
        let text = path.to_string_lossy().replace('\\', "/");
        let (scheme, rest) = text.split_once("://").expect("a scheme");
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let is_name = |character: char| character.is_ascii_alphanumeric() || "-._".contains(character);
        let key = Key::parse(key).ok().filter(|_| !bucket.is_empty() && bucket.chars().all(is_name));
        let key = key.ok_or_else(|| Fault::BucketAddress.at(path))?;
        Ok(Some(Object { store: client(&format!("{scheme}://{bucket}"), path)?, key, path: path.into() }))
    }

    /// The object `name` beneath this prefix.
    pub fn join(&self, name: &str) -> Result<Object> {
        Ok(Object::at(&self.path.join(name))?.expect("the same scheme"))
    }

    pub fn is_whole_bucket(&self) -> bool {
        self.key.as_ref().is_empty()
    }

    /// Returns `None` if there is no such object.
    pub fn info(&self) -> Result<Option<ObjectInfo>> {
        if self.is_whole_bucket() {
            return Ok(None);
        }
        Ok(wait("read", &self.path, async { if_there(self.store.head(&self.key).await) })?.map(Into::into))
    }

    /// The objects beneath this prefix, at any depth, by their relative names.
    pub fn list(&self) -> Result<BTreeMap<String, ObjectInfo>> {
        let listing = self.store.list(Some(&self.key)).take(HUB_FILES.most as usize + 1).try_collect();
        let objects: Vec<ObjectMeta> = wait("list", &self.path, listing)?;
        HUB_FILES.check(objects.len()).map_err(|limit| Fault::from(limit).at(&self.path))?;
        let named = |meta: ObjectMeta| {
            let name =
                meta.location.as_ref().strip_prefix(self.key.as_ref())?.trim_start_matches('/').to_owned();
            stays_inside(&name).then(|| (name, ObjectInfo::from(meta)))
        };
        let mut listed: BTreeMap<_, _> = objects.into_iter().filter_map(named).collect();
        // Consoles and mounts stand for a folder by an empty object of its name.
        let folders: Vec<String> = listed
            .keys()
            .flat_map(|name| name.match_indices('/').map(|(at, _)| name[..at].to_owned()))
            .collect();
        for folder in folders {
            listed.remove(&folder);
        }
        Ok(listed)
    }

    /// Fills `out` from `offset`. Fails if the object is no longer the one that `info` describes.
    pub fn read(&self, info: &ObjectInfo, offset: u64, out: &mut [u8]) -> Result<()> {
        let range = Some((offset..offset + out.len() as u64).into());
        let options = GetOptions { range, if_match: info.e_tag.clone(), ..GetOptions::default() };
        let bytes =
            wait("read", &self.path, async { self.store.get_opts(&self.key, options).await?.bytes().await })?;
        if bytes.len() != out.len() {
            return Err(failed("read", &self.path)(io::ErrorKind::UnexpectedEof.into()));
        }
        out.copy_from_slice(&bytes);
        Ok(())
    }

    /// All of a small object, if it is there.
    pub fn get(&self) -> Result<Option<Vec<u8>>> {
        let request = async { if_there(async { self.store.get(&self.key).await?.bytes().await }.await) };
        Ok(wait("read", &self.path, request)?.map(Vec::from))
    }

    pub fn put(&self, bytes: Vec<u8>) -> Result<()> {
        wait("write", &self.path, self.store.put(&self.key, bytes.into())).map(drop)
    }

    pub fn upload(&self, file: &File) -> Result<()> {
        let unreadable = || failed("read the local copy of", &self.path);
        let size = file.metadata().map_err(unreadable())?.len();
        upload(&*self.store, &self.key, &self.path, size, |offset, out| {
            positioned::read(file, offset, out).map_err(unreadable())
        })
    }

    /// `to` must be in the same bucket.
    pub fn copy(&self, info: &ObjectInfo, to: &Object) -> Result<()> {
        if info.can_be_copied() {
            return wait("write", &to.path, self.store.copy(&self.key, &to.key));
        }
        upload(&*self.store, &to.key, &to.path, info.size, |offset, out| self.read(info, offset, out))
    }

    /// Succeeds too if the object is not there.
    pub fn remove(&self) -> Result<()> {
        wait("remove", &self.path, async { if_there(self.store.delete(&self.key).await) }).map(drop)
    }
}
