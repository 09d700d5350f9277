//! Files on the Hub or in an object store, read like those on disk.

mod chunks;
mod file;
mod parallel;

pub(crate) use self::file::RemoteFile;
pub(crate) use self::parallel::in_parallel;
