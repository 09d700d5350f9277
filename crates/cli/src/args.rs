//! The commands and their flags. A stage's own flags are defined with the stage.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use ckptforge_pipeline::{
    ApplySettings, Cast, Checks, Compress, Decompress, Dequantize, DiffOptions, Gates, Hybrid, Merge,
    Options, Part, Quantize, Rename, Selection, Settings, TierOptions,
};
use clap::{Args, Parser, Subcommand};

pub const GENERAL: &str = "General";
const CHECKPOINT: &str = "A .safetensors, .gguf or PyTorch file, an index, a model folder, a distributed checkpoint, hf://org/model[@rev][/path], s3://... or gs://...";
const DESTINATION: &str =
    "A new folder, or one file if it ends in .safetensors or .gguf; also s3://... or gs://...";

const ROOT_EXAMPLES: &str = "Examples:
  ckptforge demo
  ckptforge quantize hf://HuggingFaceTB/SmolLM2-135M-Instruct smol/ --loader transformers

For the flags of one command, add --help to it.";

/// Renames, quantises and compresses model checkpoints in one streaming pass.
#[derive(Parser)]
#[command(name = "ckptforge", version, after_help = ROOT_EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: GlobalArgs,
}

#[derive(Args)]
#[command(next_help_heading = GENERAL)]
pub struct GlobalArgs {
    /// Print one JSON object on stdout, on failure too
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
    /// Print only warnings and errors
    #[arg(long, short, global = true, display_order = 101)]
    pub quiet: bool,
    /// How many threads to use [default: one for each core]
    #[arg(long, global = true, value_name = "N", display_order = 102)]
    pub threads: Option<NonZeroUsize>,
    /// Allow the links in a model's folder to lead out of it
    #[arg(long, global = true, display_order = 103)]
    pub follow_links: bool,
    /// Print progress on stderr as lines of JSON, for the Python package to read
    #[arg(long, global = true, hide = true)]
    pub progress_json: bool,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "only one value is ever made")]
pub enum Command {
    /// Show a checkpoint's tensors, dtypes, sizes and quantised layouts
    #[command(after_help = "Example:\n  ckptforge inspect model/")]
    Inspect {
        #[arg(help = CHECKPOINT)]
        src: PathBuf,
        /// List every tensor, folded by layer, even if that does not fit one screen
        #[arg(long)]
        all: bool,
    },
    /// Rename, split, stack or drop tensors
    #[command(after_help = "Examples:\n  ckptforge rename DeepSeek-V4-Flash/ hf/ --map dsv4 --to hf\n  \
                            ckptforge rename model/ renamed/ --map key_map.json")]
    Rename {
        #[command(flatten)]
        stage: Rename,
        /// Also write every tensor's old and new name to this JSON file, in a dry run too
        #[arg(long, value_name = "FILE")]
        emit_map: Option<PathBuf>,
        #[command(flatten)]
        conversion: ConversionArgs,
    },
    /// Quantise a model, or chosen layers, to FP8, FP4, integers or GGUF
    #[command(after_help = "Examples:\n  ckptforge quantize model/ fp8/ --loader vllm\n  \
                            ckptforge quantize model/ model.gguf --format q4_k_m\n  \
                            ckptforge quantize model/ mxfp8/ --format mxfp8 --exclude layers.0\n  \
                            ckptforge quantize t5.safetensors t5_fp8.safetensors --map quanto_map.json")]
    Quantize {
        #[command(flatten)]
        stage: Quantize,
        #[command(flatten)]
        conversion: ConversionArgs,
    },
    /// Turn quantised weights back into floats
    #[command(after_help = "Example:\n  ckptforge dequantize DeepSeek-V4-Flash/ bf16/")]
    Dequantize {
        #[command(flatten)]
        stage: Dequantize,
        #[command(flatten)]
        conversion: ConversionArgs,
    },
    /// Change the dtype of float tensors
    #[command(after_help = "Example:\n  ckptforge cast model/ bf16/ --dtype bf16 --exclude '*norm*'")]
    Cast {
        #[command(flatten)]
        stage: Cast,
        #[command(flatten)]
        conversion: ConversionArgs,
    },
    /// Add LoRA adapters to a model's weights
    #[command(after_help = "Examples:\n  ckptforge merge model/ merged/ --lora adapter/\n  \
                            ckptforge merge flux.safetensors styled.safetensors --lora style.safetensors:0.8")]
    Merge {
        #[command(flatten)]
        stage: Merge,
        #[command(flatten)]
        conversion: ConversionArgs,
    },
    /// List the modules that a hybrid stores in MXFP8, as a tier file to edit
    #[command(after_help = "Example:\n  ckptforge tier model/ --exclude layers.0 -o mxfp8_tier.json")]
    Tier {
        #[command(flatten)]
        survey: SurveyArgs,
        #[command(flatten)]
        selection: TierOptions,
    },
    /// Rank each layer's experts for a hybrid, by an imatrix or a heuristic
    #[command(after_help = "Example:\n  ckptforge score model/ -o scores.json")]
    Score {
        #[command(flatten)]
        survey: SurveyArgs,
        /// A llama.cpp imatrix of this model: rank by each expert's output energy
        #[arg(long, value_name = "FILE")]
        importance: Option<PathBuf>,
        /// Only warn if the imatrix has layers that the model lacks
        #[arg(long, requires = "importance")]
        allow_unmatched: bool,
    },
    /// Quantise a mixture of experts: MXFP8 attention, NVFP4 and NF3 experts
    #[command(after_help = "Example:\n  ckptforge hybrid model/ hybrid/ --keep-experts 64")]
    Hybrid {
        #[command(flatten)]
        stage: Hybrid,
        #[command(flatten)]
        conversion: ConversionArgs,
    },
    /// Make the whole model from a base and an overlay
    #[command(after_help = "Example:\n  ckptforge apply model/ overlay/ whole/")]
    Apply {
        /// The checkpoint that the overlay was made from
        base: PathBuf,
        /// A folder written with --overlay
        overlay: PathBuf,
        #[arg(help = DESTINATION)]
        dst: PathBuf,
        #[command(flatten)]
        settings: ApplySettings,
        #[command(flatten)]
        flags: WriteFlags,
    },
    /// Compress BF16 weights losslessly with DFloat11
    #[command(
        after_help = "Examples:\n  ckptforge compress model/ df11/\n  ckptforge compress model/ archive/ --for storage"
    )]
    Compress {
        #[command(flatten)]
        stage: Compress,
        #[command(flatten)]
        conversion: ConversionArgs,
    },
    /// Restore the BF16 weights from DFloat11
    #[command(after_help = "Example:\n  ckptforge decompress df11/ model/")]
    Decompress {
        #[command(flatten)]
        stage: Decompress,
        #[command(flatten)]
        conversion: ConversionArgs,
    },
    /// Run a recipe: a chain of stages in one pass
    #[command(
        after_help = "Example:\n  ckptforge run model/ out/ --recipe recipe.toml --set quantize.format=mxfp8"
    )]
    Run {
        /// A TOML file of [[stage]] tables, or a built-in one: dsv4-release, glm52
        #[arg(long, value_name = "NAME|FILE")]
        recipe: PathBuf,
        /// Change one option of the recipe; STAGE is a stage's kind, such as quantize, or its number from 1
        #[arg(long, value_name = "STAGE.KEY=VALUE")]
        set: Vec<String>,
        #[command(flatten)]
        conversion: ConversionArgs,
    },
    /// Check a checkpoint by itself, or against the source it was made from
    #[command(after_help = "Example:\n  ckptforge verify fp8/ --against model/ --report errors.html")]
    Verify {
        #[arg(help = CHECKPOINT)]
        dst: PathBuf,
        #[command(flatten)]
        checks: Checks,
    },
    /// Compare the tensors and configs of two checkpoints; exit 1 if they differ
    #[command(
        after_help = "Examples:\n  ckptforge diff native/ hf/ --map dsv4\n  ckptforge diff model/ fp8/ --max-error 0.05"
    )]
    Diff {
        #[arg(help = CHECKPOINT)]
        a: PathBuf,
        /// The checkpoint to compare it with
        b: PathBuf,
        #[command(flatten)]
        choice: DiffOptions,
    },
    /// Write the key map between two differently named copies of one model
    #[command(after_help = "Example:\n  ckptforge infer-map native/ diffusers/ -o map.toml")]
    InferMap {
        #[arg(help = CHECKPOINT)]
        a: PathBuf,
        /// The same weights under other names
        b: PathBuf,
        #[command(flatten)]
        file: FileArgs,
    },
    /// Compare every CUDA kernel with the CPU, then measure its speed
    #[command(after_help = "Example:\n  ckptforge gpu-check --official-ptx dfloat11/decode.ptx")]
    GpuCheck {
        /// Also check and measure this decode.ptx from dfloat11
        #[arg(long, value_name = "FILE")]
        official_ptx: Option<PathBuf>,
        /// Compare on small inputs, and do not measure speed
        #[arg(long)]
        no_timing: bool,
    },
    /// Run the conversions in a jobs file, and skip those that have not changed
    #[command(after_help = "Example:\n  ckptforge batch jobs.toml --keep-going --junit results.xml")]
    Batch(BatchArgs),
    /// Commit an output that was written with --part, or list the missing parts
    #[command(after_help = "Example:\n  ckptforge compress model/ out/ --part 0/2\n  \
                            ckptforge compress model/ out/ --part 1/2\n  ckptforge finish out/")]
    Finish {
        /// The DST of the commands that wrote the parts
        dst: PathBuf,
    },
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = "Example:\n  source <(ckptforge completions bash)")]
    Completions {
        /// The shell to write it for
        shell: clap_complete::Shell,
    },
    /// List the built-in key maps and their dialects, or print one to edit
    #[command(after_help = "Example:\n  ckptforge maps llama > mine.toml")]
    Maps {
        /// The map to print [default: list them all]
        name: Option<String>,
    },
    /// Make a small model, rename, quantise and compress it, and check the result
    #[command(after_help = "Example:\n  ckptforge demo try/")]
    Demo {
        /// Keep the files in this folder, and add small models to try commands on [default: a temporary folder]
        dir: Option<PathBuf>,
        #[command(flatten)]
        output: OutputArgs,
    },
}

#[derive(Args)]
pub struct ConversionArgs {
    #[arg(help = CHECKPOINT)]
    pub src: PathBuf,
    #[arg(help = DESTINATION)]
    pub dst: PathBuf,
    /// Split the output files into N shares and write share I, counted from 0; `finish DST` then commits
    #[arg(long, value_name = "I/N")]
    pub part: Option<Part>,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct OutputArgs {
    #[command(flatten)]
    pub settings: Settings,
    #[command(flatten)]
    pub flags: WriteFlags,
}

#[derive(Args)]
pub struct WriteFlags {
    /// Plan and report, but write nothing
    #[arg(long)]
    dry_run: bool,
    /// Replace a file, or a folder that holds only what ckptforge wrote
    #[arg(long)]
    force: bool,
    /// Check the output against the source before it is committed
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    gates: Gates,
}

impl GlobalArgs {
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.threads = self.threads;
        options
    }
}

impl WriteFlags {
    pub fn options(&self, global: &GlobalArgs) -> Options {
        let mut options = global.options();
        options.dry_run = self.dry_run;
        options.force = self.force;
        options.verify = self.verify;
        options.gates = self.gates;
        options
    }
}

#[derive(Args)]
pub struct BatchArgs {
    /// A TOML file of [[job]] tables, each with src, dst and recipe
    #[arg(value_name = "JOBS.toml")]
    pub jobs: PathBuf,
    #[command(flatten)]
    pub selection: Selection,
    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    #[command(flatten)]
    pub flags: WriteFlags,
}

#[derive(Args)]
pub struct SurveyArgs {
    #[arg(help = CHECKPOINT)]
    pub src: PathBuf,
    #[command(flatten)]
    pub file: FileArgs,
}

#[derive(Args)]
pub struct FileArgs {
    /// Where to write [default: stdout]
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Replace FILE if it exists
    #[arg(long)]
    force: bool,
}

impl FileArgs {
    pub fn options(&self, global: &GlobalArgs) -> Options {
        let mut options = global.options();
        options.force = self.force;
        options
    }
}
