//! What the index and the manifest need to know about the tensors that were written.

use std::borrow::Cow;

use ckptforge_store::{Dtype, TensorName};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::listing::Listing;
use crate::checksum::Checksum;
use crate::manifest::Manifest;
use crate::spec::Spec;

#[derive(Serialize, Deserialize)]
pub(super) struct Record<Name> {
    pub name: Name,
    pub bytes: u64,
    pub checksum: Checksum,
}

/// The records of one file. They are stored as a list of [`Record`].
#[derive(Default)]
pub(super) struct Records<'a> {
    pub listing: Listing<'a>,
    /// By the numbers in `listing`.
    pub checksums: Vec<Checksum>,
}

impl Records<'_> {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Record<TensorName<'_>>> {
        self.checksums.iter().enumerate().map(|(number, checksum)| {
            let (name, spec) = self.listing.get(number);
            Record { name, bytes: spec.bytes(), checksum: *checksum }
        })
    }

    pub fn into_owned(self) -> Records<'static> {
        Records { listing: self.listing.into_owned(), checksums: self.checksums }
    }
}

impl Serialize for Records<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for Records<'_> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut records = Records::default();
        for Record { name, bytes, checksum } in Vec::<Record<String>>::deserialize(deserializer)? {
            // Only the size of a finished tensor matters.
            records.listing.push(name, Spec::new(Dtype::U8, [bytes as usize]));
            records.checksums.push(checksum);
        }
        Ok(records)
    }
}

/// A file's listing, and the checksum of each tensor in it.
pub(super) type File<'a> = (&'a Listing<'a>, &'a [Checksum]);

/// The tensors of several files, sorted by name.
pub(super) struct Sorted<'a> {
    files: Vec<File<'a>>,
    /// A file's number, and a tensor's in it.
    order: Vec<(u32, u32)>,
}

impl<'a> Sorted<'a> {
    pub fn of(files: Vec<File<'a>>) -> Sorted<'a> {
        let mut order = Vec::with_capacity(files.iter().map(|(listing, _)| listing.len()).sum());
        for ((listing, _), file) in files.iter().zip(0..) {
            order.extend((0..listing.len() as u32).map(|tensor| (file, tensor)));
        }
        order.sort_by_key(|(file, tensor)| files[*file as usize].0.get(*tensor as usize).0);
        Sorted { files, order }
    }

    /// Each tensor's name, the number of its file, and its checksum.
    pub fn iter(&self) -> impl Iterator<Item = (TensorName<'a>, usize, Checksum)> + Clone {
        self.order.iter().map(|&(file, tensor)| {
            let (listing, checksums) = self.files[file as usize];
            (listing.get(tensor as usize).0, file as usize, checksums[tensor as usize])
        })
    }
}

/// As the manifest's `crc32`.
impl Serialize for Sorted<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.iter().map(|(name, ..)| name).is_sorted_by(|a, b| a < b) {
            return serializer.collect_map(self.iter().map(|(name, _, checksum)| (name, checksum)));
        }
        // Ranks repeat names, and the keys that tell those apart sort elsewhere.
        let mut files: Vec<Vec<(Cow<str>, Checksum)>> = vec![Vec::new(); self.files.len()];
        for (name, file, checksum) in self.iter() {
            files[file].push((name.whole(), checksum));
        }
        let files = files.iter().map(|file| file.iter().map(|(name, checksum)| (&**name, checksum)));
        Manifest::keyed(files).serialize(serializer)
    }
}
