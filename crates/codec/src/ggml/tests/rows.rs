//! Rows and importance that reach the corners of the searches.

use fastrand::Rng;

fn bell(random: &mut Rng) -> f32 {
    random.f32() + random.f32() + random.f32() - 1.5
}

/// Returns a power of ten with an exponent from `least` to `most`.
fn magnitude(random: &mut Rng, least: f64, most: f64) -> f32 {
    10f64.powf(least + (most - least) * random.f64()) as f32
}

/// Makes one value from two random sources: its own, and one that is the same for a whole run of values.
type Value = fn(&mut Rng, &mut Rng) -> f32;

/// Each kind's name, the length of its runs, and its values.
pub const KINDS: [(&str, usize, Value); 15] = [
    ("bell-shaped", 1, |own, _| bell(own) * 0.05),
    ("heavy tails", 1, |own, _| bell(own) * 0.01 / (own.f32() + 1e-3)),
    ("sparse", 1, |own, _| bell(own) * f32::from(own.u8(..16) == 0)),
    ("zeros of both signs", 1, |own, _| bell(own) * 0.0),
    ("zeros among positives", 1, |own, _| if own.bool() { bell(own) * 0.0 } else { own.f32() }),
    ("constant", 32, |_, shared| bell(shared)),
    ("nearly constant", 32, |own, shared| bell(shared) * (1.0 + bell(own) * magnitude(shared, -8.0, -2.0))),
    ("of one sign", 32, |own, shared| (1.0 + own.f32()).copysign(bell(shared))),
    ("few levels", 1, |own, _| f32::from(own.i8(-8..=8)) / 4.0),
    ("halves", 1, |own, _| f32::from(own.i16(-254..=254)) / 2.0),
    ("tiny blocks", 256, |own, shared| bell(own) * magnitude(shared, -46.0, -3.0)),
    ("tiny groups", 16, |own, shared| bell(own) * magnitude(shared, -46.0, 1.0)),
    ("subnormal", 1, |own, _| bell(own) * 1e-39),
    ("large", 1, |own, _| bell(own) * 2e4),
    ("huge", 4096, |own, shared| bell(own) * magnitude(shared, 4.0, 10.0)),
];

pub fn values(random: &mut Rng, run: usize, value: Value, count: usize) -> Vec<f32> {
    let seed = u64::from(random.u32(..));
    (0..count).map(|at| value(random, &mut Rng::with_seed(seed + (at / run) as u64))).collect()
}

/// Returns no importance, a usual one, one with zeros, one of every magnitude, and one that overflows the sums.
pub fn importances(random: &mut Rng, width: usize) -> [Option<Vec<f32>>; 5] {
    let mut make = |run, value| Some(values(random, run, value, width));
    [
        None,
        make(1, |own, _| magnitude(own, -2.0, 2.0)),
        make(32, |own, shared| own.f32() * f32::from(own.bool() && shared.bool())),
        make(1, |own, _| magnitude(own, -20.0, 12.0)),
        make(1, |own, _| magnitude(own, 25.0, 38.0)),
    ]
}
