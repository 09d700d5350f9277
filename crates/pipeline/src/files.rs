//! The options of `rename` that decide the output's files: `--ranks` and `--keep-shards`.

use std::path::PathBuf;

use ckptforge_engine::{Error, Origin, Result};

use crate::recipe::{DEFAULT_SHARD_SIZE, Recipe};
use crate::step::Step;

#[derive(Debug, thiserror::Error)]
#[error("{}: is one of several tensor-parallel ranks, and holds only a slice of the model; name its folder, with all the ranks in it", .0.display())]
pub(crate) struct OneRank(pub PathBuf);

#[derive(Debug, thiserror::Error)]
#[error("{option} does not go with {other}")]
struct Conflict {
    option: &'static str,
    other: &'static str,
}

fn has_ranks(step: &Step) -> bool {
    matches!(step, Step::Rename(rename) if rename.ranks.is_some())
}

impl Recipe {
    pub(crate) fn writes_ranks(&self) -> bool {
        self.steps.iter().any(has_ranks)
    }

    pub(crate) fn keeps_shards(&self) -> bool {
        self.renames().iter().any(|rename| rename.keep_shards)
    }

    /// Fails if these options are given with something that would undo them.
    pub(crate) fn check_files(&self, origin: &Origin, is_single_file: bool) -> Result<()> {
        let shared = [
            (self.settings.overlay, "--overlay"),
            (self.settings.shard_bytes() != DEFAULT_SHARD_SIZE.0, "--max-shard-size"),
        ];
        let mut later = self.steps.iter().skip_while(|step| !has_ranks(step)).skip(1);
        let with_ranks = [
            (is_single_file, "a single file; name a folder as DST"),
            (
                later.any(|step| matches!(step, Step::Rename(_) | Step::Hybrid(_) | Step::Compress(_))),
                "a later rename, hybrid or compress stage",
            ),
        ];
        let with_kept_shards = [
            (self.writes_ranks() || origin.ranks.len() > 1, "tensor-parallel ranks"),
            (self.renames().len() < self.steps.len(), "a DF11 source, or any stage but rename"),
        ];
        let options = [
            ("--ranks", self.writes_ranks(), with_ranks),
            ("--keep-shards", self.keeps_shards(), with_kept_shards),
        ];
        for (option, _, own) in options.into_iter().filter(|(_, is_given, _)| *is_given) {
            if let Some((_, other)) = shared.into_iter().chain(own).find(|(holds, _)| *holds) {
                return Err(Error::rejected(Conflict { option, other }));
            }
        }
        Ok(())
    }
}
