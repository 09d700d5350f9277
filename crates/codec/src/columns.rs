//! Transposes short rows of values, so that each row lies in one SIMD lane.
//!
//! A group's amax, scale and packed codes then need no operation across lanes, and sums are added in the
//! same order at every vector width.

use fearless_simd::prelude::*;

use crate::Float;
use crate::float::{Bf16, F16, HIGH_HALF, Half};
use crate::isa::{Floats, MAX_LANES, Words};

/// Loads one row of `N` values into each lane, as `N` column vectors. `HALF` must be `N / 2`.
#[inline(always)]
pub(crate) fn load<S: Simd, const N: usize, const HALF: usize>(
    simd: S,
    float: Float,
    rows: &[u8],
    columns: &mut [Floats<S>; N],
) {
    match float {
        Float::Bf16 => widen::<S, Bf16, HALF>(simd, rows, columns),
        Float::F16 => widen::<S, F16, HALF>(simd, rows, columns),
        Float::F32 => {
            for (column, words) in columns.iter_mut().zip(&load_words::<S, N>(simd, rows)) {
                *column = words.bitcast();
            }
        }
    }
}

/// As [`load`], for `rows` that may be too few to fill the lanes. The rest are zeros. `N` is at most 32.
#[inline(always)]
pub(crate) fn load_padded<S: Simd, const N: usize, const HALF: usize>(
    simd: S,
    float: Float,
    rows: &[u8],
    columns: &mut [Floats<S>; N],
) {
    let mut padded;
    let whole = if rows.len() == Floats::<S>::LEN * N * float.size() {
        rows
    } else {
        padded = [0; MAX_LANES * 32 * 4];
        padded[..rows.len()].copy_from_slice(rows);
        &padded
    };
    load::<S, N, HALF>(simd, float, whole, columns);
}

#[inline(always)]
fn widen<S: Simd, F: Half, const PAIRS: usize>(simd: S, rows: &[u8], columns: &mut [Floats<S>]) {
    for ([first, second], pair) in
        columns.as_chunks_mut().0.iter_mut().zip(load_words::<S, PAIRS>(simd, rows))
    {
        *first = F::widen_high_halves::<S>(pair << 16);
        *second = F::widen_high_halves::<S>(pair & HIGH_HALF);
    }
}

/// Transposes rows of `N` words into `N` column vectors.
#[inline(always)]
fn load_words<S: Simd, const N: usize>(simd: S, rows: &[u8]) -> [Words<S>; N] {
    let mut words = [Words::<S>::splat(simd, 0); N];
    for (words, bytes) in words.iter_mut().zip(rows[..N * S::u8s::LEN].chunks_exact(S::u8s::LEN)) {
        *words = S::u8s::from_slice(simd, bytes).bitcast();
    }
    // Each round of shuffles rotates the bits of a word's index by one place. Rotating either way gives the
    // transpose, and deinterleaving takes fewer rounds for short rows.
    if N < Words::<S>::LEN && N <= 4 {
        for _ in 0..N.ilog2() {
            let before = words;
            for at in 0..N / 2 {
                (words[at], words[at + N / 2]) = before[2 * at].deinterleave(before[2 * at + 1]);
            }
        }
        words
    } else {
        shuffle::<S, N>(words, Words::<S>::LEN.ilog2())
    }
}

/// Writes `columns` as rows of `N` words.
#[inline(always)]
pub(crate) fn store<S: Simd, const N: usize>(columns: [Words<S>; N], rows: &mut [u8]) {
    let places = rows[..N * S::u8s::LEN].chunks_exact_mut(S::u8s::LEN);
    for (bytes, words) in places.zip(shuffle::<S, N>(columns, N.ilog2())) {
        words.to_bytes().store_slice(bytes);
    }
}

/// Interleaves the first half of all the words with the second half, and repeats that `times` times.
#[inline(always)]
fn shuffle<S: Simd, const N: usize>(mut words: [Words<S>; N], times: u32) -> [Words<S>; N] {
    // The rounds are written out because the compiler would not unroll a loop, and would keep the words in
    // memory.
    macro_rules! rounds {
        ($($round:literal)*) => {$(
            if $round < times {
                let before = words;
                for at in 0..N / 2 {
                    (words[2 * at], words[2 * at + 1]) = before[at].interleave(before[at + N / 2]);
                }
            }
        )*};
    }
    rounds!(0 1 2 3);
    words
}
