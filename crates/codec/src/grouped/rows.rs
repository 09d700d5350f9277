//! The loop that all grouped formats share: 32 values in each lane, from floats to packed codes.

use fearless_simd::prelude::*;

use super::Unencodable;
use crate::columns::{self, Floats, MAX_LANES, Words};
use crate::float::SIGN;
use crate::number::Code;
use crate::{Float, NotFinite};

/// The values of one lane: a group, or two of NVFP4's.
pub(super) const ROW: usize = 32;

/// The scales of one group in each lane.
#[derive(Clone, Copy)]
pub(super) struct Scales<S: Simd> {
    pub bytes: Words<S>,
    /// What a code's value is multiplied by to decode it.
    pub units: Floats<S>,
    /// What [`Kernel::scaled`] takes.
    pub factors: Floats<S>,
}

/// The arithmetic of one format.
pub(super) trait Kernel: Copy {
    type Code: Code;
    const GROUP: usize = ROW;
    /// No value may reach this.
    const LIMIT: f32 = f32::INFINITY;

    fn scales<S: Simd>(self, simd: S, largest: Floats<S>, row: &[Floats<S>; ROW]) -> Scales<S>;

    #[inline(always)]
    fn scaled<S: Simd>(values: Floats<S>, factors: Floats<S>) -> Floats<S> {
        values / factors
    }

    /// What encoding takes from `values`, with either sign.
    #[inline(always)]
    fn errors<S: Simd>(simd: S, values: Floats<S>, scales: Scales<S>) -> Floats<S> {
        let codes = Self::Code::encode(simd, Self::scaled::<S>(values, scales.factors));
        values - Self::Code::decode(simd, codes) * scales.units
    }
}

/// Squared errors and squared values. A row's place decides its sum, so the vectors' width does not.
#[derive(Default)]
pub(super) struct Sums {
    lanes: [[f64; MAX_LANES]; 2],
    rows: usize,
}

impl Sums {
    #[inline(always)]
    pub fn add<S: Simd, K: Kernel>(&mut self, simd: S, row: &[Floats<S>; ROW], scales: &[Scales<S>; 2]) {
        let mut squares = [Floats::<S>::splat(simd, 0.0); 2];
        for (group, scales) in row.chunks_exact(K::GROUP).zip(scales) {
            for values in group {
                let errors = K::errors(simd, *values, *scales);
                squares = [squares[0] + errors * errors, squares[1] + *values * *values];
            }
        }
        for (lanes, squares) in self.lanes.iter_mut().zip(squares) {
            let own = &mut lanes[self.rows % MAX_LANES..][..Floats::<S>::LEN];
            for (sum, square) in own.iter_mut().zip(squares.as_slice()) {
                *sum += f64::from(*square);
            }
        }
        self.rows += Floats::<S>::LEN;
    }

    pub fn totals(&self) -> [f64; 2] {
        self.lanes.map(|lanes| lanes.iter().sum())
    }
}

/// Loads a row for each lane, with zeros for what `bytes` lacks, and finds the scales of its groups.
#[inline(always)]
pub(super) fn load_and_scale<S: Simd, K: Kernel>(
    simd: S,
    kernel: K,
    float: Float,
    bytes: &[u8],
    row: &mut [Floats<S>; ROW],
) -> Result<[Scales<S>; 2], Unencodable> {
    let mut padded;
    let whole = if bytes.len() == Floats::<S>::LEN * ROW * float.size() {
        bytes
    } else {
        padded = [0; MAX_LANES * ROW * 4];
        padded[..bytes.len()].copy_from_slice(bytes);
        &padded
    };
    columns::load::<S, ROW, { ROW / 2 }>(simd, float, whole, row);
    let first = kernel.scales(simd, largest::<S, K>(simd, &row[..K::GROUP])?, row);
    if K::GROUP == ROW {
        return Ok([first; 2]);
    }
    Ok([first, kernel.scales(simd, largest::<S, K>(simd, &row[K::GROUP..])?, row)])
}

#[inline(always)]
fn largest<S: Simd, K: Kernel>(simd: S, group: &[Floats<S>]) -> Result<Floats<S>, Unencodable> {
    // Without the sign, floats order as their bits do, and NaN comes last.
    let mut largest = S::i32s::splat(simd, 0);
    for values in group {
        largest = largest.max((values.to_bits() & !SIGN).cast_signed());
    }
    let largest: Floats<S> = largest.bitcast();
    match largest.simd_lt(K::LIMIT).all_true() {
        true => Ok(largest),
        false if largest.is_finite().all_true() => Err(Unencodable::TooLarge),
        false => Err(NotFinite.into()),
    }
}

#[inline(always)]
pub(super) fn encode_rows<S: Simd, K: Kernel>(
    simd: S,
    kernel: K,
    float: Float,
    values: &[u8],
    [codes, scale_bytes]: [&mut [u8]; 2],
    mut sums: Option<&mut Sums>,
) -> Result<(), Unencodable> {
    let (count, groups) = (Floats::<S>::LEN * ROW, ROW / K::GROUP);
    let mut row = [Floats::<S>::splat(simd, 0.0); ROW];
    let mut staged = [0; MAX_LANES * ROW];
    let outputs = codes.chunks_mut(count * K::Code::BITS / 8).zip(scale_bytes.chunks_mut(count / K::GROUP));
    for (bytes, (codes, scale_bytes)) in values.chunks(count * float.size()).zip(outputs) {
        let scales = load_and_scale(simd, kernel, float, bytes, &mut row)?;
        pack::<S, K>(simd, &row, &scales, &mut staged);
        let pairs = scales[0].bytes | scales[1].bytes << 8;
        let mut staged_scales = [0; 2 * MAX_LANES];
        for (bytes, pair) in staged_scales.chunks_exact_mut(groups).zip(pairs.as_slice()) {
            bytes.copy_from_slice(&pair.to_le_bytes()[..groups]);
        }
        copy_start(&staged[..count * K::Code::BITS / 8], codes);
        copy_start(&staged_scales[..count / K::GROUP], scale_bytes);
        if let Some(sums) = &mut sums {
            sums.add::<S, K>(simd, &row, &scales);
        }
    }
    Ok(())
}

/// The usual case has a size that the compiler knows, and so costs no call.
#[inline(always)]
fn copy_start(from: &[u8], to: &mut [u8]) {
    match to.get_mut(..from.len()) {
        Some(whole) => whole.copy_from_slice(from),
        None => to.copy_from_slice(&from[..to.len()]),
    }
}

/// Writes the codes of each lane's row, one row after another.
#[inline(always)]
fn pack<S: Simd, K: Kernel>(simd: S, row: &[Floats<S>; ROW], scales: &[Scales<S>; 2], out: &mut [u8]) {
    let (bits, zeros) = (K::Code::BITS, Words::<S>::splat(simd, 0));
    let (per_word, mut words) = (if bits == 8 { 4 } else { 8 }, [zeros; 8]);
    for (index, (word, columns)) in words.iter_mut().zip(row.chunks_exact(per_word)).enumerate() {
        let factors = scales[index * per_word / K::GROUP].factors;
        for (place, values) in (0..).zip(columns) {
            *word |= K::Code::encode(simd, K::scaled::<S>(*values, factors)) << (place * bits as u32);
        }
    }
    let [a, b, c, d, ..] = words;
    match bits {
        8 => columns::store::<S, 8>(words, out),
        4 => columns::store::<S, 4>([a, b, c, d], out),
        _ => {
            let mut spaced = [0; 16 * MAX_LANES];
            columns::store::<S, 4>([a | b << 24, b >> 8 | c << 16, c >> 16 | d << 8, zeros], &mut spaced);
            for lane in 0..Words::<S>::LEN {
                out[12 * lane..][..16].copy_from_slice(&spaced[16 * lane..][..16]);
            }
        }
    }
}
