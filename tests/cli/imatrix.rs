//! Writes imatrix files for tests, from llama.cpp's description of its two formats.

use safetensors::Dtype;

use crate::support::*;

/// A GGUF file of this `general.type`, with F32 tensors.
pub fn gguf(kind: &str, tensors: &Model) -> Vec<u8> {
    let long = |number: usize| (number as u64).to_le_bytes().to_vec();
    let short = |number: usize| (number as u32).to_le_bytes().to_vec();
    let text = |text: &str| [long(text.len()), text.into()].concat();
    let mut parts = vec![b"GGUF".to_vec(), short(3), long(tensors.len()), long(2)];
    parts.extend([text("imatrix.datasets"), short(9), short(8), long(1), text("text.txt")]);
    parts.extend([text("general.type"), short(8), text(kind)]);
    let mut offset = 0;
    for (name, tensor) in tensors {
        parts.extend([text(name), short(tensor.shape.len())]);
        parts.extend(tensor.shape.iter().rev().map(|side| long(*side)));
        parts.extend([short(0), long(offset)]);
        offset += tensor.data.len().next_multiple_of(32);
    }
    let mut bytes = parts.concat();
    for tensor in tensors.values() {
        bytes.resize(bytes.len().next_multiple_of(32), 0);
        bytes.extend(&tensor.data);
    }
    bytes
}

/// For each of llama.cpp's weights, a row of sums for each expert.
#[derive(Clone, Default)]
pub struct Imatrix(pub Model);

impl Imatrix {
    /// Adds sums that differ widely from column to column, as real ones do.
    pub fn with(mut self, layer: usize, keys: &[&str], shape: [usize; 2]) -> Imatrix {
        for key in keys {
            let name = format!("blk.{layer}.{key}.weight");
            let seeds = Tensor::random(&name, Dtype::F32, &shape).values();
            let sums: Vec<f32> = seeds.iter().map(|seed| (50.0 * seed).exp()).collect();
            self.0.insert(name, Tensor::new(Dtype::F32, &shape, &sums));
        }
        self
    }

    pub fn of_llama() -> Imatrix {
        let keys = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up"];
        (0..2).fold(Imatrix::default(), |all, layer| {
            all.with(layer, &keys, [1, 64]).with(layer, &["ffn_down"], [1, 160])
        })
    }

    pub fn with_experts(self, layer: usize, count: usize, [hidden, width]: [usize; 2]) -> Imatrix {
        self.with(layer, &["ffn_gate_exps", "ffn_up_exps"], [count, hidden]).with(
            layer,
            &["ffn_down_exps"],
            [count, width],
        )
    }

    /// Makes it so that no token has reached `expert`.
    pub fn without_tokens(mut self, layer: usize, expert: usize) -> Imatrix {
        for (_, sums) in self.0.iter_mut().filter(|(name, _)| name.starts_with(&format!("blk.{layer}."))) {
            let bytes = 4 * sums.shape[1];
            sums.data[expert * bytes..][..bytes].fill(0);
        }
        self
    }

    pub fn gguf(&self) -> Vec<u8> {
        let mut tensors = Model::new();
        for (name, sums) in &self.0 {
            let count = |row: &[f32]| if row[0] == 0.0 { 0.0 } else { 1.0 };
            let counts: Vec<f32> = sums.values().chunks(sums.shape[1]).map(count).collect();
            tensors.insert(format!("{name}.counts"), Tensor::new(Dtype::F32, &[counts.len(), 1], &counts));
            tensors.insert(format!("{name}.in_sum2"), sums.clone());
        }
        gguf("imatrix", &tensors)
    }

    /// The format before GGUF, which has ones for an expert that had no token.
    pub fn older(&self) -> Vec<u8> {
        let short = |number: usize| (number as u32).to_le_bytes().to_vec();
        let mut parts = vec![short(self.0.len())];
        for (name, sums) in &self.0 {
            parts.extend([short(name.len()), name.clone().into(), short(1), short(sums.data.len() / 4)]);
            parts.extend(
                sums.values().iter().map(|sum| if *sum == 0.0 { 1f32 } else { *sum }.to_le_bytes().to_vec()),
            );
        }
        parts.concat()
    }
}
