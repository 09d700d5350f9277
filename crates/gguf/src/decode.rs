//! A GGUF's blocks as lazy floats.

use std::ops::Range;

use ckptforge_codec::ggml::BlockType;
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{Error, Prepared, Result, RunDiagnostics, Tensor, Transform, clipped};
use ckptforge_formats::decode::Output;
use ckptforge_store::gguf::TensorType;

use crate::model::Entry;

#[derive(Debug, thiserror::Error)]
#[error("`{name}` is {kind}, which ckptforge does not decode")]
struct NotDecoded {
    name: String,
    kind: TensorType,
}

impl Entry {
    /// The values of the tensor `name`: as they are if they are plain, and otherwise decoded to F32.
    pub fn values(&self, name: &str) -> Result<Tensor> {
        if !self.is_in_blocks() {
            return Ok(self.data.clone());
        }
        let kind = self.kind;
        let codec = BlockType::named(kind.name)
            .ok_or_else(|| Error::rejected(NotDecoded { name: clipped(name), kind }))?;
        let output = Output { name: name.into(), float: Float::F32, diagnostics: RunDiagnostics::default() };
        let decode = Decode { codec, block_bytes: kind.block_bytes as u64 };
        Ok(output.tensor(decode, vec![self.data.clone()], &self.shape(), kind.block_values))
    }
}

/// A unit is a block.
struct Decode {
    codec: BlockType,
    block_bytes: u64,
}

impl Transform for Decode {
    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let blocks = inputs[0].read(units.start * self.block_bytes..units.end * self.block_bytes)?;
        self.codec.decode(Isa::current(), &blocks, outputs[0]);
        Ok(())
    }
}
