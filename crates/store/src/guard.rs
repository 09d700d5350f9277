//! The check that every path passes before it is written.
//!
//! Only a [`Guard`] can make a [`SmallFile`], and a `Destination` asks its own guard, so no write skips it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::bucket::Object;
use crate::error::{Fault, Result, failed};
use crate::naming::{DCP_METADATA, is_index, is_torch_index, weights_stem};
use crate::partial::PARTIAL_SUFFIX;
use crate::paths::{is_in_bucket, is_on_hub, resolve, resolve_parent, scheme};
use crate::side_files::model_files;

/// How much of an existing file is read to tell its kind.
const SIGNATURE_BYTES: u64 = 16 << 10;

/// A kind of file that each run writes anew, such as a JUnit report.
#[derive(Clone, Copy, Debug)]
pub struct FileKind {
    /// For messages, with its article: "a JUnit report".
    pub name: &'static str,
    /// Whether a file that begins with this text is of this kind.
    pub matches: fn(&str) -> bool,
}

/// The paths that a command must leave alone.
#[derive(Debug, Default)]
pub struct Guard {
    /// Absolute. An input that is a link is here twice: as the link and as its target.
    inputs: Vec<PathBuf>,
    /// Listed on first use, since it takes a walk through every input folder.
    files: OnceLock<HashMap<FileId, InputEntry>>,
}

#[derive(Debug)]
struct InputEntry {
    path: PathBuf,
    /// False for a file that merely lies in an input folder.
    is_named: bool,
}

impl Guard {
    /// Protects each of `inputs`: a document, or a checkpoint in any form together with its side files.
    pub fn new(inputs: &[PathBuf]) -> Guard {
        let mut guard = Guard::default();
        for input in inputs.iter().filter(|input| !is_on_hub(input)) {
            guard.inputs.extend(both_forms(input));
        }
        guard.inputs.dedup();
        guard
    }

    /// Checks a file that the user named. An existing file is replaced only with `force`.
    pub fn file(&self, path: &Path, force: bool) -> Result<SmallFile> {
        self.check_is_no_input(path, false)?;
        SmallFile::new(path, if force { WriteMode::Replace } else { WriteMode::Create })
    }

    /// Checks a file that each run writes anew. It replaces only an empty file, or one of the same `kind`.
    pub fn report(&self, path: &Path, kind: FileKind) -> Result<SmallFile> {
        let is_report = read_start(path).is_some_and(|start| (kind.matches)(&start));
        self.check_is_no_input(path, is_report)?;
        SmallFile::new(path, WriteMode::Refresh(kind))
    }

    /// Checks a file that is added to rather than replaced, such as a CI job's summary.
    pub fn log(&self, path: &Path) -> Result<SmallFile> {
        self.check_is_no_input(path, false)?;
        SmallFile::new(path, WriteMode::Append)
    }

    /// Checks a file whose name only ckptforge uses, such as a batch's receipt. It needs no `force`.
    pub fn private_file(&self, path: &Path) -> Result<SmallFile> {
        if !is_in_bucket(path) {
            self.check_is_no_input(path, false)?;
        }
        // Not `SmallFile::new`, which would write to a pipe or a device that has taken this name.
        Ok(SmallFile { path: path.to_owned(), mode: WriteMode::Replace })
    }

    /// Files are compared by identity, which also finds links and hard links to an input.
    fn check_is_no_input(&self, path: &Path, is_report: bool) -> Result<()> {
        check_is_local(path)?;
        if path.is_dir() || path.file_name().is_none() {
            return Err(Fault::IsAFolder.at(path));
        }
        let Some(id) = file_id(path) else { return Ok(()) };
        match self.files.get_or_init(|| list_files(&self.inputs)).get(&id) {
            // A report that an earlier run left in a model's folder is not a part of that model.
            Some(input) if is_report && !input.is_named => Ok(()),
            Some(input) => Err(Fault::OverlapsInput(input.path.clone()).at(path)),
            None => Ok(()),
        }
    }

    /// The absolute paths of the inputs.
    pub fn inputs(&self) -> impl Iterator<Item = &Path> {
        self.inputs.iter().map(PathBuf::as_path)
    }
}

/// Refuses `s3://bucket/key` and the like, which the system would take for a local path.
pub(crate) fn check_is_local(path: &Path) -> Result<()> {
    match scheme(path) {
        Some(_) if is_on_hub(path) => Err(Fault::HubIsReadOnly.at(path)),
        Some(scheme) => Err(Fault::UnwritableScheme(scheme).at(path)),
        None => Ok(()),
    }
}

/// `path` made absolute, with and without following a link at its end.
fn both_forms(path: &Path) -> impl Iterator<Item = PathBuf> {
    [resolve(path), resolve_parent(path)].into_iter().flatten()
}

/// The `X_map.json` that belongs to the single weights file `X.safetensors`.
fn map_beside(weights: &Path) -> Option<PathBuf> {
    let name = weights.file_name()?.to_string_lossy();
    weights_stem(&name)?;
    let mut map = weights.file_stem()?.to_owned();
    map.push("_map.json");
    Some(weights.with_file_name(map))
}

/// Every existing file that is read, or may be read, when `inputs` are opened.
fn list_files(inputs: &[PathBuf]) -> HashMap<FileId, InputEntry> {
    let mut folders = Vec::new();
    let mut named = Vec::new();
    for input in inputs {
        let name = input.file_name().unwrap_or_default().to_string_lossy();
        if input.is_dir() {
            folders.push(input.as_path());
            // A folder's listing leaves out hidden files.
            named.push(input.join(DCP_METADATA));
        } else if is_index(&name) || is_torch_index(&name) || name == DCP_METADATA {
            folders.extend(input.parent());
        }
        named.push(input.clone());
        named.extend(map_beside(input));
    }
    folders.sort();
    folders.dedup();
    let found = folders.into_iter().flat_map(|folder| model_files(folder).unwrap_or_default().into_values());
    let found = found.map(|path| InputEntry { path, is_named: false });
    // Named files come last, so that they win where a file is both named and found.
    let entries = found.chain(named.into_iter().map(|path| InputEntry { path, is_named: true }));
    entries.filter_map(|entry| Some((file_id(&entry.path)?, entry))).collect()
}

/// The device and the inode.
#[cfg(unix)]
type FileId = (u64, u64);

#[cfg(unix)]
fn file_id(path: &Path) -> Option<FileId> {
    use std::os::unix::fs::MetadataExt;
    let metadata = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    Some((metadata.dev(), metadata.ino()))
}

/// The real path. A hard link goes unnoticed, but replacing one leaves the input's own name intact.
#[cfg(not(unix))]
type FileId = PathBuf;

#[cfg(not(unix))]
fn file_id(path: &Path) -> Option<FileId> {
    fs::canonicalize(path).ok().filter(|path| path.is_file())
}

/// Whether `path` is a device, a pipe or an open descriptor. A rename must never replace one of those.
fn is_stream(path: &Path) -> bool {
    let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd"].iter().any(|name| path.starts_with(name));
    is_descriptor || fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

/// The start of the text of a regular file.
fn read_start(path: &Path) -> Option<String> {
    if is_stream(path) {
        return None;
    }
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(SIGNATURE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// A path for a report, a map or the like, which a [`Guard`] has checked. Nothing is on disk until `write`.
#[derive(Debug)]
pub struct SmallFile {
    path: PathBuf,
    mode: WriteMode,
}

/// What happens to a file that is already at the path.
#[derive(Clone, Copy, Debug)]
enum WriteMode {
    /// It is an error.
    Create,
    /// It is replaced if it is empty or of this kind, and otherwise it is an error.
    Refresh(FileKind),
    Replace,
    Append,
}

impl SmallFile {
    fn new(path: &Path, mode: WriteMode) -> Result<SmallFile> {
        let mode = if is_stream(path) { WriteMode::Append } else { mode };
        let file = SmallFile { path: path.to_owned(), mode };
        file.check_is_free()?;
        Ok(file)
    }

    fn check_is_free(&self) -> Result<()> {
        let is_stale = |kind: FileKind| {
            read_start(&self.path).is_some_and(|start| start.is_empty() || (kind.matches)(&start))
        };
        match self.mode {
            _ if !self.path.exists() => Ok(()),
            WriteMode::Create => Err(Fault::Exists.at(&self.path)),
            WriteMode::Refresh(kind) if !is_stale(kind) => Err(Fault::OtherKind(kind.name).at(&self.path)),
            _ => Ok(()),
        }
    }

    /// Adds `text` to a log or a stream. Any other file is replaced in one step, so it is never half written.
    pub fn write(&self, text: &str) -> Result<()> {
        if let Some(object) = Object::at(&self.path)? {
            return object.put(text.into());
        }
        // Hours may have passed since the guard's check, and the command's own output may be here now.
        self.check_is_free()?;
        let written = match self.mode {
            WriteMode::Append => self.append(text),
            _ => self.replace(text),
        };
        written.map_err(failed("write", &self.path))
    }

    fn append(&self, text: &str) -> io::Result<()> {
        File::options().append(true).create(true).open(&self.path)?.write_all(text.as_bytes())
    }

    fn replace(&self, text: &str) -> io::Result<()> {
        if let Some(folder) = self.path.parent() {
            fs::create_dir_all(folder)?;
        }
        let draft =
            self.path.with_file_name(format!(".ckptforge-{:016x}{PARTIAL_SUFFIX}", fastrand::u64(..)));
        let written = File::create_new(&draft)?.write_all(text.as_bytes());
        // The rename replaces a link at the path, where a write would follow it.
        let renamed = written.and_then(|()| fs::rename(&draft, &self.path));
        if renamed.is_err() {
            // The first error is the one to report.
            let _ = fs::remove_file(&draft);
        }
        renamed
    }
}
