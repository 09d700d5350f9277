//! Models with random weights, the same every time.

use ckptforge_codec::Float;
use ckptforge_engine::{Checkpoint, Config, Spec, Tensor, document, dtype_of};
use serde::Deserialize;
use serde_json::{Map, Value};

/// A model as `mappings/demo` describes it.
#[derive(Deserialize)]
struct Description {
    config: Map<String, Value>,
    /// Shapes by name. Braces in a name stand for each of their choices.
    tensors: std::collections::BTreeMap<String, Vec<usize>>,
}

/// Weights and biases are BF16, and all else is F32. The values are bell-shaped, as real ones are.
pub fn generate(description: &str) -> Checkpoint {
    let document = document::toml_from_str(description).expect("a valid built-in table");
    let Description { config, tensors } =
        Description::deserialize(document.value).expect("a valid built-in model");
    let mut checkpoint = Checkpoint {
        config: Config::new(config),
        metadata: [("format".into(), "pt".into())].into(),
        ..Checkpoint::default()
    };
    let mut random = fastrand::Rng::with_seed(4);
    for (pattern, shape) in tensors {
        for name in bracoxide::explode(&pattern).unwrap_or(vec![pattern]) {
            let float =
                if name.ends_with(".weight") || name.ends_with(".bias") { Float::Bf16 } else { Float::F32 };
            let bell = |_| (random.f32() + random.f32() + random.f32() - 1.5) * 0.04;
            let values: Vec<f32> = (0..shape.iter().product::<usize>()).map(bell).collect();
            let spec = Spec::new(dtype_of(float), shape.clone());
            checkpoint.tensors.insert(name, Tensor::inline(spec, float.store(&values)));
        }
    }
    checkpoint
}
