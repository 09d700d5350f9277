//! A file that is only read, wherever it is stored.

use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use safetensors::Dtype;

use crate::bucket::Object;
use crate::disk::DiskFile;
use crate::error::{Fault, Result, failed};
use crate::hub::HubPath;
use crate::remote::RemoteFile;
use crate::strided::Strided;

/// A tensor whose values lie in row order in `file`, from `offset`.
#[derive(Debug)]
pub struct StoredTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub file: Arc<InputFile>,
    pub offset: u64,
}

impl StoredTensor {
    /// If this is a view of a matrix transposed, the matrix as it lies in the real file.
    pub fn untransposed(&self) -> Option<StoredTensor> {
        let Backing::Reordered { file, tensor: view } = &self.file.backing else { return None };
        let &[rows, columns] = &self.shape[..] else { return None };
        let is_whole_view = self.offset == 0 && self.dtype.bitsize() as u64 == 8 * view.width;
        (is_whole_view && view.is_in_column_order([rows, columns])).then(|| StoredTensor {
            dtype: self.dtype,
            shape: vec![columns, rows],
            file: file.clone(),
            offset: view.start,
        })
    }
}

/// A file that many threads read at once, each at its own offset.
pub struct InputFile {
    path: PathBuf,
    size: u64,
    backing: Backing,
    watcher: OnceLock<Box<Watcher>>,
}

type Watcher = dyn Fn(u64, &[u8]) + Send + Sync;

enum Backing {
    Disk(DiskFile),
    Remote(Arc<RemoteFile>),
    /// A file of the Hub that the local cache has. Holding its place keeps its revision at one commit.
    Cached(DiskFile, HubPath),
    /// One tensor of `file`, presented in row order.
    Reordered {
        file: Arc<InputFile>,
        tensor: Strided,
    },
    /// Bytes that are taken from `files`, and that change only if those do.
    Derived {
        files: Vec<Arc<InputFile>>,
        bytes: Box<dyn Derived>,
    },
}

/// The contents of a file that is put together from parts of other files.
pub(crate) trait Derived: Send + Sync {
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()>;
}

impl fmt::Debug for InputFile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.path.fmt(formatter)
    }
}

impl InputFile {
    fn new(path: &Path, size: u64, backing: Backing) -> InputFile {
        InputFile { path: path.to_owned(), size, backing, watcher: OnceLock::new() }
    }

    pub fn open(path: &Path) -> Result<InputFile> {
        let (size, backing) = if let Some(place) = HubPath::find(path)? {
            place.is_folder(path)?;
            let size = place.size().ok_or_else(|| Fault::NotAFile.at(path))?;
            match place.cached() {
                Some(cached) => (size, Backing::Cached(cached, place)),
                None => (size, Backing::Remote(RemoteFile::on_hub(place, size, path).into())),
            }
        } else if let Some(object) = Object::at(path)? {
            let file = RemoteFile::in_bucket(object, path)?;
            (file.size, Backing::Remote(file.into()))
        } else {
            let file = DiskFile::open(path)?;
            (file.size, Backing::Disk(file))
        };
        Ok(InputFile::new(path, size, backing))
    }

    pub(crate) fn reordered(file: Arc<InputFile>, tensor: Strided, size: u64) -> InputFile {
        InputFile::new(&file.path, size, Backing::Reordered { file: file.clone(), tensor })
    }

    /// A file of `size` bytes that are taken from `files`. Messages call it `path`.
    pub(crate) fn derived(
        path: &Path,
        files: Vec<Arc<InputFile>>,
        bytes: impl Derived + 'static,
        size: u64,
    ) -> InputFile {
        InputFile::new(path, size, Backing::Derived { files, bytes: Box::new(bytes) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The file on this machine that has these bytes at these offsets, if there is one.
    pub(crate) fn on_disk(&self) -> Option<Arc<File>> {
        match &self.backing {
            Backing::Disk(disk) | Backing::Cached(disk, _) => disk.handle().ok(),
            Backing::Remote(_) | Backing::Reordered { .. } | Backing::Derived { .. } => None,
        }
    }

    /// Whether reading the file takes the network.
    pub(crate) fn is_remote(&self) -> bool {
        matches!(&self.backing, Backing::Remote(_))
    }

    /// Text that differs between files, and changes when the file does.
    /// It may hold a path and a time, so it must not go into an output.
    pub fn stamp(&self) -> String {
        match &self.backing {
            Backing::Disk(file) => file.stamp(),
            Backing::Remote(file) => file.stamp(),
            Backing::Cached(_, place) => place.stamp(),
            Backing::Reordered { file, .. } => file.stamp(),
            Backing::Derived { files, .. } => {
                Vec::from_iter(files.iter().map(|file| file.stamp())).join("\n")
            }
        }
    }

    /// Has `watcher` called with the offset and the bytes of each later read. Only a file's first watcher is called.
    pub fn watch_reads(&self, watcher: impl Fn(u64, &[u8]) + Send + Sync + 'static) {
        self.watcher.get_or_init(|| Box::new(watcher));
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match &self.backing {
            Backing::Disk(file) | Backing::Cached(file, _) => file.read_at(offset, out),
            Backing::Remote(file) => file.read_at(offset, out),
            Backing::Reordered { file, tensor } => {
                tensor.read_at(offset, out, &|position, bytes| file.read_at(position, bytes))
            }
            Backing::Derived { bytes, .. } => bytes.read_at(offset, out),
        }?;
        if let Some(watcher) = self.watcher.get() {
            watcher(offset, out);
        }
        Ok(())
    }

    /// As [`read_at`](Self::read_at), but fetches nothing ahead from a server. Headers are read this way.
    pub(crate) fn read_without_prefetch(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match &self.backing {
            Backing::Remote(file) => file.read_without_prefetch(offset, out),
            _ => self.read_at(offset, out),
        }
    }

    /// Calls `look` with the `len` bytes from `offset`, which the file must hold.
    ///
    /// The bytes are read into an anonymous mapping, whose memory returns to the system afterwards.
    /// A mapping of the file itself would kill the process with SIGBUS if the file shrank.
    pub(crate) fn view<T>(&self, offset: u64, len: usize, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let mut bytes = memmap2::MmapMut::map_anon(len).map_err(failed("read", &self.path))?;
        self.read_without_prefetch(offset, &mut bytes)?;
        Ok(look(&bytes))
    }

    /// Fails if the file was written to since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        match &self.backing {
            Backing::Disk(file) | Backing::Cached(file, _) => file.check_unchanged(),
            // Each request names the version that was opened.
            Backing::Remote(_) => Ok(()),
            Backing::Reordered { file, .. } => file.check_unchanged(),
            Backing::Derived { files, .. } => files.iter().try_for_each(|file| file.check_unchanged()),
        }
    }
}
