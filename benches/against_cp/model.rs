//! The models to time: the user's, or generated ones with the layers of SmolLM2-360M and of Granite.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use half::bf16;
use safetensors::{Dtype, View};

use crate::Result;

const WIDTH: usize = 960;

pub const LINEARS: [(&str, [usize; 2]); 7] = [
    ("self_attn.q_proj", [WIDTH, WIDTH]),
    ("self_attn.k_proj", [320, WIDTH]),
    ("self_attn.v_proj", [320, WIDTH]),
    ("self_attn.o_proj", [WIDTH, WIDTH]),
    ("mlp.gate_proj", [2560, WIDTH]),
    ("mlp.up_proj", [2560, WIDTH]),
    ("mlp.down_proj", [WIDTH, 2560]),
];

/// Made only when it is written. A child's peak RSS counts ours, which must stay small.
struct Random {
    shape: Vec<usize>,
    seed: u64,
}

impl View for Random {
    fn dtype(&self) -> Dtype {
        Dtype::BF16
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        // A logistic distribution: bell-shaped, with the heavier tails of real weights.
        let mut random = fastrand::Rng::with_seed(self.seed);
        let mut value = || (1.0 / random.f32().clamp(1e-7, 0.999_999_9) - 1.0).ln() * 0.05;
        (0..self.data_len() / 2).flat_map(|_| bf16::from_f32(value()).to_le_bytes()).collect()
    }

    fn data_len(&self) -> usize {
        2 * self.shape.iter().product::<usize>()
    }
}

/// Puts the weights and the config in `folder`.
pub fn provide(model: Option<&Path>, shapes: Shapes, folder: &Path) -> Result<()> {
    fs::create_dir(folder)?;
    let Some(model) = model else { return generate(shapes, folder) };
    for entry in fs::read_dir(model)? {
        let name = entry?.file_name();
        if name == "config.json" || name.to_string_lossy().contains(".safetensors") {
            fs::copy(model.join(&name), folder.join(&name))?;
        }
    }
    Ok(())
}

type Shapes = Vec<(String, Vec<usize>)>;

pub fn llama() -> Shapes {
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), vec![2048, WIDTH]),
        ("model.norm.weight".to_owned(), vec![WIDTH]),
    ];
    for layer in 0..36 {
        let norms = ["input_layernorm", "post_attention_layernorm"].map(|name| (name, vec![WIDTH]));
        let modules = LINEARS.map(|(name, shape)| (name, shape.to_vec())).into_iter().chain(norms);
        shapes.extend(modules.map(|(name, shape)| (format!("model.layers.{layer}.{name}.weight"), shape)));
    }
    shapes
}

pub fn granite() -> Shapes {
    let parts = [
        ("input_linear", vec![16, 512, 512]),
        ("output_linear", vec![16, 512, 256]),
        ("router.layer", vec![16, 512]),
    ];
    let layer = |layer: usize| {
        parts
            .clone()
            .map(|(name, shape)| (format!("model.layers.{layer}.block_sparse_moe.{name}.weight"), shape))
    };
    (0..48).flat_map(layer).collect()
}

fn generate(shapes: Shapes, folder: &Path) -> Result<()> {
    let tensors = shapes.into_iter().zip(1..).map(|((name, shape), seed)| (name, Random { shape, seed }));
    safetensors::serialize_to_file(tensors, None, &folder.join("model.safetensors"))?;
    Ok(fs::write(folder.join("config.json"), r#"{"model_type": "llama", "head_dim": 64}"#)?)
}
