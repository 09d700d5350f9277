//! The demo's diffusion samples, with the components that they lack.

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::support::*;

pub const DENOISER: &str = "model.diffusion_model.";
pub const T5: &str = "text_encoders.t5xxl.transformer.";
pub const CLIP: &str = "text_encoders.clip_l.transformer.";

/// The demo runs once, for all tests.
static FILES: LazyLock<Vec<(String, Vec<u8>)>> = LazyLock::new(|| {
    let sandbox = Sandbox::new();
    sandbox.ok("demo try");
    let names = sandbox.contents("try").into_iter().map(|(_, name)| name);
    let wanted = names.filter(|name| name.starts_with("pipeline/") || name.starts_with("all-in-one"));
    let wanted = wanted.filter(|name| !name.ends_with("ckptforge.json"));
    wanted.map(|name| (name.clone(), sandbox.read(&format!("try/{name}")))).collect()
});

pub fn prefixed(prefix: &str, model: Model) -> Model {
    model.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)).collect()
}

pub fn under(prefix: &str, model: &Model) -> Model {
    let own = model
        .iter()
        .filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?.to_owned(), tensor.clone())));
    own.collect()
}

pub fn clip() -> Model {
    let embeddings = ["embeddings.token_embedding.weight", "embeddings.position_embedding.weight"];
    let mut model = model_of(embeddings.into_iter().chain(["encoder.layers.0.mlp.fc1.weight"]), &[32, 32]);
    model.extend(model_of(["final_layer_norm.weight"], &[32]));
    model
}

fn vae() -> Model {
    model_of(["decoder.mid_block.attentions.0.to_q.weight"], &[32, 32])
}

/// Has `pipeline/`, with a VAE and a tokenizer too, and `all-in-one.safetensors`, with a VAE and CLIP.
pub fn samples() -> Sandbox {
    let sandbox = Sandbox::new();
    for (name, bytes) in FILES.iter() {
        sandbox.write(name, bytes);
    }
    sandbox.save("pipeline/vae/diffusion_pytorch_model.safetensors", &vae());
    sandbox.write_json("pipeline/vae/config.json", json!({"_class_name": "AutoencoderKL"}));
    sandbox.write("pipeline/tokenizer/vocab.json", "{}");
    sandbox.edit_json("pipeline/model_index.json", |index| {
        index["vae"] = json!(["diffusers", "AutoencoderKL"]);
        index["tokenizer"] = json!(["transformers", "CLIPTokenizer"]);
        index["image_encoder"] = json!([null, null]);
    });
    let mut whole = sandbox.load("all-in-one.safetensors");
    whole.extend(prefixed("vae.", vae()));
    whole.extend(prefixed(&format!("{CLIP}text_model."), clip()));
    sandbox.save("all-in-one.safetensors", &whole);
    sandbox
}

pub fn status<'a>(report: &'a Value, loader: &str) -> &'a str {
    report["compatibility"][loader]["status"].as_str().unwrap_or("absent")
}

/// The names of the components that have quantised weights.
pub fn quantized(report: &Value) -> Vec<&str> {
    let components = report["components"].as_array().unwrap().iter();
    components.filter(|one| one["layouts"] != json!([])).map(|one| one["name"].as_str().unwrap()).collect()
}
