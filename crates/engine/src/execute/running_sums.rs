//! Checksums of stored tensors, summed from the reads that other work makes of them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ckptforge_store::InputFile;
use rayon::prelude::*;

use super::Executor;
use crate::buffer::Buffer;
use crate::checksum::Checksum;
use crate::error::Result;
use crate::tensor::{Data, Tensor};

/// Once a file's summed bytes lie in so many separate ranges, a read that starts another is left for the end.
const MOST_RANGES: usize = 1 << 16;

/// From when this is made, each byte of the tensors is summed the first time that it is read.
pub struct RunningSums {
    count: usize,
    files: Vec<(Arc<InputFile>, Arc<FileSums>)>,
    /// The tensors that are computed, or that share bytes with another, with their indices.
    unwatched: Vec<(usize, Tensor)>,
}

/// A tensor in a file.
struct Place {
    index: usize,
    bytes: Range<u64>,
    sum: AtomicU32,
}

struct FileSums {
    /// In order, and none overlaps another.
    places: Vec<Place>,
    /// `None` once reads no longer count.
    summed: Mutex<Option<Ranges>>,
}

impl RunningSums {
    pub fn watch(tensors: &[&Tensor]) -> RunningSums {
        let mut unwatched = Vec::new();
        let mut by_file = HashMap::new();
        for (index, tensor) in tensors.iter().enumerate() {
            let Data::Stored { file, offset } = &tensor.data else {
                unwatched.push(index);
                continue;
            };
            let (_, places) = by_file.entry(Arc::as_ptr(file)).or_insert((file, Vec::new()));
            places.push(Place { index, bytes: *offset..offset + tensor.spec.bytes(), sum: 0.into() });
        }
        let mut files = Vec::new();
        for (file, mut places) in by_file.into_values() {
            places.sort_by_key(|place| (place.bytes.start, place.bytes.end));
            let mut end = 0;
            let overlaps = |place: &mut Place| {
                let overlaps = place.bytes.start < end;
                end = end.max(place.bytes.end);
                overlaps
            };
            unwatched.extend(places.extract_if(.., overlaps).map(|place| place.index));
            let sums = Arc::new(FileSums { places, summed: Mutex::new(Some(Ranges::default())) });
            let watcher = Arc::downgrade(&sums);
            file.watch_reads(move |offset, bytes| {
                if let Some(sums) = watcher.upgrade() {
                    sums.see(offset, bytes);
                }
            });
            files.push((file.clone(), sums));
        }
        let unwatched = unwatched.into_iter().map(|index| (index, tensors[index].clone())).collect();
        RunningSums { count: tensors.len(), files, unwatched }
    }

    /// Reads whatever nothing else has, and returns each tensor's checksum. All other reads must have ended.
    pub fn finish(self, executor: Executor) -> Result<Vec<Checksum>> {
        let mut unread = Vec::new();
        for (file, sums) in &self.files {
            let summed = sums.lock().take().unwrap_or_default();
            for place in &sums.places {
                unread.extend(summed.gaps(place.bytes.clone()).into_iter().map(|gap| (file, place, gap)));
            }
        }
        unread.sort_by_key(|(file, _, gap)| (file.path(), gap.start));
        executor.progress.expect(unread.iter().map(|(.., gap)| gap.end - gap.start).sum());
        executor.progress.expect(self.unwatched.iter().map(|(_, tensor)| tensor.spec.bytes()).sum());
        unread.par_iter().try_for_each(|(file, place, gap)| {
            executor.in_blocks(gap.end - gap.start, executor.block_bytes, 1, |block| {
                let mut bytes = Buffer::new((block.end - block.start) as usize);
                file.read_at(gap.start + block.start, &mut bytes)?;
                place.add(gap.start + block.start, &bytes);
                Ok(())
            })
        })?;

        let mut checksums = vec![Checksum::default(); self.count];
        for place in self.files.iter().flat_map(|(_, sums)| &sums.places) {
            checksums[place.index] = Checksum(place.sum.load(Relaxed));
        }
        let others =
            self.unwatched.par_iter().map(|(index, tensor)| Ok((*index, executor.checksum(tensor)?)));
        for (index, checksum) in others.collect::<Result<Vec<_>>>()? {
            checksums[index] = checksum;
        }
        Ok(checksums)
    }
}

impl Place {
    /// `bytes` are at `offset` in the file, and within this tensor.
    fn add(&self, offset: u64, bytes: &[u8]) {
        self.sum.fetch_xor(Checksum::share(bytes, self.bytes.end - offset - bytes.len() as u64), Relaxed);
    }
}

impl FileSums {
    fn lock(&self) -> MutexGuard<'_, Option<Ranges>> {
        self.summed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sums those of the `bytes` at `offset` that no earlier read had.
    fn see(&self, offset: u64, bytes: &[u8]) {
        let fresh = self.lock().as_mut().map(|summed| summed.claim(offset..offset + bytes.len() as u64));
        for range in fresh.unwrap_or_default() {
            let first = self.places.partition_point(|place| place.bytes.end <= range.start);
            for place in self.places[first..].iter().take_while(|place| place.bytes.start < range.end) {
                let start = range.start.max(place.bytes.start);
                let end = range.end.min(place.bytes.end);
                place.add(start, &bytes[(start - offset) as usize..(end - offset) as usize]);
            }
        }
    }
}

/// The end of each range by its start. No two ranges overlap or touch.
#[derive(Default)]
struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    /// The ranges that overlap or touch `range`, last first.
    fn around(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let earlier = self.0.range(..=range.end).rev().map(|(start, end)| *start..*end);
        earlier.take_while(move |own| own.end >= range.start)
    }

    /// The parts of `range` that are not in the set.
    fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut gaps = Vec::new();
        let mut end = range.end;
        for own in self.around(range.clone()) {
            gaps.push(own.end..end);
            end = own.start;
        }
        gaps.push(range.start..end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }

    /// Adds `range` if there is room, and returns the parts of it that are new.
    fn claim(&mut self, range: Range<u64>) -> Vec<Range<u64>> {
        let around: Vec<_> = self.around(range.clone()).collect();
        if range.is_empty() || (around.is_empty() && self.0.len() >= MOST_RANGES) {
            return Vec::new();
        }
        let gaps = self.gaps(range.clone());
        let mut merged = range;
        for own in around {
            self.0.remove(&own.start);
            merged = merged.start.min(own.start)..merged.end.max(own.end);
        }
        self.0.insert(merged.start, merged.end);
        gaps
    }
}

#[cfg(test)]
mod tests {
    use ckptforge_store::{Dtype, StoredTensor};

    use super::*;
    use crate::progress::Progress;

    #[test]
    fn the_sums_are_right_whatever_was_read_before() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut data = vec![0; 3 * MOST_RANGES];
        random.fill(&mut data);
        let stored = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&stored, &data).unwrap();
        // One tensor is empty, two share bytes with others, and some bytes are in no tensor.
        let ranges = [8..500, 500..500, 500..900, 1000..data.len(), 400..600, 8..500];
        let scattered: Vec<_> = (0..data.len()).step_by(2).map(|start| start..start + 1).collect();
        let mut somewhere = |_| {
            let start = random.usize(..1200);
            start..start + random.usize(..90)
        };
        let few: Vec<_> = (0..30).map(&mut somewhere).collect();
        let many: Vec<_> = (0..3000).map(&mut somewhere).collect();
        for reads in [Vec::new(), few, many, scattered] {
            let file = Arc::new(InputFile::open(stored.path()).unwrap());
            let tensors = ranges.clone().map(|range| {
                let shape = vec![range.len()];
                Tensor::from(StoredTensor {
                    dtype: Dtype::U8,
                    shape,
                    file: file.clone(),
                    offset: range.start as u64,
                })
            });
            let sums = RunningSums::watch(&tensors.each_ref());
            reads
                .par_iter()
                .for_each(|read| file.read_at(read.start as u64, &mut vec![0; read.len()]).unwrap());
            let expected = ranges.clone().map(|range| Checksum(crc32fast::hash(&data[range])));
            assert_eq!(sums.finish(Executor::new(&Progress::default())).unwrap(), expected);
        }
    }
}
