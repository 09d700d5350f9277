//! Inputs for the checks. They are the same on every run.

use ckptforge_codec::Float;
use ckptforge_engine::{Dtype, Prepared, Result, Spec, Tensor};
use fastrand::Rng;

use crate::lane::Lane;
use crate::types::Floats;

pub(super) struct Sample {
    pub about: &'static str,
    pub float: Float,
    pub bytes: Vec<u8>,
}

impl Sample {
    pub fn new(about: &'static str, float: Float, values: &[f32]) -> Sample {
        Sample { about, float, bytes: float.store(values) }
    }

    pub fn count(&self) -> usize {
        self.bytes.len() / self.float.size()
    }

    pub fn upload(&self, lane: &mut Lane) -> Result<Floats> {
        Ok(Floats { float: self.float, buffer: lane.upload(&self.bytes)? })
    }
}

impl std::fmt::Display for Sample {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} {:?} values, {}", self.count(), self.float, self.about)
    }
}

pub(super) fn tensor(dtype: Dtype, bytes: &[u8]) -> Prepared {
    Tensor::inline(Spec::new(dtype, [bytes.len() * 8 / dtype.bitsize()]), bytes)
        .prepared()
        .expect("bytes in memory need no scan")
}

pub(super) fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// Generates values with a bell-shaped distribution, as real weights have.
pub(super) fn weights(count: usize) -> Vec<f32> {
    let mut random = Rng::with_seed(count as u64);
    (0..count).map(|_| (random.f32() + random.f32() + random.f32() - 1.5) * 0.04).collect()
}

/// Generates samples of `count` values that are hard to encode. Every `run` consecutive values share an order
/// of magnitude.
pub(super) fn edge_cases(float: Float, count: usize, run: usize) -> Vec<Sample> {
    let bell = weights(count);
    let mut random = Rng::with_seed(7);
    let mut made = |about, value: &dyn Fn(usize, &mut Rng) -> f32| {
        Sample::new(about, float, &(0..count).map(|at| value(at, &mut random)).collect::<Vec<_>>())
    };
    let sized = |at: usize, most: f32| {
        let low = float.least().log2();
        let high = most.log2();
        let size = f64::from(low + (high - low) * Rng::with_seed((at / run) as u64).f32()).exp2();
        (f64::from(bell[at]) * 16.0 * size) as f32
    };
    // The amax makes the scale exact, and the other values have few bits, so many lie halfway between two
    // codes.
    let tie = |at: usize, random: &mut Rng| match at % 16 {
        0 => [7.0, 6.0, 1.0][at / run % 3],
        _ => random.i32(-32..=32) as f32 / (32 << random.u32(0..14)) as f32 * [4.0, 4.0, 1.0][at / run % 3],
    };
    let ending_in = |last: f32, at: usize| if at + 1 == count { last } else { bell[at] };
    vec![
        made("bell-shaped", &|at, _| bell[at]),
        made("of every size", &|at, _| sized(at, float.max())),
        made("of every size below 32", &|at, _| sized(at, 31.0)),
        made("subnormal", &|_, random| float.least() * random.i32(-100..100) as f32),
        made("on ties", &tie),
        // With a scale that is no power of two, the last bit of a quotient decides the code.
        made("near ties", &|at, random| {
            tie(at, random) * (1.2345 + f32::EPSILON * random.i32(-2..=2) as f32)
        }),
        made("zeros of both signs", &|at, _| if at % 3 == 0 { -0.0 } else { 0.0 }),
        made("ending in the largest", &|at, _| ending_in(-float.max(), at)),
        made("ending in infinity", &|at, _| ending_in(f32::INFINITY, at)),
        made("ending in NaN", &|at, _| ending_in(f32::NAN, at)),
    ]
}
