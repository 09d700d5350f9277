//! What is timed, and the most that each job may take, in units of `cp`.

use std::fs;
use std::path::Path;

use serde_json::{Map, json};

use crate::Result;

/// Folders, as the commands below name them.
pub const SOURCE: &str = "source";
pub const MOE: &str = "moe";
pub const PREPARED: &str = "prepared";
pub const OUTPUT: &str = "output";

pub struct Job {
    pub name: &'static str,
    pub limit: f64,
    /// Makes the job's source, and is not timed.
    pub setup: Option<&'static str>,
    pub command: &'static str,
}

const fn job(name: &'static str, limit: f64, command: &'static str) -> Job {
    Job { name, limit, setup: None, command }
}

const fn after(setup: &'static str, job: Job) -> Job {
    Job { setup: Some(setup), ..job }
}

pub const JOBS: &[Job] = &[
    job("rename, one file", 1.05, "rename source output --map key_map.json"),
    job("rename, four shards", 1.05, "rename source output --map key_map.json --max-shard-size 200MB"),
    job("rename with the rope permute", 1.05, "rename source output --to native"),
    job("unstack experts", 1.05, "rename moe output --to per-expert"),
    after(
        "rename moe prepared --to per-expert",
        job("stack experts", 1.05, "rename prepared output --to granite"),
    ),
    job("quantize quanto", 0.9, "quantize source output"),
    job("quantize quanto e5m2", 1.2, "quantize source output --qtype e5m2"),
    job("quantize quanto e4m3fnuz", 1.2, "quantize source output --qtype e4m3fnuz"),
    job("quantize quanto qint8", 1.2, "quantize source output --qtype qint8"),
    job("quantize quanto qint4", 1.2, "quantize source output --qtype qint4"),
    job("quantize quanto qint2", 1.2, "quantize source output --qtype qint2"),
    job("quantize fp8-channel", 1.2, "quantize source output --format fp8-channel"),
    job("quantize fp8-block", 1.2, "quantize source output --format fp8-block"),
    job("quantize fp8-comfy", 1.2, "quantize source output --format fp8-comfy"),
    job("quantize mxfp8", 0.9, "quantize source output --format mxfp8"),
    job("quantize mxfp4", 1.2, "quantize source output --format mxfp4"),
    job("quantize nvfp4", 1.2, "quantize source output --format nvfp4"),
    job("quantize nf3", 1.8, "quantize source output --format nf3"),
    after(
        "quantize source prepared --format fp8-block",
        job("dequantize fp8-block", 1.2, "dequantize prepared output"),
    ),
    after(
        "quantize source prepared --format nvfp4",
        job("dequantize nvfp4", 1.2, "dequantize prepared output"),
    ),
    job("cast to f16", 1.2, "cast source output --dtype f16"),
    job("hybrid, with scoring", 1.8, "hybrid moe output --keep-experts 4"),
    job("DF11 compress", 1.6, "compress source output --patterns patterns.json"),
    after(
        "compress source prepared --patterns patterns.json",
        job("DF11 decompress", 1.6, "decompress prepared output"),
    ),
];

pub fn write_maps(folder: &Path) -> Result<()> {
    let tensors = ckptforge::inspect(folder.join(SOURCE))?.tensors;
    let key_map: Map<_, _> = tensors
        .iter()
        .map(|tensor| (tensor.name.clone(), json!(tensor.name.replace("self_attn", "attn"))))
        .collect();
    fs::write(folder.join("key_map.json"), json!(key_map).to_string())?;
    let members = crate::model::LINEARS.map(|(name, _)| name);
    Ok(fs::write(folder.join("patterns.json"), json!({r"model\.layers\.\d+": members}).to_string())?)
}
