//! Files and folders on a local disk.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::SystemTime;

use walkdir::{DirEntry, WalkDir};

use crate::error::{Fault, Result, changed, failed, unreadable};

/// How many files stay open between reads. Others are opened again, so a model may have any number of shards.
const OPEN_FILES: usize = 16;

type Handle = Mutex<Option<Arc<File>>>;

/// The files that are open, the earliest first.
static OPEN: Mutex<VecDeque<Weak<Handle>>> = Mutex::new(VecDeque::new());

/// A regular file that many threads read at once, each at its own offset.
pub(crate) struct DiskFile {
    path: PathBuf,
    handle: Arc<Handle>,
    pub size: u64,
    version: String,
}

/// Text that changes when a file is written to or replaced. Anyone can set a file's modification time, but not its
/// time of last change. An inode would tell as much, but differs between two mounts of some shared file systems.
pub(crate) fn version_of(metadata: &fs::Metadata) -> String {
    let modified = metadata.modified().ok().and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    #[cfg(unix)]
    let changed = {
        use std::os::unix::fs::MetadataExt;
        (metadata.ctime(), metadata.ctime_nsec())
    };
    #[cfg(not(unix))]
    let changed = metadata.created().ok();
    format!("{} {} {changed:?}", metadata.len(), modified.unwrap_or_default().as_nanos())
}

impl DiskFile {
    pub fn open(path: &Path) -> Result<DiskFile> {
        // Opening a named pipe would block, so the kind of file is checked first.
        if !fs::metadata(path).map_err(unreadable(path))?.is_file() {
            return Err(Fault::NotAFile.at(path));
        }
        let file = File::open(path).map_err(unreadable(path))?;
        let metadata = file.metadata().map_err(unreadable(path))?;
        let opened = DiskFile {
            path: path.to_owned(),
            handle: Arc::default(),
            size: metadata.len(),
            version: version_of(&metadata),
        };
        opened.keep_open(file);
        Ok(opened)
    }

    /// Opens the file again if it was closed to make room for another.
    pub fn handle(&self) -> Result<Arc<File>> {
        if let Some(file) = self.handle.lock().unwrap_or_else(PoisonError::into_inner).clone() {
            return Ok(file);
        }
        self.check_unchanged()?;
        Ok(self.keep_open(File::open(&self.path).map_err(failed("read", &self.path))?))
    }

    fn keep_open(&self, file: File) -> Arc<File> {
        let file = Arc::new(file);
        *self.handle.lock().unwrap_or_else(PoisonError::into_inner) = Some(file.clone());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|handle| handle.strong_count() > 0);
        open.push_back(Arc::downgrade(&self.handle));
        if open.len() > OPEN_FILES
            && let Some(earliest) = open.pop_front().and_then(|handle| handle.upgrade())
        {
            *earliest.lock().unwrap_or_else(PoisonError::into_inner) = None;
        }
        file
    }

    /// The file's size, times and real path.
    pub fn stamp(&self) -> String {
        let path = fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone());
        format!("{} {}", self.version, path.display())
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        positioned::read(&*self.handle()?, offset, out).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => changed(&self.path),
            _ => failed("read", &self.path)(error),
        })
    }

    /// Fails if the file was written to, replaced or removed since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        match fs::metadata(&self.path) {
            Ok(now) if version_of(&now) == self.version => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failed("read", &self.path)(error)),
            _ => Err(changed(&self.path)),
        }
    }
}

/// Waits until the file's data is on the disk.
pub(crate) fn sync(file: &File) -> io::Result<()> {
    match file.sync_all() {
        // On macOS that is `F_FULLFSYNC`, which SMB shares do not have.
        #[cfg(unix)]
        Err(error) if lacks_full_sync(&error) => Ok(rustix::fs::fsync(file)?),
        synced => synced,
    }
}

#[cfg(unix)]
fn lacks_full_sync(error: &io::Error) -> bool {
    use rustix::io::Errno;
    Errno::from_io_error(error)
        .is_some_and(|errno| [Errno::NOTSUP, Errno::NOTTY, Errno::INVAL].contains(&errno))
}

/// Every file beneath `folder` that `skip` does not prune, by its relative name with `/` as the separator.
/// Links are not followed, and count as files.
pub(crate) fn files_beneath(
    folder: &Path,
    skip: impl Fn(&DirEntry) -> bool,
) -> Result<BTreeMap<String, PathBuf>> {
    let mut files = BTreeMap::new();
    for entry in WalkDir::new(folder).min_depth(1).into_iter().filter_entry(|entry| !skip(entry)) {
        let entry = entry.map_err(|error| failed("list", folder)(error.into()))?;
        if !entry.file_type().is_dir() {
            let segments = entry.path().strip_prefix(folder).unwrap_or(entry.path()).iter();
            let name = segments.map(|segment| segment.to_string_lossy()).collect::<Vec<_>>().join("/");
            files.insert(name, entry.into_path());
        }
    }
    Ok(files)
}

#[cfg(unix)]
pub(crate) mod positioned {
    use std::os::unix::fs::FileExt;

    use super::{File, io};

    pub fn read(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
        file.read_exact_at(out, offset)
    }

    pub fn write(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        file.write_all_at(bytes, offset)
    }
}

#[cfg(windows)]
pub(crate) mod positioned {
    use std::os::windows::fs::FileExt;

    use super::{File, io};

    fn repeat(len: usize, mut step: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
        let mut done = 0;
        while done < len {
            match step(done)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                moved => done += moved,
            }
        }
        Ok(())
    }

    pub fn read(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
        repeat(out.len(), |done| file.seek_read(&mut out[done..], offset + done as u64))
    }

    pub fn write(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        repeat(bytes.len(), |done| file.seek_write(&bytes[done..], offset + done as u64))
    }
}
