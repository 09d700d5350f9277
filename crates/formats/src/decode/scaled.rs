//! Codes times scales, as lazy floats.

use std::ops::Range;

use ckptforge_codec::decode::{self, Coded};
use ckptforge_codec::ruin::RuinCheck;
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{Prepared, Result, Transform};

use super::coded::Arithmetic;
use super::output::Output;
use crate::layout::ScaleUse;

pub(super) struct Values {
    pub output: Output,
    pub arithmetic: Arithmetic,
}

impl Transform for Values {
    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let Values { output, arithmetic } = self;
        let reader = arithmetic.reader(inputs);
        let values = values_of(units, outputs[0].len() / output.float.size());
        let mut runs = reader.runs(values.clone())?;
        if arithmetic.scale_use == ScaleUse::RoundFirst {
            runs.iter_mut().for_each(|run| run.scale = output.float.round(run.scale));
        }
        let coded = Coded { number: arithmetic.number, packed: &reader.read_codes(values)?, runs: &runs };
        output.check(decode::decode(Isa::current(), coded, output.float, outputs[0]))?;
        if output.float != Float::F32 {
            output.report(
                reader.codes.spec().bytes() * 8 / arithmetic.number.bits() as u64,
                RuinCheck::decoded(Isa::current(), coded, output.float, outputs[0]),
            );
        }
        Ok(())
    }
}

/// For each value, the largest value that its scale can reach, in F32.
pub(super) struct Ceilings(pub Arithmetic);

impl Transform for Ceilings {
    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let runs = self.0.reader(inputs).runs(values_of(units, outputs[0].len() / size_of::<f32>()))?;
        decode::spread(Isa::current(), &runs, self.0.number.max(), outputs[0]);
        Ok(())
    }
}

/// The place of the `count` values that `units` make.
fn values_of(units: Range<u64>, count: usize) -> Range<u64> {
    let per_unit = count as u64 / (units.end - units.start);
    units.start * per_unit..units.end * per_unit
}
