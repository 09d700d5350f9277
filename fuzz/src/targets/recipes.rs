//! Recipes and jobs files, together with the model and the config that they run on.

use std::path::Path;

use ckptforge_pipeline::{Jobs, Progress, Recipe, Selection};

use crate::bundle::{self, file};
use crate::models::{DENSE, STACKED, WIDE, converted, model};
use crate::runs::{self, Outcome};

const CHAINS: [(&str, &str); 7] = [
    (
        DENSE,
        "{ kind = 'rename', map = 'llama', to = 'native', param = { head_dim = 4 } }, { kind = 'cast', dtype = 'f32' }",
    ),
    (DENSE, "{ kind = 'quantize', format = 'nvfp4', include = 'self_attn' }, { kind = 'compress' }"),
    (DENSE, "{ kind = 'rename', drop = 'lm_head', strip-prefix = 'model', sub = ['mlp', 'ffn'] }"),
    (STACKED, "{ kind = 'hybrid', fit = '1MB', kept-format = 'mxfp4' }"),
    (STACKED, "{ kind = 'rename', map = 'experts', to = 'stacked-transposed' }"),
    (
        STACKED,
        "{ kind = 'quantize', format = 'fp8-channel' }, { kind = 'rename', map = 'experts', to = 'stacked' }",
    ),
    (WIDE, "{ kind = 'quantize', qtype = 'qint2' }, { kind = 'dequantize', dtype = 'f16' }"),
];

const FORMATS: [&str; 8] = [
    "qtype = 'qint8'",
    "format = 'fp8-block'",
    "format = 'fp8-block'\nlayout = 'deepseek-v4'",
    "format = 'fp8-comfy'",
    "format = 'mxfp8'",
    "format = 'mxfp4'\nlayout = 'modelopt'",
    "format = 'nvfp4'",
    "format = 'nf3'",
];

const JOBS: &str = "[defaults]\ndst = 'outs/{name}'\nrecipe = 'recipe.toml'\nmax-shard-size = '1kB'
[[job]]\nsrc = ['s?c']\nset = 'cast.dtype=f32'
[[job]]\nname = 'one'\nsrc = 'src'\ndst = 'one.safetensors'\nrecipe = { stage = [{ kind = 'quantize' }] }";

pub fn seeds() -> Vec<Vec<u8>> {
    let recipe = |stages: &str| file("recipe.toml", format!("stage = [{stages}]\n"));
    let chains = CHAINS.map(|(listing, stages)| [recipe(stages), model("src", listing)].concat());
    let quantized = FORMATS.map(|format| {
        let source = converted("src", DENSE, &format!("kind = 'quantize'\n{format}"), false);
        [recipe("{ kind = 'rename', sub = ['mlp', 'ffn'] }, { kind = 'dequantize' }"), source].concat()
    });
    let jobs =
        [file("jobs.toml", JOBS), recipe("{ kind = 'cast', dtype = 'f16' }"), model("src", WIDE)].concat();
    chains.into_iter().chain(quantized).chain([jobs]).collect()
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    if Path::new("jobs.toml").exists() {
        let selection = Selection { keep_going: true, ..Selection::default() };
        let report = Jobs::read("jobs.toml".as_ref())
            .and_then(|jobs| jobs.run(&runs::options(), &selection, &Progress::default(), &|_| ()));
        let errors = runs::blaming_input(report)?.jobs.into_iter().flat_map(|job| job.errors);
        return runs::fail_with_first(errors);
    }
    let recipe = runs::blaming_input(Recipe::from_file("recipe.toml", &[]))?;
    let _ = runs::verify("src", None, None);
    runs::convert("src", &recipe)?;
    // Made-up codes may be NaN, which verify is right to report.
    let _ = runs::verify("out", Some("src"), None);
    Ok(())
}
