//! Codes that index a table of levels, as lazy floats.

use ckptforge_codec::compare::Budget;
use ckptforge_codec::decode::{self, Run};
use ckptforge_codec::levels::Levels;
use ckptforge_codec::{Isa, Number};
use ckptforge_engine::{Dtype, Spec, Tensor, dtype_of};

use super::canonical::Canonical;
use super::coded::read_scales;
use super::decoded::Decoded;
use super::output::Output;
use crate::repack;

pub(super) fn decode(
    weight: &Canonical,
    levels: &Tensor,
    ceilings: &Tensor,
    group: usize,
    output: Output,
) -> Decoded {
    let groups =
        move |values: &std::ops::Range<u64>| values.start / group as u64..values.end.div_ceil(group as u64);
    let spec = Spec::new(dtype_of(output.float), weight.shape.clone());
    let inputs = vec![weight.codes.clone(), weight.scales.clone(), levels.clone()];
    let values = repack::computed(spec, group, inputs, move |inputs, values, out| {
        let levels = read_scales(&inputs[2], 0..16)?;
        let coded = Levels {
            levels: levels.first_chunk().expect("sixteen were read"),
            packed: &inputs[0].read(values.start / 2..values.end.div_ceil(2))?,
            group,
            scales: &read_scales(&inputs[1], groups(&values))?,
        };
        output.check(coded.decode(Isa::current(), output.float, out))
    });
    let spec = Spec::new(Dtype::F32, weight.shape.clone());
    let ceilings = repack::computed(spec, group, vec![ceilings.clone()], move |inputs, values, out| {
        let scales = read_scales(&inputs[0], groups(&values))?;
        let run = |(out, scale): (&[u8], f32)| Run { values: out.len() as u32 / 4, scale: scale.abs() };
        let runs: Vec<Run> = out.chunks(4 * group).zip(scales).map(run).collect();
        decode::spread(Isa::current(), &runs, 1.0, out);
        Ok(())
    });
    let budget = Budget::of_number(Number::E2m1);
    Decoded { values, ceilings, budget, floor: 0.0, clips: true, coded: None, unviewed: None }
}
