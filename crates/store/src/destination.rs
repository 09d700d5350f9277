//! Where output goes, and whether it may go there.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::document;
use crate::error::{Fault, Result, failed};
use crate::location::is_on_hub;
use crate::naming::EXTENSION;
use crate::side_files::files_beneath;
use crate::staging::{PARTIAL_SUFFIX, was_committing};

/// A file or folder that may be written. Making one changes nothing on disk.
#[derive(Debug)]
pub struct Destination {
    /// Absolute, with links resolved.
    pub(crate) path: PathBuf,
    /// For a single file, its name without the extension.
    stem: Option<String>,
    force: bool,
    /// The files that ckptforge wrote in the folder that is there now.
    ours: BTreeSet<String>,
    inputs: Vec<PathBuf>,
}

impl Destination {
    /// Checks `path` against what is there, and against the files and folders in `inputs`.
    pub fn new(path: &Path, force: bool, ours: BTreeSet<String>, inputs: &[PathBuf]) -> Result<Destination> {
        let destination = Destination::unchecked(path, force, ours, inputs)?;
        if !was_committing(&destination.partial()) {
            destination.check_is_free()?;
        }
        Ok(destination)
    }

    /// As [`new`](Self::new), but what is at `path` now is looked at only by a run that writes.
    pub fn unchecked(
        path: &Path,
        force: bool,
        ours: BTreeSet<String>,
        inputs: &[PathBuf],
    ) -> Result<Destination> {
        if is_on_hub(path) {
            return Err(Fault::Unsuitable(
                "ckptforge only reads from the Hub; write a folder, and upload that",
            )
            .at(path));
        }
        let is_single_file = path.to_string_lossy().ends_with(EXTENSION);
        // A link to a file is replaced itself: its target may be a blob that other models share.
        let resolved = if is_single_file { resolve_parent(path)? } else { resolve(path)? };
        let name = resolved
            .file_name()
            .ok_or_else(|| Fault::Unsuitable("cannot be a DST").at(path))?
            .to_string_lossy();
        let stem = name.strip_suffix(EXTENSION).filter(|_| is_single_file).map(str::to_owned);
        let inputs = inputs.iter().filter(|input| !is_on_hub(input));
        let inputs =
            inputs.flat_map(|input| [resolve(input), resolve_parent(input)]).collect::<Result<_>>()?;
        let destination = Destination { path: resolved, stem, force, ours, inputs };

        destination.check_spares_inputs(&destination.path)?;
        destination.check_spares_inputs(&destination.partial())?;
        if let Some(folder) =
            destination.inputs.iter().find(|input| is_single_file && destination.path.parent() == Some(input))
        {
            // A second weights file would change what that folder means as a source.
            return Err(Fault::OverlapsInput(folder.clone()).at(path));
        }
        Ok(destination)
    }

    /// Absolute, with links resolved.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_forced(&self) -> bool {
        self.force
    }

    /// For a single file, its name without `.safetensors`; `None` for a folder.
    pub fn file_stem(&self) -> Option<&str> {
        self.stem.as_deref()
    }

    pub(crate) fn partial(&self) -> PathBuf {
        let mut path = self.path.clone().into_os_string();
        path.push(PARTIAL_SUFFIX);
        path.into()
    }

    /// What the output file `name` is called on disk: a stem that is not UTF-8 gets its own bytes back.
    pub(crate) fn name_on_disk(&self, name: &str) -> OsString {
        let stem = self.stem.as_ref().filter(|stem| stem.contains(char::REPLACEMENT_CHARACTER));
        match stem.and_then(|stem| name.strip_prefix(stem)).zip(self.path.file_stem()) {
            Some((rest, stem)) => [stem, rest.as_ref()].into_iter().collect(),
            None => name.into(),
        }
    }

    /// Whether the file `name` has to be written beside a single file, to hold `text` as JSON.
    pub fn needs_beside(&self, name: &str, text: &str) -> Result<bool> {
        let path = self.path.with_file_name(self.name_on_disk(name));
        if fs::symlink_metadata(&path).is_err() {
            return Ok(true);
        }
        let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).ok();
        if path.is_file() && document::read_text(&path).is_ok_and(|there| parse(&there) == parse(text)) {
            return Ok(false);
        }
        self.check_spares_inputs(&path)?;
        if self.force && !path.is_dir() { Ok(true) } else { Err(Fault::Exists.at(&path)) }
    }

    fn check_spares_inputs(&self, path: &Path) -> Result<()> {
        match self.inputs.iter().find(|input| input.starts_with(path)) {
            Some(input) => Err(Fault::OverlapsInput(input.clone()).at(path)),
            None => Ok(()),
        }
    }

    /// Nothing is there, or only what we may replace.
    pub fn check_is_free(&self) -> Result<()> {
        let Ok(there) = fs::symlink_metadata(&self.path) else { return Ok(()) };
        let fault = match (self.stem.is_some(), there.is_dir()) {
            (true, true) => Fault::Unsuitable("is a folder, but its name asks for a single file"),
            (false, false) => {
                Fault::Unsuitable("is a file; a DST is a folder unless it ends in .safetensors")
            }
            (true, false) if self.force => return Ok(()),
            (true, false) => Fault::Exists,
            (false, true) => return self.check_folder_is_free(&there),
        };
        Err(fault.at(&self.path))
    }

    fn check_folder_is_free(&self, there: &fs::Metadata) -> Result<()> {
        let is_empty = fs::read_dir(&self.path).map_err(failed("list", &self.path))?.next().is_none();
        if !is_empty && !self.force {
            return Err(Fault::Exists.at(&self.path));
        }
        let foreign: Vec<String> = files_beneath(&self.path, |_| false)?
            .into_keys()
            .filter(|name| !self.ours.contains(name))
            .collect();
        if !foreign.is_empty() {
            return Err(Fault::ForeignFiles(foreign).at(&self.path));
        }
        if is_mount_point(&self.path, there) || fs::canonicalize(".").is_ok_and(|here| here == self.path) {
            let why = "a mount point or the current folder cannot be replaced in one step; name a new folder inside it";
            return Err(Fault::Unsuitable(why).at(&self.path));
        }
        Ok(())
    }
}

/// Checks that a small file may be written at `path`, which is none of `inputs`.
pub fn check_replaceable(path: &Path, force: bool, inputs: &[PathBuf]) -> Result<()> {
    let resolved = resolve(path)?;
    match inputs.iter().find(|input| resolve(input).is_ok_and(|input| input == resolved)) {
        Some(input) if path.exists() => Err(Fault::OverlapsInput(input.clone()).at(path)),
        _ if path.exists() && !force => Err(Fault::Exists.at(path)),
        _ => Ok(()),
    }
}

#[cfg(unix)]
fn is_mount_point(path: &Path, metadata: &fs::Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    path.parent()
        .and_then(|parent| fs::metadata(parent).ok())
        .is_some_and(|parent| parent.dev() != metadata.dev())
}

#[cfg(not(unix))]
fn is_mount_point(_: &Path, _: &fs::Metadata) -> bool {
    false
}

/// The absolute form of `path`, with links resolved as far as it exists.
fn resolve(path: &Path) -> Result<PathBuf> {
    let absolute =
        std::path::absolute(path).map_err(|_| Fault::Unsuitable("is not a usable path").at(path))?;
    let mut resolved = PathBuf::new();
    for part in absolute.components() {
        if part == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
            resolved = fs::canonicalize(&resolved).unwrap_or(resolved);
        }
    }
    Ok(resolved)
}

/// As [`resolve`], but a link at the very end stays a link.
fn resolve_parent(path: &Path) -> Result<PathBuf> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => Ok(resolve(&Path::new(".").join(parent))?.join(name)),
        _ => resolve(path),
    }
}
