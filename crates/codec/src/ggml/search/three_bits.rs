//! Q3_K's search without importance.
//!
//! Each change to a group depends on the one before. So a block's 16 groups take turns, and each turn is split
//! into short loops whose rounds the processor can overlap.

use std::num::NonZero;

use fearless_simd::prelude::*;

use super::polish::{Moments, SWEEPS};
use crate::ggml::lanes::{TINY, nearest, nearest_small, outlined, peak, splat};
use crate::isa::Floats;

/// Returns the scales of a block's groups, and writes its `codes`, which are in `-4..4`.
#[inline(never)]
pub fn search<S: Simd>(simd: S, values: &[Floats<S>; 256], codes: &mut [Floats<S>; 256]) -> [Floats<S>; 16] {
    outlined!(simd, {
        let zeros = splat(simd, 0.0);
        let mut moments = [Moments::none(simd); 16];
        for (group, moments) in moments.iter_mut().enumerate() {
            *moments = start(simd, &values[16 * group..][..16], &mut codes[16 * group..][..16]);
        }
        let mut block = Block { values, codes, moments, others: moments, wanted: [zeros; 16] };
        // For each place in a group, a bit for each group that changed there or later in the last sweep.
        let mut changed_since = [u16::MAX; 16];
        for _ in 0..SWEEPS {
            let mut changed = 0;
            for (place, changed_here) in changed_since.iter_mut().enumerate() {
                // A group that has not changed since this place was last tried never will.
                let differing = block.propose(place, changed | *changed_here);
                *changed_here = block.accept(simd, place, differing);
                changed |= *changed_here;
            }
            if changed == 0 {
                break;
            }
            for place in (0..15).rev() {
                changed_since[place] |= changed_since[place + 1];
            }
        }
        let mut scales = [zeros; 16];
        for (scale, moments) in scales.iter_mut().zip(&block.moments) {
            *scale = moments.scale(simd);
        }
        scales
    })
}

struct Block<'a, S: Simd> {
    values: &'a [Floats<S>; 256],
    codes: &'a mut [Floats<S>; 256],
    moments: [Moments<S>; 16],
    /// Each group's moments without the place that is being tried.
    others: [Moments<S>; 16],
    /// The code that each group's other values suggest for that place.
    wanted: [Floats<S>; 16],
}

impl<S: Simd> Block<'_, S> {
    /// Finds the best code for `place` in each of `groups`, and returns those where it has another.
    #[inline(always)]
    fn propose(&mut self, place: usize, groups: u16) -> u16 {
        for group in Groups(groups) {
            let at = 16 * group + place;
            let value = self.values[at];
            self.others[group] = self.moments[group].without(value, value * value, self.codes[at]);
            self.wanted[group] = self.others[group].unrounded_code(value);
        }
        let mut differing = 0;
        for group in Groups(groups) {
            self.wanted[group] = nearest::<S>(self.wanted[group]).max(-4.0).min(3.0);
            differing |= u16::from(self.differs(place, group).any_true()) << group;
        }
        differing
    }

    /// llama.cpp polishes only where the scale is positive.
    #[inline(always)]
    fn differs(&self, place: usize, group: usize) -> S::mask32s {
        self.others[group].cross.simd_gt(0.0) & self.wanted[group].simd_ne(self.codes[16 * group + place])
    }

    /// Takes the wanted codes that improve the fit, and returns the groups that changed.
    #[inline(always)]
    fn accept(&mut self, simd: S, place: usize, groups: u16) -> u16 {
        let mut changed = 0;
        for group in Groups(groups) {
            let at = 16 * group + place;
            let value = self.values[at];
            let new = self.others[group].with(value, value * value, self.wanted[group]);
            let allowed = self.differs(place, group) & new.square.simd_gt(0.0);
            let better = self.moments[group].improve(new, allowed);
            self.codes[at] += better.select(self.wanted[group] - self.codes[at], splat(simd, 0.0));
            changed |= u16::from(better.any_true()) << group;
        }
        changed
    }
}

/// The groups whose bits are set.
struct Groups(u16);

impl Iterator for Groups {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let group = NonZero::new(self.0)?.trailing_zeros();
        self.0 &= self.0 - 1;
        Some(group as usize)
    }
}

/// Codes a group so that its peak is -4. A tiny group gets moments of 0, which no change is allowed to improve.
#[inline(always)]
fn start<S: Simd>(simd: S, values: &[Floats<S>], codes: &mut [Floats<S>]) -> Moments<S> {
    let peak = peak(simd, values);
    let factor = splat(simd, -4.0) / peak;
    let tiny = peak.abs().simd_lt(TINY);
    let mut moments = Moments::none(simd);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = tiny.select(splat(simd, -4.0), nearest_small::<S>(factor * *value).min(3.0));
        moments = moments.with(*value, *value * *value, *code);
    }
    Moments {
        cross: tiny.select(splat(simd, 0.0), moments.cross),
        square: tiny.select(splat(simd, 0.0), moments.square),
    }
}
