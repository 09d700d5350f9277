//! Opens the base of an overlay that is to be written, and an overlay together with its base.

use std::path::{Path, PathBuf};

use ckptforge_engine::{Applied, Base, Checkpoint, Error, Executor, Origin, Result, Unapplied};
use ckptforge_rename::ranks;

use crate::recipe::Settings;

#[derive(Debug, thiserror::Error)]
enum BaseError {
    #[error("--base needs --overlay")]
    WithoutOverlay,
    #[error("`base` must name a checkpoint")]
    NotAPath,
    #[error("{}: this is an overlay; give the checkpoint that it is laid over with --base", .0.display())]
    Missing(PathBuf),
}

/// The base, if `settings` ask for an overlay. If it is not `source`, its origin comes with it.
pub(crate) fn base_for(
    settings: &Settings,
    source: &mut Checkpoint,
) -> Result<(Option<Base>, Option<Origin>)> {
    let Some(input) = &settings.base else { return Ok((settings.overlay.then(|| Base::mark(source)), None)) };
    if !settings.overlay {
        return Err(Error::rejected(BaseError::WithoutOverlay));
    }
    let (base, origin) =
        ranks::open(&input.path().ok_or_else(|| Error::rejected(BaseError::NotAPath))?, &[])?;
    Ok((Some(Base::other(base)), Some(origin)))
}

/// Opens a checkpoint, or an overlay on the first of `bases` that it was made for.
pub(crate) fn open_over(path: &Path, bases: &[&Path], executor: Executor) -> Result<(Checkpoint, Origin)> {
    let _pin = ckptforge_store::Pin::new(path)?;
    if !Unapplied::is_at(path) {
        return ranks::open(path, &[]);
    }
    let mut failure = Error::rejected(BaseError::Missing(path.into()));
    for base in bases.iter().filter(|base| !Unapplied::is_at(base)) {
        match Applied::open(ranks::open(base, &[])?.0, path, Some(executor)) {
            Ok(applied) => return Ok((applied.checkpoint, applied.origin)),
            Err(error @ Error::Rejected(_)) => failure = error,
            Err(error) => return Err(error),
        }
    }
    Err(failure)
}
