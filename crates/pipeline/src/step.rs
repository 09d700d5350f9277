//! The kinds of stage that a recipe can hold.

use ckptforge_df11::{Compress, Decompress};
use ckptforge_engine::{Stage, parse_value};
use ckptforge_hybrid::Hybrid;
use ckptforge_quant::{Cast, Dequantize, Quantize};
use ckptforge_rename::Rename;
use serde::Serialize;
use serde_json::Value;

/// Lists each kind once, and derives from that all that depends on the list.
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
            pub(crate) fn parse(kind: &str, options: &Value) -> Result<Step, String> {
                match kind {
                    $($kind => parse_value(options).map(Step::$stage),)*
                    _ => Err(format!("`kind` must be one of {}, not `{kind}`", [$($kind),*].join(", "))),
                }
            }

            pub(crate) fn kind(&self) -> &'static str {
                match self { $(Step::$stage(_) => $kind),* }
            }

            pub(crate) fn stage(&mut self) -> &mut dyn Stage {
                match self { $(Step::$stage(stage) => stage),* }
            }
        }
    };
}

steps!("rename" => Rename, "quantize" => Quantize, "dequantize" => Dequantize, "cast" => Cast, "hybrid" => Hybrid,
    "compress" => Compress, "decompress" => Decompress);
