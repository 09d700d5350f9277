//! The end of a conversion that ran in parts.

use std::path::Path;

use ckptforge_engine as engine;

use crate::error::Error;
use crate::report::Totals;

#[derive(Debug, thiserror::Error)]
#[error(
    "--verify needs the whole output, and --part writes a share; run `verify DST --against SRC` after `finish`"
)]
pub(crate) struct PartCannotVerify;

#[derive(Debug, thiserror::Error)]
#[error("max-size needs the output's size, which for compress is known only once all parts are written")]
pub(crate) struct PartCannotMeasure;

/// Commits the output that runs with [`Options::part`](crate::Options::part) wrote for `destination`.
///
/// If parts are missing, the error names them and nothing is lost. The source is not needed.
pub fn finish(destination: impl AsRef<Path>) -> Result<Totals, Error> {
    let written = engine::finish(destination.as_ref()).map_err(Error::new)?;
    Ok(Totals { tensors: written.tensors, bytes: written.bytes, estimate: false })
}
