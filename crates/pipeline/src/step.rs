//! The kinds of stage that a recipe can hold.

use ckptforge_df11::{Compress, Decompress};
use ckptforge_engine::{HasInputs, Input, ParseError, parse_value};
use ckptforge_formats::Stage;
use ckptforge_hybrid::Hybrid;
use ckptforge_merge::Merge;
use ckptforge_quant::{Cast, Dequantize, Quantize};
use ckptforge_rename::Rename;
use serde::Serialize;
use serde_json::Value;

/// Why a stage's kind or options are refused.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StepError {
    #[error("`kind` must be one of {}, not `{kind}`", known.join(", "))]
    UnknownKind { kind: String, known: &'static [&'static str] },
    #[error(transparent)]
    Options(#[from] ParseError),
    #[error("compress must be the last stage")]
    CompressNotLast,
    #[error("decompress must be the first stage")]
    DecompressNotFirst,
}

/// Defines [`Step`] and the methods that match on it, so that the kinds are listed only once.
macro_rules! steps {
    ($($kind:literal => $stage:ident),*) => {
        /// A stage with its options.
        #[derive(Clone, Debug, Serialize)]
        #[serde(tag = "kind")]
        #[allow(clippy::large_enum_variant, reason = "a recipe has a few")]
        pub enum Step {
            $(#[serde(rename = $kind)] $stage($stage)),*
        }

        impl Step {
            pub(crate) fn parse(kind: &str, options: &Value) -> Result<Step, StepError> {
                match kind {
                    $($kind => Ok(Step::$stage(parse_value(options)?)),)*
                    _ => Err(StepError::UnknownKind { kind: kind.into(), known: &[$($kind),*] }),
                }
            }

            pub(crate) fn kind(&self) -> &'static str {
                match self { $(Step::$stage(_) => $kind),* }
            }

            /// The options that name files, by their keys.
            pub(crate) fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
                match self { $(Step::$stage(stage) => stage.inputs()),* }
            }
        }
    };
}

steps!("rename" => Rename, "quantize" => Quantize, "dequantize" => Dequantize, "cast" => Cast, "hybrid" => Hybrid,
    "compress" => Compress, "decompress" => Decompress, "merge" => Merge);

impl Step {
    pub(crate) fn rename(&self) -> Option<&Rename> {
        if let Step::Rename(rename) = self { Some(rename) } else { None }
    }

    /// The option `importance`, if this kind of step has one.
    pub(crate) fn importance(&mut self) -> Option<&mut Option<Input>> {
        match self {
            Step::Quantize(stage) => Some(&mut stage.importance),
            Step::Hybrid(stage) => Some(&mut stage.importance),
            _ => None,
        }
    }

    /// Returns `None` for the steps that work on stored tensors, before a model is lifted or after it is lowered.
    pub(crate) fn stage(&self) -> Option<&dyn Stage> {
        match self {
            Step::Rename(stage) => Some(stage),
            Step::Quantize(stage) => Some(stage),
            Step::Dequantize(stage) => Some(stage),
            Step::Cast(stage) => Some(stage),
            Step::Hybrid(stage) => Some(stage),
            Step::Merge(stage) => Some(stage),
            Step::Compress(_) | Step::Decompress(_) => None,
        }
    }
}
