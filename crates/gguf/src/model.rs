//! A model as a GGUF file has it: typed keys, and tensors under llama.cpp's or ComfyUI's names.

use std::collections::BTreeMap;

use ckptforge_engine::Tensor;
use ckptforge_store::gguf::{Keys, TensorType, Value};

pub const ARCHITECTURE: &str = "general.architecture";

#[derive(Clone, Default)]
pub struct Gguf {
    /// Without the keys that only describe the files: alignment, splits and ckptforge's record.
    pub keys: Keys,
    pub tensors: BTreeMap<String, Entry>,
}

/// One tensor of a GGUF.
#[derive(Clone)]
pub struct Entry {
    pub kind: TensorType,
    /// Its bytes, in the dtype and shape that [`TensorType::stored`] gives.
    pub data: Tensor,
    /// The weights that it was made from, which patterns may name too. Empty if it was read from a GGUF.
    pub sources: Vec<String>,
    /// Whether the loader needs it in this type, as it needs norms in F32, so that no mix or cast may change it.
    pub keeps_type: bool,
}

impl Gguf {
    pub fn architecture(&self) -> Option<&str> {
        self.keys.get(ARCHITECTURE)?.as_str()
    }

    /// The keys that decide what the model computes. The others say what it is called, or how it was quantised.
    pub fn decisive_keys(&self) -> impl Iterator<Item = (&String, &Value)> {
        let describes = |name: &str| name.starts_with("general.") || name.starts_with("quantize.");
        self.keys.iter().filter(move |(name, _)| *name == ARCHITECTURE || !describes(name))
    }

    /// The key `<architecture>.<name>`.
    pub fn own_key(&self, name: &str) -> Option<&Value> {
        self.keys.get(&format!("{}.{name}", self.architecture()?))
    }
}

impl Entry {
    /// A tensor as it is. `None` if GGUF has no type for its dtype.
    pub fn plain(data: Tensor) -> Option<Entry> {
        let kind = TensorType::of_dtype(data.spec.dtype)?;
        Some(Entry { kind, data, sources: Vec::new(), keeps_type: false })
    }

    /// The shape of its values, in PyTorch's order.
    pub fn shape(&self) -> Vec<usize> {
        self.kind.shape_of(&self.data.spec.shape)
    }

    pub fn is_in_blocks(&self) -> bool {
        self.kind.dtype().is_none()
    }
}
