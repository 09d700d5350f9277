//! Codes times scales, as lazy floats.

use std::ops::Range;

use ckptforge_codec::Isa;
use ckptforge_codec::decode::{self, Coded};
use ckptforge_engine::{Result, Tensor, Transform};

use super::Parts;
use crate::target::Target;

pub(super) struct Values {
    pub target: Target,
    pub parts: Parts,
    /// ComfyUI computes in the output's type.
    pub rounds_scales: bool,
}

impl Transform for Values {
    fn inputs(&self) -> Vec<&Tensor> {
        self.parts.tensors()
    }

    fn run(&self, units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let Values { target, parts, .. } = self;
        let values = values_of(units, outputs[0].len() / target.float.size());
        let mut runs = parts.runs(values.clone())?;
        if self.rounds_scales {
            runs.iter_mut().for_each(|run| run.scale = target.float.round(run.scale));
        }
        let coded = Coded { number: parts.number, packed: &parts.read_codes(values)?, runs: &runs };
        target.check(decode::decode(Isa::current(), coded, target.float, outputs[0]))
    }
}

/// In F32, the largest that each value's scale can reach.
pub(super) struct Ceilings(pub Parts);

impl Transform for Ceilings {
    fn inputs(&self) -> Vec<&Tensor> {
        self.0.tensors()
    }

    fn run(&self, units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let runs = self.0.runs(values_of(units, outputs[0].len() / size_of::<f32>()))?;
        decode::spread(Isa::current(), &runs, self.0.number.max(), outputs[0]);
        Ok(())
    }
}

/// The place of the `count` values that `units` make.
fn values_of(units: Range<u64>, count: usize) -> Range<u64> {
    let per_unit = count as u64 / (units.end - units.start);
    units.start * per_unit..units.end * per_unit
}
