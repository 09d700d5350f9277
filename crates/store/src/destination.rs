//! Where output goes, and whether it may go there.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use crate::bucket::Object;
use crate::bystanders::{is_bystander, is_litter};
use crate::document;
use crate::error::{Fault, Result, failed};
use crate::gguf::splits::{first_splits_of, is_split_of, splits_of};
use crate::guard::{Guard, check_is_local};
use crate::location::{exists, file_size, files_beneath};
use crate::naming::{gguf_stem, output_stem};
use crate::partial::{self, COMMIT, MOVING, RECORDS, was_committing};
use crate::paths::{is_in_bucket, resolve, resolve_parent};

/// The suffixes of containers that ckptforge does not write. A folder with such a name would mislead.
const OTHER_CONTAINERS: [&str; 9] =
    [".onnx", ".pt", ".pth", ".pt.tar", ".pth.tar", ".bin", ".ckpt", ".npz", ".h5"];

/// A checkpoint's file or folder that may be written. Making one changes nothing on disk.
#[derive(Debug)]
pub struct Destination {
    /// Absolute, with links resolved.
    pub(crate) path: PathBuf,
    /// `DST.partial`.
    pub(crate) partial: PathBuf,
    /// For a single file, its name without the extension.
    stem: Option<String>,
    force: bool,
    /// The files that ckptforge wrote in the folder that is there now.
    pub(crate) ours: BTreeSet<String>,
    guard: Guard,
}

impl Destination {
    /// Checks `path` against what is there, and against the files and folders in `inputs`.
    pub fn new(path: &Path, force: bool, ours: BTreeSet<String>, inputs: &[PathBuf]) -> Result<Destination> {
        let destination = Destination::unchecked(path, force, ours, inputs)?;
        if !destination.was_committing()? {
            destination.check_is_free()?;
        }
        Ok(destination)
    }

    /// Whether a run was cut short during its commit, so that what is at the path may be its own.
    pub fn was_committing(&self) -> Result<bool> {
        if self.is_in_bucket() {
            return Ok(file_size(&self.partial.join(COMMIT))?.is_some());
        }
        Ok(was_committing(&self.partial))
    }

    pub(crate) fn is_in_bucket(&self) -> bool {
        is_in_bucket(&self.path)
    }

    /// As [`new`](Self::new), but leaves [`check_is_free`](Self::check_is_free) to the run that writes.
    pub fn unchecked(
        path: &Path,
        force: bool,
        ours: BTreeSet<String>,
        inputs: &[PathBuf],
    ) -> Result<Destination> {
        Destination::check_name(path)?;
        let is_single_file = output_stem(&path.to_string_lossy()).is_some();
        // A link to a file is replaced itself, because its target may be a blob that other models share.
        let resolved = if is_single_file { resolve_parent(path)? } else { resolve(path)? };
        let name = resolved.file_name().ok_or_else(|| Fault::FixedFolder.at(path))?.to_string_lossy();
        let stem = output_stem(&name).filter(|_| is_single_file).map(str::to_owned);

        let partial = partial::folder_for(&resolved);
        let destination =
            Destination { path: resolved, partial, stem, force, ours, guard: Guard::new(inputs) };
        match destination.overlapped_input(&destination.guard) {
            Some(input) => Err(Fault::OverlapsInput(input.to_owned()).at(&destination.path)),
            None => Ok(destination),
        }
    }

    /// The input of `guard` that writing here would remove or change, if there is one.
    pub fn overlapped_input<'g>(&self, guard: &'g Guard) -> Option<&'g Path> {
        // A second weights file in a source's folder would change which checkpoint that folder holds.
        let folder = self.path.parent().filter(|_| self.stem.is_some());
        let is_split = |input: &Path| {
            let name = input.file_name().unwrap_or_default().to_string_lossy();
            input.parent() == folder && self.file_name().is_some_and(|whole| is_split_of(&name, &whole))
        };
        guard.inputs().find(|input| {
            is_split(input)
                || input.starts_with(&self.path)
                || input.starts_with(&self.partial)
                || Some(*input) == folder
        })
    }

    /// Refuses a scheme or a container's suffix that ckptforge does not write. It does not touch the disk.
    pub fn check_name(path: &Path) -> Result<()> {
        match Object::at(path)? {
            Some(object) if object.is_whole_bucket() => return Err(Fault::WholeBucket.at(path)),
            Some(_) => {}
            None => check_is_local(path)?,
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        match OTHER_CONTAINERS.into_iter().find(|suffix| name.ends_with(suffix)) {
            Some(suffix) => Err(Fault::UnwritableContainer(suffix).at(path)),
            None => Ok(()),
        }
    }

    /// Absolute, with links resolved.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_forced(&self) -> bool {
        self.force
    }

    /// For a single file, its name without its suffix; `None` for a folder.
    pub fn file_stem(&self) -> Option<&str> {
        self.stem.as_deref()
    }

    /// Whether anything is at the destination `path`, or a split that stands for it.
    pub fn exists(path: &Path) -> bool {
        exists(path) || splits_of(path).is_ok_and(|splits| !splits.is_empty())
    }

    pub fn is_gguf(&self) -> bool {
        self.file_name().is_some_and(|name| gguf_stem(&name).is_some())
    }

    /// For a single file, its name. A GGUF's splits are named after that.
    pub fn file_name(&self) -> Option<String> {
        self.stem.as_ref().and(self.path.file_name()).map(|name| name.to_string_lossy().into())
    }

    /// The name on disk of the output file `name`. It differs if the stem is not UTF-8 and lost bytes as text.
    pub(crate) fn name_on_disk(&self, name: &str) -> OsString {
        let stem = self.stem.as_ref().filter(|stem| stem.contains(char::REPLACEMENT_CHARACTER));
        match stem.and_then(|stem| name.strip_prefix(stem)).zip(self.path.file_stem()) {
            Some((rest, stem)) => [stem, rest.as_ref()].into_iter().collect(),
            None => name.into(),
        }
    }

    /// Whether the JSON `text` has to be written as `name` beside a single file. False if it is there already.
    pub fn needs_beside(&self, name: &str, text: &str) -> Result<bool> {
        let path = self.path.with_file_name(self.name_on_disk(name));
        let is_file = file_size(&path)?.is_some();
        if !is_file && fs::symlink_metadata(&path).is_err() {
            return Ok(true);
        }
        let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).ok();
        if is_file && document::read_text(&path).is_ok_and(|there| parse(&there) == parse(text)) {
            return Ok(false);
        }
        if let Some(input) = self.guard.inputs().find(|input| input.starts_with(&path)) {
            return Err(Fault::OverlapsInput(input.to_owned()).at(&path));
        }
        if self.force && !path.is_dir() { Ok(true) } else { Err(Fault::Exists.at(&path)) }
    }

    /// Fails unless the path is vacant, or holds only what this run may replace.
    pub fn check_is_free(&self) -> Result<()> {
        if !self.force {
            // The first split is moved last, so the others may be left by this output's own commit.
            let is_moving = !self.is_in_bucket() && self.partial.join(RECORDS).join(MOVING).exists();
            let splits = if is_moving { first_splits_of(&self.path)? } else { splits_of(&self.path)? };
            if let Some(split) = splits.first() {
                return Err(Fault::Exists.at(split));
            }
        }
        if self.is_in_bucket() {
            return self.check_prefix_is_free();
        }
        let Ok(there) = fs::symlink_metadata(&self.path) else { return Ok(()) };
        let fault = match (self.stem.is_some(), there.is_dir()) {
            (true, true) => Fault::IsAFolder,
            (false, false) => Fault::IsAFile,
            (true, false) if self.force => return Ok(()),
            (true, false) => Fault::Exists,
            (false, true) => return self.check_folder_is_free(&there),
        };
        Err(fault.at(&self.path))
    }

    fn check_prefix_is_free(&self) -> Result<()> {
        match file_size(&self.path)? {
            Some(_) if self.stem.is_some() && !self.force => Err(Fault::Exists.at(&self.path)),
            _ if self.stem.is_some() => Ok(()),
            Some(1..) => Err(Fault::IsAFile.at(&self.path)),
            _ if !self.force && !files_beneath(&self.path, is_litter)?.is_empty() => {
                Err(Fault::Exists.at(&self.path))
            }
            _ => self.bystanders().map(drop),
        }
    }

    /// The files in the folder that ckptforge did not write, and that stay. Fails if there are others.
    pub(crate) fn bystanders(&self) -> Result<Vec<String>> {
        let added =
            files_beneath(&self.path, is_litter)?.into_keys().filter(|name| !self.ours.contains(name));
        let (bystanders, foreign): (Vec<String>, Vec<String>) = added.partition(|name| is_bystander(name));
        if foreign.is_empty() { Ok(bystanders) } else { Err(Fault::ForeignFiles(foreign).at(&self.path)) }
    }

    /// Fails if one of the output's `files` would replace one that somebody has added to the folder.
    pub fn check_keeps_added_files(&self, files: &[String]) -> Result<()> {
        if self.stem.is_some() || !(self.is_in_bucket() || self.path.is_dir()) || self.was_committing()? {
            return Ok(());
        }
        let mut lost = self.bystanders()?;
        lost.retain(|name| files.contains(name));
        if lost.is_empty() { Ok(()) } else { Err(Fault::ForeignFiles(lost).at(&self.path)) }
    }

    fn check_folder_is_free(&self, there: &fs::Metadata) -> Result<()> {
        let mut entries = fs::read_dir(&self.path).map_err(failed("list", &self.path))?.flatten();
        if !self.force && !entries.all(|entry| is_litter(&entry.file_name().to_string_lossy())) {
            return Err(Fault::Exists.at(&self.path));
        }
        self.bystanders()?;
        if is_mount_point(&self.path, there) || fs::canonicalize(".").is_ok_and(|here| here == self.path) {
            return Err(Fault::FixedFolder.at(&self.path));
        }
        Ok(())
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
