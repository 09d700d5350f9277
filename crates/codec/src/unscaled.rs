//! Casts floats to FP8 with no scale, as PyTorch does.

use crate::decode::Findings;
use crate::float::{FloatType, with_float_type};
use crate::isa::vectorised;
use crate::number::{E4m3, E5m2};
use crate::scaled::in_fours;
use crate::{Float, Isa, Number};

/// Rounds `values` to `number`, which is E4M3 or E5M2.
pub fn cast(isa: Isa, from: Float, values: &[u8], number: Number, codes: &mut [u8]) -> Findings {
    let amax = with_float_type!(from, F => vectorised!(isa, simd => {
        if number == Number::E5m2 {
            in_fours::<_, F, E5m2, false>(simd, F::view(values), codes, #[inline(always)] |values| values);
        } else {
            in_fours::<_, F, E4m3, false>(simd, F::view(values), codes, #[inline(always)] |values| values);
        }
        F::amax(F::view(values))
    }));
    if amax <= number.max() { Findings::default() } else { mend_ends(from, values, number, codes) }
}

/// The loop above clamps. This one gives NaN and infinity their codes, and finds the values that overflow.
#[cold]
fn mend_ends(from: Float, values: &[u8], number: Number, codes: &mut [u8]) -> Findings {
    let mut findings = Findings::default();
    for (value, code) in from.load(values).into_iter().zip(codes) {
        let sign = u8::from(value.is_sign_negative()) << 7;
        if value.is_infinite() && number == Number::E5m2 {
            *code = sign | 0x7c;
        } else if !value.is_finite() {
            *code = sign | 0x7f;
        }
        // The tie above E4M3's largest value rounds down to it, and the tie above E5M2's rounds up.
        let is_beyond = if number == Number::E5m2 { value.abs() >= 61440.0 } else { value.abs() > 464.0 };
        findings.not_finite |= !value.is_finite();
        findings.overflow |= value.is_finite() && is_beyond;
    }
    findings
}
