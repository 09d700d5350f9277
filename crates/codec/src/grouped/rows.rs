//! The loop that all grouped formats share: 32 values in each lane, from floats to packed codes.

use fearless_simd::prelude::*;

use super::Unencodable;
use crate::columns;
use crate::float::SIGN;
use crate::isa::{Floats, MAX_LANES, Words};
use crate::number::Element;
use crate::{Float, Loss, NotFinite};

/// The number of values in one lane: one group, or two of NVFP4's groups of 16.
pub(super) const ROW: usize = 32;

/// The scales of one group in each lane.
#[derive(Clone, Copy)]
pub(super) struct Scales<S: Simd> {
    pub bytes: Words<S>,
    /// The decoded scales. A value is its code times this.
    pub units: Floats<S>,
    /// The factors that [`Kernel::scaled`] applies to values before they are encoded.
    pub factors: Floats<S>,
}

/// The arithmetic of one format.
pub(super) trait Kernel: Copy {
    type Element: Element;
    const GROUP: usize = ROW;
    /// The format cannot encode a magnitude of this or more.
    const LIMIT: f32 = f32::INFINITY;

    fn scales<S: Simd>(self, simd: S, amax: Floats<S>, row: &[Floats<S>; ROW]) -> Scales<S>;

    #[inline(always)]
    fn scaled<S: Simd>(values: Floats<S>, factors: Floats<S>) -> Floats<S> {
        values / factors
    }

    /// Encodes a row for each lane from BF16 without widening it, if the format and the values allow that. If this
    /// returns `None`, the outputs must be written again.
    #[inline(always)]
    fn encode_bf16<S: Simd>(self, _: S, _values: &[u8], _codes: &mut [u8], _scales: &mut [u8]) -> Option<()> {
        None
    }

    /// Returns the rounding error of each value. Its sign is arbitrary, since callers square it.
    #[inline(always)]
    fn errors<S: Simd>(simd: S, values: Floats<S>, scales: Scales<S>) -> Floats<S> {
        let codes = Self::Element::encode(simd, Self::scaled::<S>(values, scales.factors));
        values - Self::Element::decode(simd, codes) * scales.units
    }
}

/// Accumulates a [`Loss`]. Row `n` always goes to accumulator `n % MAX_LANES`, so the totals do not depend
/// on the vector width.
#[derive(Default)]
pub(super) struct Sums {
    squared_error: [f64; MAX_LANES],
    squared_original: [f64; MAX_LANES],
    rows: usize,
}

impl Sums {
    #[inline(always)]
    pub fn add<S: Simd, K: Kernel>(&mut self, simd: S, row: &[Floats<S>; ROW], scales: &[Scales<S>; 2]) {
        let mut squared_error = Floats::<S>::splat(simd, 0.0);
        let mut squared_original = Floats::<S>::splat(simd, 0.0);
        for (group, scales) in row.chunks_exact(K::GROUP).zip(scales) {
            for values in group {
                let errors = K::errors(simd, *values, *scales);
                squared_error += errors * errors;
                squared_original += *values * *values;
            }
        }
        self.add_squares::<S>(squared_error, squared_original);
    }

    /// Adds the sums over one row in each lane.
    #[inline(always)]
    pub fn add_squares<S: Simd>(&mut self, squared_error: Floats<S>, squared_original: Floats<S>) {
        for (lanes, squares) in
            [(&mut self.squared_error, squared_error), (&mut self.squared_original, squared_original)]
        {
            let own = &mut lanes[self.rows % MAX_LANES..][..Floats::<S>::LEN];
            for (sum, square) in own.iter_mut().zip(squares.as_slice()) {
                *sum += f64::from(*square);
            }
        }
        self.rows += Floats::<S>::LEN;
    }

    pub fn totals(&self) -> Loss {
        Loss {
            squared_error: self.squared_error.iter().sum(),
            squared_original: self.squared_original.iter().sum(),
        }
    }
}

/// Loads one row into each lane, padding a short `bytes` with zeros, and computes the scales of the row's
/// groups.
#[inline(always)]
pub(super) fn load_and_scale<S: Simd, K: Kernel>(
    simd: S,
    kernel: K,
    float: Float,
    bytes: &[u8],
    row: &mut [Floats<S>; ROW],
) -> Result<[Scales<S>; 2], Unencodable> {
    columns::load_padded::<S, ROW, { ROW / 2 }>(simd, float, bytes, row);
    let first = kernel.scales(simd, amax::<S, K>(simd, &row[..K::GROUP])?, row);
    if K::GROUP == ROW {
        return Ok([first; 2]);
    }
    Ok([first, kernel.scales(simd, amax::<S, K>(simd, &row[K::GROUP..])?, row)])
}

#[inline(always)]
fn amax<S: Simd, K: Kernel>(simd: S, group: &[Floats<S>]) -> Result<Floats<S>, Unencodable> {
    // Without the sign, floats order as their bits do, and NaN comes last.
    let mut amax = S::i32s::splat(simd, 0);
    for values in group {
        amax = amax.max((values.to_bits() & !SIGN).cast_signed());
    }
    let amax: Floats<S> = amax.bitcast();
    match amax.simd_lt(K::LIMIT).all_true() {
        true => Ok(amax),
        false if amax.is_finite().all_true() => Err(Unencodable::TooLarge),
        false => Err(NotFinite.into()),
    }
}

#[inline(always)]
pub(super) fn encode_rows<S: Simd, K: Kernel>(
    simd: S,
    kernel: K,
    float: Float,
    values: &[u8],
    codes: &mut [u8],
    scale_bytes: &mut [u8],
    mut sums: Option<&mut Sums>,
) -> Result<(), Unencodable> {
    let count = Floats::<S>::LEN * ROW;
    let mut row = [Floats::<S>::splat(simd, 0.0); ROW];
    let mut staged = [0; MAX_LANES * ROW];
    let outputs =
        codes.chunks_mut(count * K::Element::BITS / 8).zip(scale_bytes.chunks_mut(count / K::GROUP));
    for (bytes, (codes, scale_bytes)) in values.chunks(count * float.size()).zip(outputs) {
        if float == Float::Bf16
            && sums.is_none()
            && kernel.encode_bf16(simd, bytes, codes, scale_bytes).is_some()
        {
            continue;
        }
        let scales = load_and_scale(simd, kernel, float, bytes, &mut row)?;
        store::<S, K>(simd, &row, &scales, &mut staged, codes, scale_bytes);
        if let Some(sums) = &mut sums {
            sums.add::<S, K>(simd, &row, &scales);
        }
    }
    Ok(())
}

/// Encodes the row in each lane, and writes as many of the codes and scales as the outputs have room for.
#[inline(always)]
pub(super) fn store<S: Simd, K: Kernel>(
    simd: S,
    row: &[Floats<S>; ROW],
    scales: &[Scales<S>; 2],
    staged: &mut [u8; MAX_LANES * ROW],
    codes: &mut [u8],
    scale_bytes: &mut [u8],
) {
    let count = Floats::<S>::LEN * ROW;
    let groups = ROW / K::GROUP;
    pack::<S, K>(simd, row, scales, staged);
    let pairs = scales[0].bytes | scales[1].bytes << 8;
    let mut staged_scales = [0; 2 * MAX_LANES];
    for (bytes, pair) in staged_scales.chunks_exact_mut(groups).zip(pairs.as_slice()) {
        bytes.copy_from_slice(&pair.to_le_bytes()[..groups]);
    }
    copy_start(&staged[..count * K::Element::BITS / 8], codes);
    copy_start(&staged_scales[..count / K::GROUP], scale_bytes);
}

/// Fills `to` from the start of `from`. In the usual case the compiler knows the length, and inlines the
/// copy.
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
    let bits = K::Element::BITS;
    let zeros = Words::<S>::splat(simd, 0);
    let per_word = if bits == 8 { 4 } else { 8 };
    let mut words = [zeros; 8];
    for (index, (word, columns)) in words.iter_mut().zip(row.chunks_exact(per_word)).enumerate() {
        let factors = scales[index * per_word / K::GROUP].factors;
        for (place, values) in (0..).zip(columns) {
            *word |= K::Element::encode(simd, K::scaled::<S>(*values, factors)) << (place * bits as u32);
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
