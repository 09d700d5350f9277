//! MXFP8 as lazy tensors.

use std::ops::Range;

use ckptforge_codec::Isa;
use ckptforge_codec::mxfp8::{self, GROUP};
use ckptforge_engine::layout::{self, Layout};
use ckptforge_engine::{Dtype, Result, Spec, Tensor, Transform, Units};

use crate::scheme::{Scheme, Weight};

pub struct Mxfp8;

impl Scheme for Mxfp8 {
    fn layout(&self) -> &'static Layout {
        &layout::MXFP8
    }

    fn name(&self) -> &'static str {
        "MXFP8"
    }

    fn objection(&self, shape: &[usize]) -> Option<&'static str> {
        (!matches!(shape, [_, width] if width % GROUP == 0))
            .then_some("MXFP8 needs a matrix whose width is a multiple of 32")
    }

    fn encode(&self, weight: Weight) -> Vec<Tensor> {
        let shape = &weight.tensor.spec.shape;
        let (codes, scales) =
            (Spec::new(Dtype::F8_E4M3, shape.clone()), Spec::new(Dtype::U8, [shape[0], shape[1] / GROUP]));
        let units = Units { count: scales.values(), cost: (GROUP * weight.float.size()) as u64 };
        Tensor::computed(Groups(weight), units, [(codes, GROUP as u64), (scales, 1)]).into()
    }
}

struct Groups(Weight);

impl Transform for Groups {
    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.0.tensor]
    }

    fn run(&self, groups: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let (Groups(weight), [codes, scales]) = (self, outputs) else { unreachable!("two outputs") };
        let values = weight.read(groups, GROUP as u64)?;
        mxfp8::encode(Isa::current(), weight.float, &values, codes, scales)
            .map_err(|error| weight.refuse(error))
    }
}
