//! How to run a conversion, apart from what it writes.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use ckptforge_engine::{self as engine, Manifest, Part};
use ckptforge_store::Destination;

use crate::gates::Gates;

/// The cap on `--threads`. It is more than any machine has cores, and keeps a typo from exhausting memory.
const MAX_THREADS: usize = 1024;

/// How to run a conversion. None of this changes the output's bytes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Plan and report, but write nothing.
    pub dry_run: bool,
    /// Replace a file, or a folder that holds only what ckptforge wrote.
    pub force: bool,
    /// Verify the output against the source before it is committed.
    pub verify: bool,
    /// The conditions on which the output is committed. They override those of the recipe.
    pub gates: Gates,
    /// The number of threads. The default is one for each core.
    pub threads: Option<NonZeroUsize>,
    /// Write only this share of the files, and leave the commit to [`finish`](crate::finish).
    pub part: Option<Part>,
    /// Also write the literal map from old names to new that the renames amount to, in a dry run too.
    pub emit_map: Option<PathBuf>,
    /// For a batch's dry run: plan as if the destination could be replaced.
    pub(crate) ignores_destination: bool,
    /// For a batch's dry run: report the fingerprint and the cost, in place of the tensors.
    pub(crate) is_for_batch: bool,
}

impl Options {
    /// Runs `work` on a pool with the requested number of threads.
    pub(crate) fn on_threads<T: Send>(
        &self,
        work: impl FnOnce() -> engine::Result<T> + Send,
    ) -> engine::Result<T> {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(self.threads.map_or(0, |threads| threads.get().min(MAX_THREADS)));
        pool.build().map_err(|error| engine::Error::System(error.into()))?.install(work)
    }

    pub(crate) fn destination(&self, path: &Path, inputs: &[PathBuf]) -> engine::Result<Destination> {
        let mut ours = BTreeSet::new();
        if self.force {
            Manifest::check_version_in(path)?;
            ours = Manifest::files_in(path);
        }
        let new = if self.ignores_destination { Destination::unchecked } else { Destination::new };
        Ok(new(path, self.force, ours, inputs)?)
    }
}
