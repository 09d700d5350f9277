//! Writes a large object in parts, a few at a time, in fixed memory.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use object_store::path::Path as Key;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt};

use super::client::{runtime, wait};
use crate::error::Result;

const PART_BYTES: u64 = 8 << 20;
/// S3's limit. The parts of an object of over 80 GB are larger for it.
const PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;
const ABORT_TIMEOUT: Duration = Duration::from_secs(3);

/// `read` gives the object's `size` bytes, by their offsets. Errors call the object `path`.
pub(super) fn upload(
    store: &dyn ObjectStore,
    key: &Key,
    path: &Path,
    size: u64,
    read: impl Fn(u64, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let part_bytes = PART_BYTES.max(size.div_ceil(PARTS));
    let part = |offset: u64| {
        let mut bytes = vec![0; part_bytes.min(size - offset) as usize];
        read(offset, &mut bytes).map(|()| bytes)
    };
    if size <= part_bytes {
        return wait("write", path, store.put(key, part(0)?.into())).map(drop);
    }
    let runtime = runtime("write", path)?;
    let mut upload = wait("write", path, store.put_multipart(key))?;
    let mut sending = VecDeque::new();
    let mut send_all = |upload: &mut Box<dyn MultipartUpload>| {
        let mut offsets = (0..size).step_by(part_bytes as usize);
        loop {
            for offset in offsets.by_ref().take(PARTS_AT_ONCE - sending.len()) {
                sending.push_back(runtime.spawn(upload.put_part(part(offset)?.into())));
            }
            let Some(earliest) = sending.front_mut() else { break };
            wait("write", path, async { earliest.await? })?;
            sending.pop_front();
        }
        wait("write", path, upload.complete()).map(drop)
    };
    let sent = send_all(&mut upload);
    if sent.is_err() {
        sending.iter().for_each(|part| part.abort());
        // A store bills for the parts of an unfinished upload. The first error is the one to report.
        let _ = runtime.block_on(async { tokio::time::timeout(ABORT_TIMEOUT, upload.abort()).await });
    }
    sent
}
