//! The options of `verify`.

use std::path::PathBuf;

use crate::gates::parse_max_error;

/// Where [`verify`](crate::verify) decodes and compares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Device {
    #[default]
    Cpu,
    Cuda,
}

/// What [`verify`](crate::verify) compares with, beyond the checkpoint itself.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("source").multiple(true))]
#[non_exhaustive]
pub struct Checks {
    /// Compare the values with those of the source that it was made from
    #[arg(long, value_name = "SRC", group = "source")]
    pub against: Option<PathBuf>,
    /// For another tool's output: the key map from the source's names to the output's
    #[arg(long, value_name = "NAME|FILE", requires = "against")]
    pub map: Option<String>,
    /// For an overlay: its base checkpoint
    #[arg(long, value_name = "BASE", group = "source")]
    pub base: Option<PathBuf>,
    /// The imatrix that the output was made with; confirms its checksum, and adds the error weighted by it
    #[arg(long, value_name = "FILE", requires = "source")]
    pub importance: Vec<PathBuf>,
    /// An adapter that the output was made with. If the output records its recipe, the strength may be left out
    #[arg(long, value_name = "FILE[:STRENGTH]", requires = "source")]
    pub lora: Vec<PathBuf>,
    /// The most error that a lossy tensor may have, in place of its format's budget
    #[arg(long, value_name = "RELATIVE_RMS", requires = "source", value_parser = parse_max_error)]
    pub max_error: Option<f64>,
    /// Also write the findings as one self-contained HTML page
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
    /// Where to decode and compare
    #[arg(long, value_enum, default_value_t)]
    pub device: Device,
    /// With --device cuda: also decode DF11 groups with this decode.ptx from dfloat11
    #[arg(long, value_name = "FILE")]
    pub official_ptx: Option<PathBuf>,
}
