//! optimum-quanto's FP8 as lazy tensors.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::{Isa, quanto};
use ckptforge_engine::layout::{self, Layout};
use ckptforge_engine::{Dtype, Result, Scan, Spec, Tensor, Transform, Units};

use crate::largest::{Largest, split_at_spans};
use crate::scheme::{Scheme, Weight};

/// A longer row is scanned first and encoded in parts, so that memory does not grow with it.
const MAX_ROW_VALUES: u64 = 1 << 18;

const ZERO_SCALES: &str = "rows that are zero, or too small for their dtype, got scale 0 and decode to zeros (quanto would write NaN) in";

pub struct Quanto;

impl Scheme for Quanto {
    fn layout(&self) -> &'static Layout {
        &layout::QUANTO
    }

    fn name(&self) -> &'static str {
        "quanto qfloat8_e4m3fn"
    }

    fn objection(&self, shape: &[usize]) -> Option<&'static str> {
        (![2, 4].contains(&shape.len()))
            .then_some("quanto takes only the 2-D weight of a Linear or the 4-D weight of a Conv2d")
    }

    fn encode(&self, weight: Weight) -> Vec<Tensor> {
        let Spec { dtype, shape } = weight.tensor.spec.clone();
        let (rows, size) = (shape[0] as u64, weight.float.size() as u64);
        let width = weight.tensor.spec.values() / rows;
        // quanto stores the scale of a lone row as a scalar.
        let scale_shape =
            if rows == 1 { Vec::new() } else { [&shape[..1], &vec![1; shape.len() - 1]].concat() };
        let (codes, scales) = (Spec::new(Dtype::F8_E4M3, shape), Spec::new(dtype, scale_shape));
        let one = Tensor::inline(Spec::new(dtype, []), weight.float.store(&[1.0]));

        let [codes, scales] = if width <= MAX_ROW_VALUES {
            Tensor::computed(
                Rows { weight, width },
                Units { count: rows, cost: width * size },
                [(codes, width), (scales, size)],
            )
        } else {
            let long = Arc::new(LongRows { largest: Largest::new(weight.clone(), width), weight, width });
            let [codes] = Tensor::computed(
                LongRowCodes(long.clone()),
                Units { count: rows * width, cost: size },
                [(codes, 1)],
            );
            let [scales] =
                Tensor::computed(LongRowScales(long), Units { count: rows, cost: size }, [(scales, size)]);
            [codes, scales]
        };
        vec![codes, scales, one.clone(), one]
    }
}

struct Rows {
    weight: Weight,
    width: u64,
}

impl Transform for Rows {
    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.weight.tensor]
    }

    fn run(&self, rows: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let (Rows { weight, width }, [codes, scales]) = (self, outputs) else { unreachable!("two outputs") };
        let encoded =
            quanto::encode_rows(Isa::current(), weight.float, &weight.read(rows, *width)?, codes, scales);
        if encoded.map_err(|error| weight.refuse(error))? > 0 {
            weight.remarks.add(ZERO_SCALES, &weight.name);
        }
        Ok(())
    }
}

struct LongRows {
    weight: Weight,
    width: u64,
    largest: Largest,
}

impl LongRows {
    fn scale(&self, row: usize) -> f32 {
        let scale = quanto::scale_for(self.weight.float, self.largest.of_span(row));
        if scale == 0.0 {
            self.weight.remarks.add(ZERO_SCALES, &self.weight.name);
        }
        scale
    }
}

struct LongRowCodes(Arc<LongRows>);

impl Transform for LongRowCodes {
    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.0.weight.tensor]
    }

    fn scans(&self) -> Vec<&Scan> {
        vec![&self.0.largest.scan]
    }

    fn run(&self, values: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let (bytes, float) = (self.0.weight.read(values.clone(), 1)?, self.0.weight.float);
        for (row, part) in split_at_spans(values, self.0.width) {
            let values = &bytes[part.start * float.size()..part.end * float.size()];
            quanto::encode_part(Isa::current(), float, values, self.0.scale(row), &mut outputs[0][part]);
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
        let scales: Vec<f32> = rows.map(|row| self.0.scale(row as usize)).collect();
        outputs[0].copy_from_slice(&self.0.weight.float.store(&scales));
        Ok(())
    }
}
