//! MXFP8, MXFP4, NVFP4 and NF3.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::Isa;
use ckptforge_codec::grouped::{Grouped, nvfp4_global_scale};
use ckptforge_engine::layout::{Family, Layout};
use ckptforge_engine::{Dtype, Result, Scan, Spec, Tensor, Transform, Units};

use super::largest::Amax;
use super::{Weight, dtype_of_codes};

/// The scans of the weights that share one global scale.
#[derive(Clone, Default)]
struct Siblings(Arc<[Arc<Amax>]>);

impl Siblings {
    fn scans(&self) -> Vec<&Scan> {
        self.0.iter().map(|largest| &largest.scan).collect()
    }

    fn global_scale(&self) -> f32 {
        nvfp4_global_scale(self.0.iter().map(|largest| largest.of_span(0)).fold(0.0, f32::max))
    }
}

pub(super) fn encode(weight: Weight, format: Grouped) -> Vec<Tensor> {
    Groups { weight, format, siblings: Siblings::default() }.tensors().into()
}

pub(super) fn encode_nvfp4(weight: Weight, siblings: Arc<[Arc<Amax>]>, layout: &Layout) -> Vec<Tensor> {
    let (siblings, is_divisor) = (Siblings(siblings), layout.family == Family::CompressedTensors);
    let spec = Spec::new(Dtype::F32, if is_divisor { &[1][..] } else { &[] });
    let global = Tensor::computed(
        GlobalScale { siblings: siblings.clone(), is_divisor },
        Units { count: 1, cost: 4 },
        [(spec, 4)],
    );
    Groups { weight, format: Grouped::Nvfp4(1.0), siblings }.tensors().into_iter().chain(global).collect()
}

struct Groups {
    weight: Weight,
    format: Grouped,
    siblings: Siblings,
}

impl Groups {
    fn tensors(self) -> [Tensor; 2] {
        let (group, number) = (self.format.group(), self.format.number());
        let (width, rows) = self.weight.tensor.spec.shape.split_last().expect("a matrix, or a stack of them");
        let scale_dtype = if matches!(self.format, Grouped::Mxfp8(_) | Grouped::Mxfp4(_)) {
            Dtype::U8
        } else {
            Dtype::F8_E4M3
        };
        let codes = Spec::new(dtype_of_codes(number), [rows, &[width * number.bits() / 8]].concat());
        let scales = Spec::new(scale_dtype, [rows, &[width / group]].concat());
        let units = Units { count: scales.values(), cost: (group * self.weight.float.size()) as u64 };
        Tensor::computed(self, units, [(codes, (group * number.bits() / 8) as u64), (scales, 1)])
    }
}

impl Transform for Groups {
    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.weight.tensor]
    }

    fn scans(&self) -> Vec<&Scan> {
        self.siblings.scans()
    }

    fn run(&self, groups: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let (weight, [codes, scales]) = (&self.weight, outputs) else { unreachable!("two outputs") };
        let format = if let Grouped::Nvfp4(_) = self.format {
            Grouped::Nvfp4(self.siblings.global_scale())
        } else {
            self.format
        };
        let values = weight.read(groups, format.group() as u64)?;
        let encoded = match weight.diagnostics.is_measuring() {
            true => {
                format.encode_measured(Isa::current(), weight.float, &values, codes, scales).map(|sums| {
                    weight.diagnostics.measure(&weight.name, [sums.squared_error, sums.squared_original])
                })
            }
            false => format.encode(Isa::current(), weight.float, &values, codes, scales),
        };
        encoded.map_err(|why| weight.refuse(why))
    }
}

struct GlobalScale {
    siblings: Siblings,
    /// compressed-tensors stores the reciprocal of what ModelOpt does.
    is_divisor: bool,
}

impl Transform for GlobalScale {
    fn inputs(&self) -> Vec<&Tensor> {
        Vec::new()
    }

    fn scans(&self) -> Vec<&Scan> {
        self.siblings.scans()
    }

    fn run(&self, _: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let scale = self.siblings.global_scale();
        outputs[0].copy_from_slice(&if self.is_divisor { 1.0 / scale } else { scale }.to_le_bytes());
        Ok(())
    }
}
