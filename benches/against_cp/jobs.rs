//! Times every job against `cp`, and holds it to a limit.

use std::fs;

use serde_json::{Map, json};

use crate::distributed::{self, Sharding};
use crate::error::Result;
use crate::floor::Traffic;
use crate::published::Published;
use crate::timing::{Bench, MAX_RSS_MIB, OUTPUT, print_head, print_row};
use crate::transpose;

// The names of the folders that the commands below use.
pub const SOURCE: &str = "source";
pub const MOE: &str = "moe";
pub const V4: &str = "v4";
pub const WIDE: &str = "wide";
pub const PREPARED: &str = "prepared";
const ADAPTER: &str = "adapter";

struct Job {
    name: &'static str,
    /// The most time that the job may take, as a multiple of `cp`'s.
    limit: f64,
    setup: Option<Setup>,
    command: &'static str,
}

/// What makes a job's source. It is not timed.
enum Setup {
    Command(&'static str),
    Generated(Published),
    /// The source, as a distributed checkpoint.
    Distributed(Sharding),
    /// A LoRA adapter for the source.
    Adapter,
    /// One matrix of this shape, and a map that transposes it.
    Matrix([usize; 2]),
}

pub struct Row {
    pub name: &'static str,
    pub ratio: f64,
    pub floor: f64,
    pub limit: f64,
    pub is_met: bool,
}

const fn job(name: &'static str, limit: f64, command: &'static str) -> Job {
    Job { name, limit, setup: None, command }
}

const fn after(setup: &'static str, name: &'static str, limit: f64, command: &'static str) -> Job {
    Job { name, limit, setup: Some(Setup::Command(setup)), command }
}

const fn on(source: Published, name: &'static str, limit: f64, command: &'static str) -> Job {
    Job { name, limit, setup: Some(Setup::Generated(source)), command }
}

const fn with(setup: Setup, name: &'static str, limit: f64, command: &'static str) -> Job {
    Job { name, limit, setup: Some(setup), command }
}

const QUANTO: &str = "quantize source prepared";
const FP8_BLOCK: &str = "quantize source prepared --format fp8-block";
const NVFP4: &str = "quantize source prepared --format nvfp4";
const DF11: &str = "compress source prepared --patterns patterns.json";
const DEQUANTIZE: &str = "dequantize prepared output";
const VERIFY: &str = "verify prepared --against source";

const JOBS: &[Job] = &[
    job("rename, four shards", 0.75, "rename source output --map key_map.json --max-shard-size 200MB"),
    job("rename, one file", 0.9, "rename source output --map key_map.json"),
    job("rename, rope permute", 1.0, "rename source output --to native"),
    job("rename, unstack experts", 1.0, "rename moe output --to per-expert"),
    after(
        "rename moe prepared --to per-expert",
        "rename, stack experts",
        1.0,
        "rename prepared output --to granite",
    ),
    job("rename, kept shards", 1.0, "rename source output --map key_map.json --keep-shards"),
    with(Setup::Matrix(transpose::SQUARE), "transpose, square", 2.0, transpose::COMMAND),
    with(Setup::Matrix(transpose::TALL), "transpose, tall", 2.0, transpose::COMMAND),
    with(Setup::Matrix(transpose::WIDE), "transpose, wide", 2.0, transpose::COMMAND),
    job("rename, two ranks", 1.0, "rename v4 output --ranks 2"),
    job("rename, four ranks", 1.0, "rename v4 output --ranks 4"),
    after("rename v4 prepared --ranks 4", "rename, merge four ranks", 1.0, "rename prepared output"),
    with(Setup::Distributed(Sharding::Rows), "read distributed, by rows", 1.0, "rename prepared output"),
    with(
        Setup::Distributed(Sharding::Columns),
        "read distributed, by columns",
        1.0,
        "rename prepared output",
    ),
    with(Setup::Adapter, "merge a rank-16 LoRA", 1.5, "merge source output --lora adapter"),
    after("rename source prepared --to native", "diff", 1.0, "diff source prepared --map llama"),
    after(QUANTO, "diff quanto", 1.0, "diff source prepared --max-error 0.05"),
    job("quanto e4m3", 0.65, "quantize source output"),
    job("quanto e5m2", 0.65, "quantize source output --qtype e5m2"),
    job("quanto e4m3fnuz", 0.65, "quantize source output --qtype e4m3fnuz"),
    job("quanto qint8", 1.0, "quantize source output --qtype qint8"),
    job("quanto qint4", 1.0, "quantize source output --qtype qint4"),
    job("quanto qint2", 1.0, "quantize source output --qtype qint2"),
    job("fp8-channel", 0.65, "quantize source output --format fp8-channel"),
    job("fp8-block", 0.65, "quantize source output --format fp8-block"),
    job(
        "fp8-block, compressed-tensors",
        0.65,
        "quantize source output --format fp8-block --layout compressed-tensors",
    ),
    job("fp8-block, deepseek-v4", 0.65, "quantize source output --format fp8-block --layout deepseek-v4"),
    job("fp8-comfy", 0.65, "quantize source output --format fp8-comfy"),
    job("mxfp8", 0.65, "quantize source output --format mxfp8"),
    job("mxfp4", 0.65, "quantize source output --format mxfp4"),
    job("nvfp4", 0.65, "quantize source output --format nvfp4"),
    job("nf3", 1.0, "quantize source output --format nf3"),
    job("hybrid, with scoring", 1.0, "hybrid moe output --keep-experts 4"),
    job("mxfp4 by importance", 2.0, "quantize source output --format mxfp4 --importance source.imatrix"),
    job("nvfp4 by importance", 2.0, "quantize source output --format nvfp4 --importance source.imatrix"),
    job("nf3 by importance", 2.0, "quantize source output --format nf3 --importance source.imatrix"),
    job("hybrid by importance", 2.0, "hybrid moe output --keep-experts 4 --importance moe.imatrix"),
    job("cast to f16", 1.0, "cast source output --dtype f16"),
    after(QUANTO, "dequantize quanto", 1.0, "dequantize prepared output"),
    after(FP8_BLOCK, "dequantize fp8-block", 1.0, "dequantize prepared output"),
    after(NVFP4, "dequantize nvfp4", 1.0, "dequantize prepared output"),
    job("write int4", 0.65, "quantize v4 output --format int4"),
    job("write int4, asymmetric", 0.65, "quantize v4 output --format int4 --asymmetric"),
    job("write int8", 0.8, "quantize v4 output --format int8"),
    job("write int8-convrot", 1.2, "quantize v4 output --format int8-convrot"),
    job("write nvfp4, comfy", 0.65, "quantize v4 output --format nvfp4 --layout comfy"),
    job("write mxfp8, comfy", 0.65, "quantize v4 output --format mxfp8 --layout comfy"),
    on(Published::GptOss, "write mxfp4, gpt-oss", 0.65, "quantize prepared output --format mxfp4"),
    job("write unscaled e4m3", 0.8, "cast v4 output --dtype e4m3"),
    job("GGUF, Q8_0", 1.0, "quantize wide output/model.gguf --format q8_0"),
    job("GGUF, Q4_0", 1.0, "quantize wide output/model.gguf --format q4_0"),
    after("quantize v4 prepared --format int4 --asymmetric", "read int4", 1.1, DEQUANTIZE),
    after("quantize v4 prepared --format int8", "read int8", 1.1, DEQUANTIZE),
    after("quantize v4 prepared --format int8-convrot", "read int8-convrot", 1.1, DEQUANTIZE),
    after("quantize v4 prepared --format nvfp4 --layout comfy", "read nvfp4, comfy", 1.1, DEQUANTIZE),
    after("quantize v4 prepared --format mxfp8 --layout comfy", "read mxfp8, comfy", 1.1, DEQUANTIZE),
    after("cast v4 prepared --dtype e4m3", "read unscaled e4m3", 1.1, "cast prepared output --dtype bf16"),
    on(Published::GptOssMxfp4, "read mxfp4, gpt-oss", 1.1, DEQUANTIZE),
    on(Published::Gptq, "read GPTQ", 1.1, DEQUANTIZE),
    on(Published::GptqDescAct, "read GPTQ, desc_act", 1.1, DEQUANTIZE),
    on(Published::Awq, "read AWQ", 1.1, DEQUANTIZE),
    on(Published::Nf4, "read bitsandbytes NF4", 1.1, DEQUANTIZE),
    on(Published::Bitsandbytes8, "read bitsandbytes INT8", 1.1, DEQUANTIZE),
    on(Published::Mlx, "read MLX", 1.1, DEQUANTIZE),
    on(Published::TorchAo, "read torchao FP8", 1.1, DEQUANTIZE),
    on(Published::ModelOptInt4, "read ModelOpt INT4 AWQ", 1.1, DEQUANTIZE),
    on(Published::Quark, "read Quark INT4", 1.1, DEQUANTIZE),
    after("rename source prepared --map key_map.json", "verify a rename", 1.0, VERIFY),
    after(QUANTO, "verify quanto", 1.0, VERIFY),
    after(NVFP4, "verify nvfp4", 1.0, VERIFY),
    after(DF11, "verify DF11", 1.0, VERIFY),
    job("DF11 compress", 1.15, "compress source output --patterns patterns.json"),
    after(DF11, "DF11 decompress", 1.05, "decompress prepared output"),
];

pub fn write_maps(bench: &Bench) -> Result<()> {
    let tensors = ckptforge::inspect(bench.path(SOURCE))?.tensors;
    let key_map: Map<_, _> = tensors
        .iter()
        .map(|tensor| (tensor.name.clone(), json!(tensor.name.replace("self_attn", "attn"))))
        .collect();
    fs::write(bench.path("key_map.json"), json!(key_map).to_string())?;
    let members = crate::model::LINEARS.map(|(name, _)| name);
    Ok(fs::write(bench.path("patterns.json"), json!({r"model\.layers\.\d+": members}).to_string())?)
}

pub fn table(bench: &Bench) -> Result<Vec<Row>> {
    for model in [SOURCE, MOE] {
        crate::imatrix::write(&bench.path(model), &bench.path(&format!("{model}.imatrix")))?;
    }
    print_head("job | time over cp | floor | at most | seconds | peak RSS, MiB");
    JOBS.iter().filter(|job| bench.wants(job.name)).map(|job| measure(bench, job)).collect()
}

fn measure(bench: &Bench, job: &Job) -> Result<Row> {
    const LARGER: &str = "larger";
    match job.setup {
        Some(Setup::Command(command)) => drop(bench.forge(command)?),
        Some(Setup::Generated(source)) => source.generate(&bench.path(PREPARED))?,
        Some(Setup::Distributed(sharding)) => {
            distributed::write(&bench.path(SOURCE), sharding, &bench.path(PREPARED))?
        }
        Some(Setup::Adapter) => crate::adapter::write(&bench.path(SOURCE), &bench.path(ADAPTER))?,
        Some(Setup::Matrix(shape)) => transpose::generate(shape, &bench.path(PREPARED))?,
        None => {}
    }

    bench.forge(job.command)?;
    let inputs = job.command.split(' ').filter(|word| [SOURCE, MOE, V4, WIDE, PREPARED].contains(word));
    let traffic = Traffic { inputs: inputs.collect(), output_bytes: bench.size_of(OUTPUT) };
    // cp copies the largest of what the job reads and writes.
    let mut copied = *traffic.inputs.iter().max_by_key(|input| bench.size_of(input)).ok_or("no source")?;
    if traffic.output_bytes > bench.size_of(copied) {
        fs::rename(bench.path(OUTPUT), bench.path(LARGER))?;
        copied = LARGER;
    }
    let [copy, floor, ours] = bench.interleave(bench.rounds, |which| match which {
        0 => bench.copy(copied),
        1 => traffic.time(bench),
        _ => bench.forge(job.command),
    })?;
    bench.remove(PREPARED);
    bench.remove(ADAPTER);
    bench.remove(LARGER);

    let Job { name, limit, .. } = job;
    let ratio = ours.over(&copy);
    let floor = floor.over(&copy);
    let seconds = ours.seconds();
    let rss = ours.rss_mib();
    let cells = format!("{name} | {ratio:.2} | {floor:.2} | {limit:.2} | {seconds:.2} | {rss:.0}");
    let is_met = print_row(&cells, ratio <= *limit && rss < MAX_RSS_MIB);
    Ok(Row { name, ratio, floor, limit: *limit, is_met })
}
