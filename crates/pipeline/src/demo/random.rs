//! Models with random weights, the same every time.

use ckptforge_codec::Float;
use ckptforge_engine::{Checkpoint, Config, Spec, Tensor, dtype_of};
use serde_json::Value;

/// A tensor's name and shape.
pub type NamedShape<'a> = (&'a str, &'a [usize]);

pub struct RandomModel {
    pub checkpoint: Checkpoint,
    random: fastrand::Rng,
}

impl RandomModel {
    pub fn new(config: Value) -> RandomModel {
        let config = Config::new(config.as_object().cloned().unwrap_or_default());
        let checkpoint =
            Checkpoint { config, metadata: [("format".into(), "pt".into())].into(), ..Checkpoint::default() };
        RandomModel { checkpoint, random: fastrand::Rng::with_seed(4) }
    }

    /// Weights are BF16 and all else is F32. The values are bell-shaped, as real ones are.
    pub fn add(&mut self, prefix: &str, tensors: &[NamedShape]) {
        for (name, shape) in tensors {
            let float = if name.ends_with(".weight") { Float::Bf16 } else { Float::F32 };
            let bell = |_| (self.random.f32() + self.random.f32() + self.random.f32() - 1.5) * 0.04;
            let values: Vec<f32> = (0..shape.iter().product::<usize>()).map(bell).collect();
            let tensor = Tensor::inline(Spec::new(dtype_of(float), *shape), float.store(&values));
            self.checkpoint.tensors.insert(format!("{prefix}{name}"), tensor);
        }
    }
}
