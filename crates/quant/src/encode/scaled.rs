//! Eight-bit codes with a scale for each row, block or tensor.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::scaled::{self, Rule, Scale};
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::layout::{self, DEFAULT_BLOCK, Family, Layout, Tile};
use ckptforge_engine::{Dtype, Result, Scan, Spec, Tensor, Transform, Units};

use super::largest::{Amax, split_at_spans};
use super::{Weight, dtype_of_codes};

/// A longer row is scanned first and encoded in parts, so that memory does not grow with it.
const MAX_ROW_VALUES: u64 = 1 << 18;

const COMFY_FORMAT: &str = r#"{"format": "float8_e4m3fn"}"#;

const ZERO_SCALES: &str = "rows that are zero, or too small for their dtype, got scale 0 and decode to zeros (quanto would write NaN) in";

#[derive(Clone)]
struct Encoding {
    weight: Weight,
    rule: Rule,
    scale_dtype: Dtype,
}

pub(super) fn encode(weight: Weight, rule: Rule, layout: &Layout) -> Vec<Tensor> {
    let extras = match layout.family {
        Family::Quanto => vec![weight.one(), weight.one()],
        _ if *layout == layout::FP8_COMFY => {
            vec![Tensor::inline(Spec::new(Dtype::U8, [COMFY_FORMAT.len()]), COMFY_FORMAT.as_bytes())]
        }
        _ => Vec::new(),
    };
    let Spec { dtype, shape } = weight.tensor.spec.clone();
    let scale_dtype = match rule {
        Rule::Quanto(_) | Rule::CompressedTensors => dtype,
        Rule::Transformers | Rule::Comfy => Dtype::F32,
        Rule::PowerOfTwo => Dtype::F8_E8M0,
    };
    let encoding = Encoding { weight, rule, scale_dtype };
    let parts = match (layout.tile, layout.family) {
        (Tile::Block, _) => encoding.blocks(),
        (Tile::Whole, _) => encoding.rows(Vec::new()),
        // quanto stores the scale of a lone row as a scalar.
        (_, Family::Quanto) if shape[0] == 1 => encoding.rows(Vec::new()),
        (_, Family::Quanto) => encoding.rows([&shape[..1], &vec![1; shape.len() - 1]].concat()),
        _ => encoding.rows([&shape[..shape.len() - 1], &[1]].concat()),
    };
    parts.into_iter().chain(extras).collect()
}

impl Encoding {
    fn specs(&self, shape: &[usize], scale_shape: Vec<usize>) -> (Spec, Spec) {
        (Spec::new(dtype_of_codes(self.rule.number()), shape), Spec::new(self.scale_dtype, scale_shape))
    }

    /// One scale for each run of values, of which `scale_shape` has room for all.
    fn rows(self, scale_shape: Vec<usize>) -> [Tensor; 2] {
        let (codes, scales) = self.specs(&self.weight.tensor.spec.shape, scale_shape);
        let (rows, size, scale_size) =
            (scales.values(), self.weight.float.size() as u64, self.scale_dtype.bitsize() as u64 / 8);
        let width = codes.values() / rows;
        if width <= MAX_ROW_VALUES {
            let bands = Bands { encoding: self, width: width as usize, tile: [1, width as usize] };
            return Tensor::computed(
                bands,
                Units { count: rows, cost: width * size },
                [(codes, width), (scales, scale_size)],
            );
        }
        let long = Arc::new(LongRows { largest: Amax::new(&self.weight, width), encoding: self, width });
        let [codes] = Tensor::computed(
            LongRowCodes(long.clone()),
            Units { count: rows * width, cost: size },
            [(codes, 1)],
        );
        let [scales] =
            Tensor::computed(LongRowScales(long), Units { count: rows, cost: size }, [(scales, scale_size)]);
        [codes, scales]
    }

    /// Each matrix of a stack is on its own, since its last band may be short.
    fn blocks(self) -> [Tensor; 2] {
        let (tensor, size) = (&self.weight.tensor, self.weight.float.size());
        let (stack, &[rows, width]) =
            tensor.spec.shape.split_last_chunk().expect("a matrix, or a stack of them");
        let grid = [rows.div_ceil(DEFAULT_BLOCK[0]), width.div_ceil(DEFAULT_BLOCK[1])];
        let matrix = |index: usize| {
            let mut encoding = self.clone();
            encoding.weight.tensor = tensor
                .bytes((index * rows * width * size) as u64..((index + 1) * rows * width * size) as u64);
            let ((codes, scales), band) =
                (self.specs(&[rows, width], grid.into()), (DEFAULT_BLOCK[0].min(rows) * width) as u64);
            let outputs = [(codes, band), (scales, (grid[1] * self.scale_dtype.bitsize() / 8) as u64)];
            Tensor::computed(
                Bands { encoding, width, tile: DEFAULT_BLOCK },
                Units { count: grid[0] as u64, cost: band * size as u64 },
                outputs,
            )
            .into()
        };
        let (codes, scales): (Vec<Tensor>, Vec<Tensor>) =
            (0..stack.iter().product()).map::<(_, _), _>(matrix).unzip();
        let (all_codes, all_scales) = self.specs(&tensor.spec.shape, [stack, &grid].concat());
        [Tensor::joined(all_codes, codes), Tensor::joined(all_scales, scales)]
    }

    fn store(&self, scales: &[f32], out: &mut [u8]) {
        if scales.contains(&0.0) {
            self.weight.diagnostics.add(ZERO_SCALES, &self.weight.name);
        }
        match self.scale_dtype {
            Dtype::F8_E8M0 => {
                out.iter_mut().zip(scales).for_each(|(byte, scale)| *byte = (scale.to_bits() >> 23) as u8)
            }
            Dtype::F32 => out.copy_from_slice(&Float::F32.store(scales)),
            _ => out.copy_from_slice(&self.weight.float.store(scales)),
        }
    }
}

/// Its units are rows of tiles.
struct Bands {
    encoding: Encoding,
    width: usize,
    tile: [usize; 2],
}

impl Transform for Bands {
    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.encoding.weight.tensor]
    }

    fn run(&self, bands: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let (Encoding { weight, rule, .. }, [codes, scales]) = (&self.encoding, outputs) else {
            unreachable!("two outputs")
        };
        let first = bands.start * (self.tile[0] * self.width) as u64;
        let values = weight.read(first..first + codes.len() as u64, 1)?;
        let found =
            scaled::encode(Isa::current(), weight.float, *rule, self.width, self.tile, &values, codes);
        self.encoding.store(&found.map_err(|why| weight.refuse(why))?, scales);
        Ok(())
    }
}

struct LongRows {
    encoding: Encoding,
    width: u64,
    largest: Amax,
}

impl LongRows {
    fn scale(&self, row: usize) -> Scale {
        self.encoding.rule.scale(self.encoding.weight.float, self.largest.of_span(row))
    }
}

struct LongRowCodes(Arc<LongRows>);

impl Transform for LongRowCodes {
    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.0.encoding.weight.tensor]
    }

    fn scans(&self) -> Vec<&Scan> {
        vec![&self.0.largest.scan]
    }

    fn run(&self, values: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let Encoding { weight, rule, .. } = &self.0.encoding;
        let (bytes, size) = (weight.read(values.clone(), 1)?, weight.float.size());
        for (row, part) in split_at_spans(values, self.0.width) {
            let values = &bytes[part.start * size..part.end * size];
            scaled::encode_with_scale(
                Isa::current(),
                weight.float,
                *rule,
                self.0.scale(row),
                values,
                &mut outputs[0][part],
            );
        }
        Ok(())
    }
}

struct LongRowScales(Arc<LongRows>);

impl Transform for LongRowScales {
    fn inputs(&self) -> Vec<&Tensor> {
        Vec::new()
    }

    fn scans(&self) -> Vec<&Scan> {
        vec![&self.0.largest.scan]
    }

    fn run(&self, rows: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        self.0
            .encoding
            .store(&rows.map(|row| self.0.scale(row as usize).stored).collect::<Vec<_>>(), outputs[0]);
        Ok(())
    }
}
