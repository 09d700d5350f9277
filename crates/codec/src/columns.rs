//! Short rows of values, turned so that each row lies in one lane of the CPU's vectors.
//!
//! A group's largest value, its scale and its packed codes then need no step across lanes, and sums
//! have one order whatever the vectors' width.

use fearless_simd::prelude::*;

use crate::Float;
use crate::float::{Bf16, F16, Half};

pub(crate) type Floats<S> = <S as Simd>::f32s;
pub(crate) type Words<S> = <S as Simd>::u32s;

/// The lanes of the widest vectors.
pub(crate) const MAX_LANES: usize = 16;

/// The `N` columns of one row for each lane. `HALF` is `N / 2`.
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
            for (column, words) in columns.iter_mut().zip(load_words::<S, N>(simd, rows)) {
                *column = words.bitcast();
            }
        }
    }
}

#[inline(always)]
fn widen<S: Simd, E: Half, const PAIRS: usize>(simd: S, rows: &[u8], columns: &mut [Floats<S>]) {
    for ([first, second], pair) in
        columns.as_chunks_mut().0.iter_mut().zip(load_words::<S, PAIRS>(simd, rows))
    {
        (*first, *second) =
            (E::widen_high_halves::<S>(pair << 16), E::widen_high_halves::<S>(pair & 0xffff_0000));
    }
}

/// The columns of rows of `N` words.
#[inline(always)]
fn load_words<S: Simd, const N: usize>(simd: S, rows: &[u8]) -> [Words<S>; N] {
    let mut words = [Words::<S>::splat(simd, 0); N];
    for (words, bytes) in words.iter_mut().zip(rows[..N * S::u8s::LEN].chunks_exact(S::u8s::LEN)) {
        *words = S::u8s::from_slice(simd, bytes).bitcast();
    }
    // A shuffle turns the bits of each word's index by one place, so either way gets there.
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

/// Interleaves the first half of all the words with the second, so many `times`.
#[inline(always)]
fn shuffle<S: Simd, const N: usize>(mut words: [Words<S>; N], times: u32) -> [Words<S>; N] {
    // Written out, since a loop would not be unrolled, and would keep the words in memory.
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
