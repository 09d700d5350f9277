//! The conditions on which an output is committed.

use bytesize::ByteSize;
use ckptforge_engine::{Error, PlanContext, Result, Size, names, some_of};
use serde::{Deserialize, Deserializer};

use crate::report::TensorInfo;

/// The gates, as flags. A recipe and a job have them as keys, and `verify` too.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[group(skip)]
#[non_exhaustive]
pub struct Gates {
    /// Verify the output, and commit nothing if a lossy tensor has more error than this
    #[arg(long, value_name = "RELATIVE_RMS", value_parser = parse_max_error)]
    pub max_error: Option<f64>,
    /// Commit nothing if the output has more tensor data than this
    #[arg(long, value_name = "SIZE")]
    pub(crate) max_size: Option<Size>,
    /// Commit nothing if there is a warning
    #[arg(long)]
    pub strict: bool,
}

#[derive(Debug, thiserror::Error)]
enum Miss {
    #[error("the output has {} ({bytes} bytes), and max-size allows {most}; its largest tensors: {largest}", ByteSize(*bytes).display().si())]
    Size { bytes: u64, most: u64, largest: String },
    #[error("strict: {0}")]
    Warning(String),
}

pub(crate) fn parse_max_error(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|error: &f64| error.is_finite() && *error >= 0.0)
        .ok_or("expected a number such as 0.05")
}

/// Reads the key `max-error` by the rule of the flag.
pub(crate) fn max_error_key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    parse_max_error(&f64::deserialize(deserializer)?.to_string()).map(Some).map_err(serde::de::Error::custom)
}

impl Gates {
    /// These gates, and those of `other` where these have none.
    pub(crate) fn or(self, other: Gates) -> Gates {
        Gates {
            max_error: self.max_error.or(other.max_error),
            max_size: self.max_size.or(other.max_size),
            strict: self.strict || other.strict,
        }
    }

    /// `tensors` are listed only if the output's `bytes` are too many.
    pub(crate) fn check_size(&self, bytes: u64, tensors: impl FnOnce() -> Vec<TensorInfo>) -> Result<()> {
        let Some(Size(most)) = self.max_size.filter(|most| bytes > most.0) else { return Ok(()) };
        let mut lines = names::fold_with_bytes(tensors().iter().map(|tensor| (&tensor.name, tensor.bytes)));
        lines.sort_by_key(|line| std::cmp::Reverse(line.bytes));
        let describe =
            |line: &names::Line| format!("{} ({})", line.name, ByteSize(line.bytes).display().si());
        let largest = some_of(&Vec::from_iter(lines.iter().map(describe)));
        Err(Error::check_failed(Miss::Size { bytes, most, largest }))
    }

    /// Takes the run's warnings so far into `context`, and under `strict` fails if there are any.
    pub(crate) fn check_context(&self, context: &mut PlanContext) -> Result<()> {
        for warning in context.diagnostics.take() {
            context.warn(warning);
        }
        self.check_warnings(context.faults())
    }

    pub(crate) fn check_warnings<'a>(&self, warnings: impl Iterator<Item = &'a String>) -> Result<()> {
        let misses: Vec<Error> = warnings
            .filter(|_| self.strict)
            .map(|warning| Error::check_failed(Miss::Warning(warning.clone())))
            .collect();
        if misses.is_empty() { Ok(()) } else { Err(Error::Several(misses)) }
    }
}
