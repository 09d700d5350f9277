//! MXFP4 and NVFP4 weights as llama.cpp's blocks, with no value rounded again.

use std::ops::Range;

use ckptforge_codec::Number;
use ckptforge_codec::ggml::BlockType;
use ckptforge_engine::{Dtype, Prepared, Result, Spec, Tensor, Transform, Units, clipped};
use ckptforge_formats::decode::{Form, Grid, View};
use ckptforge_formats::{Element, Purpose, Quantized, ScaleUse};
use ckptforge_store::gguf::TensorType;

use super::error::FamilyError;

/// An FP4 weight whose codes and scales are those of one of llama.cpp's types.
pub struct Fp4 {
    pub kind: TensorType,
    /// The tensor for all of the weight's values, if it has one.
    pub global_scale: Option<Tensor>,
    pub input_scale: Option<Tensor>,
    /// Whether those two hold the reciprocals of the factors that llama.cpp reads.
    pub scales_divide: bool,
    name: String,
    shape: Vec<usize>,
    codes: Tensor,
    scales: Tensor,
}

impl Fp4 {
    /// Whether `weight` has FP4 codes in rows. A stack of experts has, though it is an [`Fp4`] only once it is taken apart.
    pub fn has_codes(weight: &Quantized) -> bool {
        weight.scheme.element == Element::Fp4
    }

    pub fn of(name: &str, weight: &Quantized) -> Option<Fp4> {
        let canonical = weight.canonical(name).ok()?;
        let Form::Scaled { arithmetic, global } = canonical.form else { return None };
        if arithmetic.number != Number::E2m1
            || canonical.view != View::Plain
            || canonical.column_scales.is_some()
        {
            return None;
        }
        let kind = match (arithmetic.grid, canonical.scales.spec.dtype) {
            (Grid::Span(32), Dtype::U8 | Dtype::F8_E8M0) if global.is_none() => TensorType::MXFP4,
            (Grid::Span(16), Dtype::F8_E4M3) => TensorType::NVFP4,
            _ => return None,
        };
        let is_one_float = |scale: &&Tensor| scale.spec.values() == 1 && scale.spec.float().is_some();
        if global.as_ref().is_some_and(|global| !is_one_float(&global)) {
            return None;
        }
        Some(Fp4 {
            kind,
            global_scale: global,
            input_scale: weight.piece(Purpose::InputScale).filter(is_one_float).cloned(),
            scales_divide: arithmetic.scale_use == ScaleUse::DivideByGlobal,
            name: clipped(name),
            shape: canonical.shape,
            codes: canonical.codes,
            scales: canonical.scales,
        })
    }

    /// The rows of blocks, or `None` if a row is no whole number of blocks.
    pub fn blocks(&self) -> Option<Tensor> {
        let (dtype, shape) = self.kind.stored(&self.shape)?;
        let spec = Spec::new(dtype, shape);
        let block_bytes = self.kind.block_bytes as u64;
        let code_bytes = self.kind.block_values as u64 / 2;
        let repack = Repack {
            name: self.name.clone(),
            codec: BlockType::named(self.kind.name)?,
            code_bytes,
            scale_bytes: block_bytes - code_bytes,
        };
        let units = Units { count: spec.bytes() / block_bytes, cost: block_bytes };
        let inputs = [self.codes.clone(), self.scales.clone()];
        let [blocks] = Tensor::computed(repack, inputs, units, [(spec, block_bytes)]);
        Some(blocks)
    }
}

/// A unit is a block, which has so many bytes of codes and of scales.
struct Repack {
    name: String,
    codec: BlockType,
    code_bytes: u64,
    scale_bytes: u64,
}

impl Transform for Repack {
    fn run(&self, inputs: &[Prepared], blocks: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let codes = inputs[0].read(blocks.start * self.code_bytes..blocks.end * self.code_bytes)?;
        let scales = inputs[1].read(blocks.start * self.scale_bytes..blocks.end * self.scale_bytes)?;
        // E8M0's NaN is 0xFF. E4M3's is 0x7F, and 0x80 is its -0, after which come the negative numbers.
        let is_unfit = |scale: &u8| {
            if self.codec == BlockType::MXFP4 { *scale == 0xFF } else { *scale == 0x7F || *scale > 0x80 }
        };
        if scales.iter().any(is_unfit) {
            return Err(FamilyError::UnfitScale(self.name.clone()).into());
        }
        self.codec.repack(&codes, &scales, outputs[0]);
        Ok(())
    }
}
