//! A GGUF's blocks as lazy floats.

use std::collections::BTreeMap;
use std::ops::Range;

use ckptforge_codec::ggml::BlockType;
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{
    Dtype, Error, PlanContext, Prepared, Result, RunDiagnostics, Tensor, Transform, dtype_of, names, some_of,
};
use ckptforge_formats::decode::Output;
use ckptforge_store::gguf::TensorType;

use crate::model::{Entry, Gguf};

#[derive(Debug, thiserror::Error)]
enum Undecodable {
    #[error("ckptforge does not decode {kind}, which is the type of {}", some_of(names))]
    Type { kind: TensorType, names: Vec<String> },
    #[error("`{0}` is not one F32 value for each matrix of its NVFP4 weight")]
    GlobalScale(String),
}

impl Entry {
    /// Whether [`Entry::values`] gives its values.
    pub fn is_decodable(&self) -> bool {
        self.kind != TensorType::F8_E4M3
            && (!self.is_in_blocks() || BlockType::named(self.kind.name).is_some())
    }

    /// The values of the tensor `name`: as they are if they are plain, and otherwise decoded to F32. For NVFP4 they
    /// are without the global scale, which is another tensor.
    pub fn values(&self, name: &str) -> Result<Tensor> {
        self.scaled_values(name, None)
    }

    /// As [`Entry::values`], times what [`Gguf::take_global_scales`] has given.
    pub fn scaled_values(&self, name: &str, global_scales: Option<Tensor>) -> Result<Tensor> {
        let kind = self.kind;
        if !self.is_decodable() {
            return Err(Error::rejected(Undecodable::Type { kind, names: vec![name.into()] }));
        }
        let Some(codec) = BlockType::named(kind.name) else { return Ok(self.data.clone()) };
        let block_bytes = kind.block_bytes as u64;
        let matrices = global_scales.as_ref().map_or(1, |scales| scales.spec.values());
        let blocks_per_matrix = (self.data.spec.bytes() / block_bytes / matrices).max(1);
        let output = Output { name: name.into(), float: Float::F32, diagnostics: RunDiagnostics::default() };
        let inputs = [self.data.clone()].into_iter().chain(global_scales).collect();
        Ok(output.tensor(
            Decode { codec, block_bytes, blocks_per_matrix },
            inputs,
            &self.shape(),
            kind.block_values,
        ))
    }
}

impl Gguf {
    /// Decodes every tensor that is in blocks to `float`. NVFP4's global scales go into the values, and the scales of
    /// its activations are removed.
    pub fn decode(&mut self, float: Float, context: &mut PlanContext) -> Result<()> {
        let mut unknown: BTreeMap<TensorType, Vec<&String>> = BTreeMap::new();
        for (name, entry) in self.tensors.iter().filter(|(_, entry)| !entry.is_decodable()) {
            unknown.entry(entry.kind).or_default().push(name);
        }
        for (kind, tensors) in unknown {
            context.problem(Undecodable::Type { kind, names: names::fold(tensors) });
        }
        context.check()?;

        let in_blocks = self.tensors.iter().filter(|(_, entry)| entry.is_in_blocks());
        for (name, entry) in Vec::from_iter(in_blocks.map(|(name, entry)| (name.clone(), entry.clone()))) {
            let mut data = entry.scaled_values(&name, self.take_global_scales(&name, context)?)?;
            if float != Float::F32 {
                data = Output { name: name.as_str().into(), float, diagnostics: context.diagnostics.clone() }
                    .cast(&data);
            }
            context.changed(&format!("from {} to {}", entry.kind, dtype_of(float)), &name);
            self.tensors.insert(name, Entry::plain(data).expect("GGUF has every float type"));
        }
        Ok(())
    }

    /// Removes the scales that lie beside the tensor `name` if that is NVFP4, and returns those of its matrices.
    pub fn take_global_scales(&mut self, name: &str, context: &mut PlanContext) -> Result<Option<Tensor>> {
        let weight = self.tensors.get(name).filter(|weight| weight.kind == TensorType::NVFP4);
        let Some((module, shape)) = names::module_of_weight(name).zip(weight.map(Entry::shape)) else {
            return Ok(None);
        };
        if self.tensors.remove(&format!("{module}.input_scale")).is_some() {
            context.changed("activation scales removed", module);
        }
        let Some((name, scales)) = self.tensors.remove_entry(&format!("{module}.scale")) else {
            return Ok(None);
        };
        let matrices: usize = shape.iter().rev().skip(2).product();
        let spec = &scales.data.spec;
        if spec.dtype != Dtype::F32 || spec.values() == 0 || ![1, matrices as u64].contains(&spec.values()) {
            return Err(Error::rejected(Undecodable::GlobalScale(name)));
        }
        Ok(Some(scales.data))
    }
}

/// A unit is a block. The inputs are the blocks, and maybe a global scale for each matrix.
struct Decode {
    codec: BlockType,
    block_bytes: u64,
    blocks_per_matrix: u64,
}

impl Transform for Decode {
    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let blocks = inputs[0].read(units.start * self.block_bytes..units.end * self.block_bytes)?;
        self.codec.decode(Isa::current(), &blocks, outputs[0]);
        let Some(global_scales) = inputs.get(1).filter(|_| !units.is_empty()) else { return Ok(()) };
        let first = units.start / self.blocks_per_matrix;
        let scales =
            Float::F32.load(&global_scales.read_values(first..units.end.div_ceil(self.blocks_per_matrix))?);
        let unit_bytes = outputs[0].len() / (units.end - units.start) as usize;
        for (block, values) in units.zip(outputs[0].chunks_exact_mut(unit_bytes)) {
            let scale = scales[(block / self.blocks_per_matrix - first) as usize];
            for value in values.as_chunks_mut().0 {
                *value = (f32::from_le_bytes(*value) * scale).to_le_bytes();
            }
        }
        Ok(())
    }
}
