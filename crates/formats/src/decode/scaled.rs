//! Codes times scales, as lazy floats.

use std::ops::Range;

use ckptforge_codec::compare::Budget;
use ckptforge_codec::decode::{self, Coded};
use ckptforge_codec::ruin::RuinCheck;
use ckptforge_codec::{Float, Isa, Number};
use ckptforge_engine::{Prepared, Result, Tensor, Transform};

use super::canonical::Canonical;
use super::coded::{self, Arithmetic};
use super::decoded::Decoded;
use super::output::Output;
use crate::layout::ScaleUse;

/// The least E4M3 above zero.
const LEAST_NF3_SCALE: f32 = 1.0 / 512.0;

pub(super) fn decode(
    weight: &Canonical,
    arithmetic: Arithmetic,
    global: Option<&Tensor>,
    output: Output,
) -> Decoded {
    let number = arithmetic.number;
    let tensors: Vec<Tensor> = [&weight.codes, &weight.scales].into_iter().chain(global).cloned().collect();
    // The fewest values that end with a byte.
    let unit = 8 >> number.bits().trailing_zeros();
    let least_scale = match weight.scales.spec.float() {
        Some(float) => float.least(),
        None if number == Number::Nf3 => LEAST_NF3_SCALE,
        None => 0.0,
    };
    let in_f32 = Output { float: Float::F32, ..output.clone() };
    Decoded {
        values: output.tensor(
            Values { output: output.clone(), arithmetic },
            tensors.clone(),
            &weight.shape,
            unit,
        ),
        ceilings: in_f32.tensor(Ceilings(arithmetic), tensors.clone(), &weight.shape, unit),
        budget: Budget::of_number(number),
        floor: least_scale * number.max(),
        clips: true,
        coded: Some(coded::Coded { arithmetic, tensors, zero_points: None }),
        unviewed: None,
    }
}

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
        decode_block(
            output,
            coded,
            reader.codes.spec().bytes() * 8 / arithmetic.number.bits() as u64,
            outputs[0],
        )
    }
}

/// Decodes a block of a weight that has `total` values, and reports what that shows of harm to it.
pub(super) fn decode_block(output: &Output, coded: Coded, total: u64, out: &mut [u8]) -> Result<()> {
    output.check(decode::decode(Isa::current(), coded, output.float, out))?;
    if output.float != Float::F32 {
        output.report(total, RuinCheck::decoded(Isa::current(), coded, output.float, out));
    }
    Ok(())
}

/// For each value, the largest value that its scale can reach, in F32.
struct Ceilings(Arithmetic);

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
