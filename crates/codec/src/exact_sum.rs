//! A sum of floats that does not depend on the order of its terms.

use std::ops::AddAssign;

/// The number of f64 exponents that share a bin. A term then takes 53 + 32 bits, which leaves a bin room
/// for 2^43 terms.
const BIN_EXPONENTS: u64 = 32;
const BINS: usize = 2048 / BIN_EXPONENTS as usize;

/// Adds terms as integers, in one bin for each range of exponents, so that no addition rounds. A sum of
/// zeros allocates nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct ExactSum(Option<Box<[u128; BINS]>>);

impl ExactSum {
    /// Adds a finite `term` that is not negative. A subnormal term counts as zero.
    #[inline]
    pub fn add(&mut self, term: f64) {
        let exponent = term.to_bits() >> 52;
        if exponent > 0 {
            let mantissa = term.to_bits() & ((1 << 52) - 1) | 1 << 52;
            self.bins()[(exponent / BIN_EXPONENTS) as usize] +=
                u128::from(mantissa) << (exponent % BIN_EXPONENTS);
        }
    }

    pub fn total(&self) -> f64 {
        let mut total = 0.0;
        for (index, bin) in (0..).zip(self.0.iter().flat_map(|bins| bins.iter())) {
            // The exponent's bias and the 52 places of the mantissa are removed in two steps, because
            // their product would underflow.
            total += *bin as f64 * 2f64.powi(-53) * 2f64.powi(index * BIN_EXPONENTS as i32 - 1022);
        }
        total
    }

    fn bins(&mut self) -> &mut [u128; BINS] {
        self.0.get_or_insert_with(|| Box::new([0; BINS]))
    }
}

impl AddAssign for ExactSum {
    fn add_assign(&mut self, other: ExactSum) {
        if let Some(others) = other.0 {
            for (bin, other) in self.bins().iter_mut().zip(*others) {
                *bin += other;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn total(terms: impl IntoIterator<Item = f64>) -> f64 {
        let mut sum = ExactSum::default();
        terms.into_iter().for_each(|term| sum.add(term));
        sum.total()
    }

    #[test]
    fn one_term_of_any_size_comes_back_unchanged() {
        for term in [0.0, f64::MIN_POSITIVE, 1e-90, 0.1, 1.0, 1e77, f64::MAX] {
            assert_eq!(total([term]), term);
        }
    }

    #[test]
    fn small_terms_are_not_lost_beside_a_large_one() {
        let terms = || std::iter::once(2f64.powi(53)).chain([1.0; 1000]);
        assert_eq!(total(terms()), 2f64.powi(53) + 1000.0);
        assert_eq!(total(terms().rev()), 2f64.powi(53) + 1000.0);
    }
}
