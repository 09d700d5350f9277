//! A pipeline's model_index.json and its components, and all-in-one files.

use ckptforge_pipeline::{Progress, Recipe, convert, inspect};

use crate::bundle::{self, file};
use crate::runs::{self, Outcome};

const INDEX: &str = r#"{"_class_name": "FluxPipeline", "transformer": ["diffusers", "FluxTransformer2DModel"],
"text_encoder": ["transformers", "T5EncoderModel"], "scheduler": ["diffusers", "S"], "image_encoder": [null, null]}"#;

const DENOISER: &str = "transformer_blocks.0.attn.to_q.weight BF16 32,32\nx_embedder.weight BF16 32,8\n";
const ENCODER: &str = "encoder.block.0.layer.0.SelfAttention.q.weight BF16 8,32\nshared.weight BF16 4,32\n";

const ALL_IN_ONE: &str = "model.diffusion_model.double_blocks.0.img_attn.qkv.weight BF16 24,32
text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q.weight BF16 8,32
vae.decoder.conv_in.weight BF16 2,2,3,3
";

const RECIPES: [&str; 2] = [
    "stage = [{ kind = 'quantize', qtype = 'qint8' }, { kind = 'cast', dtype = 'f16' }]",
    "component = 'denoiser'\nstage = [{ kind = 'rename', add-prefix = 'p' }]",
];

pub fn seeds() -> Vec<Vec<u8>> {
    let pipeline = [
        file("src/model_index.json", INDEX),
        file("src/README.md", "---\nlicense: mit\n---\n"),
        file("src/transformer/diffusion_pytorch_model.tensors", DENOISER),
        file("src/transformer/config.json", r#"{"_class_name": "FluxTransformer2DModel"}"#),
        file("src/text_encoder/model.tensors", ENCODER),
        file("src/text_encoder/config.json", r#"{"model_type": "t5", "architectures": ["T5EncoderModel"]}"#),
        file("src/scheduler/scheduler_config.json", "{}"),
    ];
    let sources = [pipeline.concat(), file("src/all.tensors", ALL_IN_ONE)];
    let with_recipes =
        |source: &Vec<u8>| RECIPES.map(|text| [source.clone(), file("recipe.toml", text)].concat());
    sources.iter().flat_map(with_recipes).collect()
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    runs::blaming_input(inspect("src"))?;
    let recipe = runs::blaming_input(Recipe::from_file("recipe.toml", &[]))?;
    runs::clear_output();
    runs::check_output(convert("src", "out", &recipe, &runs::options(), &Progress::default()))?;
    // Made-up values may be NaN, which verify is right to report.
    let _ = runs::verify("out", Some("src"), None);
    Ok(())
}
