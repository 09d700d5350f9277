//! Checks the DF11 encoder against the CPU's, and the decoders against the values that were encoded.

use ckptforge_codec::df11::{Codebook, Encoder, MAX_BLOCK_VALUES, Span, Stream, scan};
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{Dtype, Error, Result};
use ckptforge_formats::df11::Df11Group;

use super::data::{noise, tensor, weights};
use super::outcome::{of_arrays, of_results};
use super::suite::Suite;
use crate::compare::Mismatches;
use crate::df11::{Df11Kernel, Packed, Scanned};

pub(super) const OURS: &str = "decode df11";
pub(super) const OFFICIAL: &str = "decode df11, official";

/// Generates BF16 values with these exponents, and random signs and mantissas.
fn with_exponents(exponents: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let exponents: Vec<u8> = exponents.into_iter().collect();
    let value = |(exponent, raw): (&u8, u8)| {
        u16::from(raw >> 7) << 15 | u16::from(*exponent) << 7 | u16::from(raw & 127)
    };
    exponents.iter().zip(noise(exponents.len())).map(value).flat_map(u16::to_le_bytes).collect()
}

/// Returns counts that give exponent 100 a code of 1 bit, 101 one of 2 bits, and so on up to 32 bits for 131.
fn halving_counts() -> [u64; 256] {
    std::array::from_fn(|exponent| if (100..132).contains(&exponent) { 2 << (131 - exponent) } else { 0 })
}

impl Suite<'_> {
    pub fn df11_edges(&mut self) -> Result<()> {
        for count in [1, 7, 2048, 2049, 530_001] {
            self.df11("bell-shaped", &Float::Bf16.store(&weights(count)), None)?;
        }
        // A large GPU would give each thread block one turn, and never reuse its shared memory.
        let multiprocessors = std::mem::replace(&mut self.lane.multiprocessors, 1);
        self.df11("on one multiprocessor", &Float::Bf16.store(&weights(200_003)), None)?;
        self.lane.multiprocessors = multiprocessors;
        self.df11("all of one exponent", &with_exponents([127; 70_000]), None)?;
        let lengths = noise(9000).into_iter().map(|byte| 100 + byte % 32);
        self.df11("codes of up to 32 bits", &with_exponents(lengths), Some(halving_counts()))?;
        // Streams that end on, just before and just after the end of a byte, a chunk and a block.
        for before in [62, 32_766] {
            for last in [1, 2, 3, 5, 10, 32] {
                let exponents = std::iter::repeat_n(101, before / 2).chain([99 + last]);
                let about = format!("{before} bits and a code of {last}");
                self.df11(&about, &with_exponents(exponents), Some(halving_counts()))?;
            }
        }
        Ok(())
    }

    /// Encodes and decodes `values`. The code book comes from `book_counts` if given, or else from the values.
    pub fn df11(&mut self, about: &str, values: &[u8], book_counts: Option<[u64; 256]>) -> Result<()> {
        let isa = Isa::current();
        let count = values.len() as u64 / 2;
        let about = format!("{count} values, {about}");
        let mut raw = vec![0; count as usize];
        let mut counts = [0; 256];
        let histogram = scan(isa, values, &mut raw);
        histogram.iter().for_each(|(exponent, count)| counts[usize::from(*exponent)] = u64::from(*count));
        let book = Codebook::reference(&book_counts.unwrap_or(counts)).map_err(Error::check_failed)?;
        let last_code_bits = book.bits(&scan(isa, &values[values.len() - 2..], &mut [0]));
        let totals = Stream { values: count, bits: book.bits(&histogram), last_code_bits };
        let mut span = Span::default();
        let is_encoded = Encoder::new(book.clone()).encode(isa, totals, 0, 0..totals.bits, values, &mut span);
        let packed = Packed { stream: span.stream().into(), gaps: span.gaps, positions: span.positions };
        self.case("encode df11", about.clone(), |lane| {
            let input = lane.upload(values)?;
            let Scanned { sign_mantissa: found_raw, counts: found_counts } = lane.df11_histogram(input)?;
            // SAFETY: the totals were counted from these values, with this book.
            let found = unsafe { lane.df11_pack(input, &book, totals) }?;
            Ok(of_results(&true, &is_encoded)
                .or_else(|| of_arrays("sign_mantissa", &found_raw, &raw))
                .or_else(|| of_arrays("histogram", &found_counts, &counts))
                .or_else(|| of_arrays("stream", &found.stream, &packed.stream))
                .or_else(|| of_arrays("gaps", &found.gaps, &packed.gaps))
                .or_else(|| of_arrays("positions", &found.positions, &packed.positions)))
        })?;

        let [stream, gaps, sign_mantissa, values] =
            [&packed.stream, &packed.gaps, &raw, values].map(|bytes| tensor(Dtype::U8, bytes));
        let group =
            Df11Group { luts: book.luts(), positions: packed.positions, stream, gaps, sign_mantissa, values };
        let fits_official = group.positions.windows(2).all(|block| block[1] - block[0] <= MAX_BLOCK_VALUES);
        for kernel in self.df11_kernels.clone() {
            let name = match kernel {
                Df11Kernel::Ours => OURS,
                Df11Kernel::Official if fits_official => OFFICIAL,
                Df11Kernel::Official => continue,
            };
            self.case(name, about.clone(), |lane| {
                let Mismatches { count: wrong, first } = lane.check_df11(&group, kernel, 0..count)?;
                Ok(first.map(|first| format!("{wrong} bytes are wrong, from value {}", first / 2)))
            })?;
        }
        Ok(())
    }
}
