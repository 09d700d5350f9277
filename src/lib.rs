//! Renames, quantises and compresses model checkpoints in one streaming pass, in fixed memory.
//!
//! A conversion is a [`Recipe`], with the same keys as the command line's flags.
//!
//! ```
//! use ckptforge::{Options, Progress, Recipe, convert, inspect};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let (source, output) = (folder.path().join("model.safetensors"), folder.path().join("mxfp8"));
//! # let weight = safetensors::tensor::TensorView::new(safetensors::Dtype::BF16, vec![2, 32], &[0x3c; 128])?;
//! # safetensors::serialize_to_file([("model.layers.0.mlp.up_proj.weight", weight)], None, &source)?;
//! let recipe = Recipe::from_toml(
//!     r#"
//!     [[stage]]
//!     kind = "quantize"
//!     format = "mxfp8"
//!     "#,
//! )?;
//! let report = convert(&source, &output, &recipe, &Options::default(), &Progress::default())?;
//!
//! assert!(report.output.bytes < report.input.bytes);
//! assert_eq!(inspect(&output)?.layouts["mxfp8"], 1);
//! # Ok(())
//! # }
//! ```

pub use ckptforge_pipeline::{
    Checks, Compatibility, ComponentReport, Device, Error, ErrorKind, Family, Folded, Gates, Inspection,
    LoaderStatus, Measured, NotChecked, Options, OverlayInfo, Part, Progress, Recipe, Renamed, Report, Share,
    StageReport, Tally, TensorInfo, TierReport, Totals, Verification, convert, finish, inspect, verify,
};
