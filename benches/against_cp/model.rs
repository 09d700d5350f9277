//! The models to time: the user's, or generated ones with the layers of SmolLM2-360M, Granite and V4.

use std::fs::{self, File};
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use half::bf16;

use crate::error::Result;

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

/// Copies the weights and the config of `model` to `folder`, or generates a model of `shapes` there.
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

pub type Shapes = Vec<(String, Vec<usize>)>;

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

/// V4's attention and experts under their native names. The other models' heads do not divide among four ranks.
pub fn deepseek_v4() -> Shapes {
    let attention =
        [("wq_a", [512, 1024]), ("wq_b", [4096, 512]), ("wo_a", [2048, 1024]), ("wo_b", [1024, 2048])];
    let mut shapes: Shapes =
        ["embed.weight", "head.weight"].map(|name| (name.into(), vec![8192, 1024])).into();
    for layer in 0..10 {
        shapes.push((format!("layers.{layer}.attn.attn_sink"), vec![16]));
        shapes.extend(
            attention.map(|(name, shape)| (format!("layers.{layer}.attn.{name}.weight"), shape.to_vec())),
        );
        for expert in 0..16 {
            let name = |part| format!("layers.{layer}.ffn.experts.{expert}.{part}.weight");
            shapes.extend([
                (name("w1"), vec![512, 1024]),
                (name("w3"), vec![512, 1024]),
                (name("w2"), vec![1024, 512]),
            ]);
        }
    }
    shapes
}

/// Describes one tensor of `tenths` times 0.8 GB.
pub fn one_tensor(tenths: usize) -> Shapes {
    vec![("model.layers.0.mlp.up_proj.weight".into(), vec![tenths * 25_000, 16_000])]
}

/// Describes `tenths` times 15,000 small tensors.
pub fn many_tensors(tenths: usize) -> Shapes {
    let name = |index: usize| {
        let layer = index / 750;
        let expert = index % 750 / 3;
        let projection = ["gate", "up", "down"][index % 3];
        format!("model.layers.{layer}.mlp.experts.{expert}.{projection}_proj.weight")
    };
    (0..tenths * 15_000).map(|index| (name(index), vec![128, 128])).collect()
}

fn generate(shapes: Shapes, folder: &Path) -> Result<()> {
    write_weights(shapes, &folder.join("model.safetensors"))?;
    Ok(fs::write(folder.join("config.json"), r#"{"model_type": "llama", "head_dim": 64}"#)?)
}

/// Writes BF16 tensors of random values. The file is streamed, because a child's peak RSS starts at this process's
/// RSS, which must therefore stay small.
pub fn write_weights(shapes: Shapes, path: &Path) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    file.write_all(b"--------{\"__metadata__\":{\"format\":\"pt\"}")?;
    let mut size = 0;
    for (name, shape) in shapes {
        let start = size;
        size += 2 * shape.iter().product::<usize>();
        write!(file, r#","{name}":{{"dtype":"BF16","shape":{shape:?},"data_offsets":[{start},{size}]}}"#)?;
    }
    let end = file.stream_position()? + 1;
    write!(file, "}}{}", " ".repeat((end.next_multiple_of(8) - end) as usize))?;

    // A logistic distribution: bell-shaped, with the heavier tails of real weights. The values repeat
    // with a prime period, so that no two rows are alike.
    let mut random = fastrand::Rng::with_seed(1);
    let mut value = || (1.0 / random.f32().clamp(1e-7, 0.999_999_9) - 1.0).ln() * 0.05;
    let values: Vec<u8> = (0..1_000_003).flat_map(|_| bf16::from_f32(value()).to_le_bytes()).collect();
    (0..size)
        .step_by(values.len())
        .try_for_each(|at| file.write_all(&values[..values.len().min(size - at)]))?;
    file.rewind()?;
    file.write_all(&(end.next_multiple_of(8) - 8).to_le_bytes())?;
    Ok(file.flush()?)
}
