//! An open imatrix, and what a recorded recipe keeps of it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use ckptforge_engine::{Checksum, Error, Executor, ImatrixFile, Input, InputFile, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::entry::Entry;
use super::error::{NotHeld, Problem};

/// An imatrix, of which only the names and sizes have been read.
pub struct Imatrix {
    file: Arc<InputFile>,
    pub(super) entries: BTreeMap<String, Arc<Entry>>,
    /// The first of the texts that the statistics come from, if the file names any.
    pub dataset: Option<String>,
    /// How many chunks of text the model has read, or 0 if the file does not say.
    pub chunks: u32,
}

/// What tells one imatrix from another, wherever it lies.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub crc32: Checksum,
    pub bytes: u64,
}

impl Record {
    /// What a recorded recipe has for the option `input`.
    pub fn of(input: &Input) -> Result<Record> {
        input.parse(input.known_contents().unwrap_or(&json!(null)), "the name of an imatrix file")
    }
}

impl Imatrix {
    pub fn open(path: &Path) -> Result<Imatrix> {
        let ImatrixFile { file, entries, dataset, chunks } = ImatrixFile::open(path)?;
        if entries.is_empty() {
            return Err(Problem::Empty.at(path));
        }
        let entries =
            entries.into_iter().map(|(name, stored)| (name.clone(), Entry::new(name, stored).into()));
        Ok(Imatrix { file, entries: entries.collect(), dataset, chunks })
    }

    /// Opens the file that a stage's option names. From then on, the option serialises as its [`Record`].
    pub fn of_option(input: &Input, executor: Executor) -> Result<Imatrix> {
        let Some(path) = input.path() else { return Err(Error::rejected(NotHeld(Record::of(input)?.crc32))) };
        let imatrix = Imatrix::open(&path)?;
        input.contents_or(|_| Ok(json!(imatrix.record(executor)?)))?;
        Ok(imatrix)
    }

    /// Reads the whole file, block by block.
    pub fn record(&self, executor: Executor) -> Result<Record> {
        let bytes = self.file.size();
        executor.progress.expect(bytes);
        Ok(Record { crc32: Checksum::of_opened(self.file.clone(), executor)?, bytes })
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// Whether it says how often each expert was used, which llama.cpp's older format does not.
    pub fn has_counts(&self) -> bool {
        self.entries.values().all(|entry| entry.has_counts())
    }
}
