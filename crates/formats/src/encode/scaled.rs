//! Eight-bit codes with a scale for each row, block or tensor.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::ruin::RuinCheck;
use ckptforge_codec::scaled::{self, Rule, Scale};
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{Dtype, Prepared, Result, Scan, Spec, SpecFields, Tensor, Transform, Units};

use super::amax::Amax;
use super::source::{BLOCK_FACTOR, Source, Unencoded, dtype_of_codes};
use crate::layout::Layout;
use crate::scheme::Granularity;
use crate::spans::split_at_spans;

/// A longer row is scanned first and encoded in parts, so that memory does not grow with it.
const MAX_ROW_VALUES: u64 = 1 << 18;

const ZERO_SCALES: &str = "rows that are zero, or too small for their dtype, got scale 0 and decode to zeros (quanto would write NaN) in";

#[derive(Clone)]
struct Encoder {
    source: Source,
    rule: Rule,
    scale_dtype: Dtype,
}

/// Returns the codes and the scales.
pub(super) fn encode(weight: Unencoded, rule: Rule, layout: &Layout) -> [Tensor; 2] {
    let SpecFields { dtype, ref shape } = *weight.tensor.spec;
    let scale_dtype = match rule {
        Rule::Quanto(_) | Rule::CompressedTensors | Rule::CompressedTensorsInt8 => dtype,
        Rule::Transformers | Rule::Comfy | Rule::ComfyInt8 => Dtype::F32,
        Rule::PowerOfTwo if layout.slots[1].dtypes == [Dtype::F32] => Dtype::F32,
        Rule::PowerOfTwo => Dtype::F8_E8M0,
    };
    let encoder = Encoder { source: weight.source.clone(), rule, scale_dtype };
    let scale_shape = match (layout.scheme.granularity, rule) {
        (Granularity::Block(block), _) => return encoder.blocks(&weight.tensor, block),
        (Granularity::Tensor, _) => Vec::new(),
        // quanto stores the scale of a lone row as a scalar.
        (_, Rule::Quanto(_)) if shape[0] == 1 => Vec::new(),
        (_, Rule::Quanto(_)) => [&shape[..1], &vec![1; shape.len() - 1]].concat(),
        _ => [&shape[..shape.len() - 1], &[1]].concat(),
    };
    encoder.rows(weight, scale_shape)
}

impl Encoder {
    fn codes_spec(&self, shape: &[usize]) -> Spec {
        Spec::new(dtype_of_codes(self.rule.number()), shape)
    }

    fn scale_bytes(&self) -> u64 {
        self.scale_dtype.bitsize() as u64 / 8
    }

    /// Divides the values into equal runs, one for each scale in `scale_shape`.
    fn rows(self, weight: Unencoded, scale_shape: Vec<usize>) -> [Tensor; 2] {
        let codes = self.codes_spec(&weight.tensor.spec.shape);
        let scales = Spec::new(self.scale_dtype, scale_shape);
        let rows = scales.values();
        let width = codes.values() / rows;
        let value_bytes = self.source.float.size() as u64;
        let scale_bytes = self.scale_bytes();
        if width <= MAX_ROW_VALUES {
            let bands = Bands { encoder: self, width: width as usize, block: [1, width as usize] };
            let units = Units { count: rows, cost: width * value_bytes };
            return Tensor::computed(bands, [weight.tensor], units, [(codes, width), (scales, scale_bytes)]);
        }
        let long = Arc::new(LongRows { amax: Amax::new(&weight, width), encoder: self, width });
        let units = Units { count: rows * width, cost: value_bytes };
        let [codes] = Tensor::computed(LongRowCodes(long.clone()), [weight.tensor], units, [(codes, 1)]);
        let units = Units { count: rows, cost: value_bytes };
        let [scales] = Tensor::computed(LongRowScales(long), [], units, [(scales, scale_bytes)]);
        [codes, scales]
    }

    /// Each matrix of a stack is encoded on its own, since its last band of blocks may be short.
    fn blocks(self, tensor: &Tensor, block: [usize; 2]) -> [Tensor; 2] {
        let (stack, &[rows, width]) =
            tensor.spec.shape.split_last_chunk().expect("a matrix, or a stack of them");
        let grid = [rows.div_ceil(block[0]), width.div_ceil(block[1])];
        let matrix_spec = Spec::new(tensor.spec.dtype, [rows, width]);
        let band = (block[0].min(rows) * width) as u64;
        let units = Units { count: grid[0] as u64, cost: band * self.source.float.size() as u64 };
        let encode_matrix = |index: usize| {
            let start = index as u64 * matrix_spec.bytes();
            let matrix = tensor.bytes(start..start + matrix_spec.bytes()).viewed_as(matrix_spec.clone());
            let codes = (self.codes_spec(&[rows, width]), band);
            let scales = (Spec::new(self.scale_dtype, grid), grid[1] as u64 * self.scale_bytes());
            Tensor::computed(Bands { encoder: self.clone(), width, block }, [matrix], units, [codes, scales])
        };
        if stack.is_empty() {
            return encode_matrix(0);
        }
        let (codes, scales): (Vec<Tensor>, Vec<Tensor>) =
            (0..stack.iter().product()).map(encode_matrix).map(<(_, _)>::from).unzip();
        let all_scales = Spec::new(self.scale_dtype, [stack, &grid].concat());
        [Tensor::joined(self.codes_spec(&tensor.spec.shape), codes), Tensor::joined(all_scales, scales)]
    }

    fn store(&self, scales: &[f32], out: &mut [u8]) {
        if scales.contains(&0.0) {
            self.source.diagnostics.add(ZERO_SCALES, &self.source.name);
        }
        match self.scale_dtype {
            Dtype::F8_E8M0 => {
                out.iter_mut().zip(scales).for_each(|(byte, scale)| *byte = (scale.to_bits() >> 23) as u8)
            }
            Dtype::F32 => out.copy_from_slice(&Float::F32.store(scales)),
            _ => out.copy_from_slice(&self.source.float.store(scales)),
        }
    }
}

/// Encodes one row of blocks for each unit.
struct Bands {
    encoder: Encoder,
    width: usize,
    block: [usize; 2],
}

impl Transform for Bands {
    fn block_factor(&self) -> u64 {
        BLOCK_FACTOR
    }

    fn weight_name(&self) -> Option<&Arc<str>> {
        Some(&self.encoder.source.name)
    }

    fn run(&self, inputs: &[Prepared], bands: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let Encoder { source, rule, .. } = &self.encoder;
        let [codes, scales] = outputs else { unreachable!("two outputs") };
        let first = bands.start * (self.block[0] * self.width) as u64;
        let values = inputs[0].read_values(first..first + codes.len() as u64)?;
        let found =
            scaled::encode(Isa::current(), source.float, *rule, self.width, self.block, &values, codes);
        let found = found.map_err(|why| source.refuse(why))?;
        let block = source.block(&values, codes);
        source.report(RuinCheck::scaled(Isa::current(), *rule, self.width, self.block, block, &found));
        self.encoder.store(&found, scales);
        Ok(())
    }
}

struct LongRows {
    encoder: Encoder,
    width: u64,
    amax: Amax,
}

impl LongRows {
    fn scale(&self, row: usize) -> Scale {
        self.encoder.rule.scale(self.encoder.source.float, self.amax.of_span(row))
    }
}

struct LongRowCodes(Arc<LongRows>);

impl Transform for LongRowCodes {
    fn scans(&self) -> Vec<&Scan> {
        vec![self.0.amax.scan()]
    }

    fn run(&self, inputs: &[Prepared], values: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let Encoder { source, rule, .. } = &self.0.encoder;
        let bytes = inputs[0].read_values(values.clone())?;
        let size = source.float.size();
        for (row, span) in split_at_spans(values, self.0.width) {
            let values = &bytes[span.start * size..span.end * size];
            let scale = self.0.scale(row);
            let codes = &mut outputs[0][span];
            scaled::encode_with_scale(Isa::current(), source.float, *rule, scale, values, codes);
            source.report(RuinCheck::scaled_piece(
                Isa::current(),
                *rule,
                source.block(values, codes),
                scale.stored,
            ));
        }
        Ok(())
    }
}

struct LongRowScales(Arc<LongRows>);

impl Transform for LongRowScales {
    fn scans(&self) -> Vec<&Scan> {
        vec![self.0.amax.scan()]
    }

    fn run(&self, _: &[Prepared], rows: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let scales: Vec<f32> = rows.map(|row| self.0.scale(row as usize).stored).collect();
        self.0.encoder.store(&scales, outputs[0]);
        Ok(())
    }
}
