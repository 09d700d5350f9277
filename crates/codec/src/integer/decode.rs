//! Decodes integers of one to eight bits.

use crate::decode::{Findings, store};
use crate::float::{FloatType, with_float_type};
use crate::isa::vectorised;
use crate::{Float, Isa};

/// How a row's integers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// One byte each, in two's complement.
    Signed,
    /// One stream of bits, the first code in the low ones. Each integer is stored plus half the number of codes.
    Offset { bits: u32 },
    /// The same stream, of integers from zero up.
    Unsigned { bits: u32 },
}

/// Whole rows of a weight. A value is `(integer - zero point) * scale * factor`, computed in f32. With biases, it is
/// `integer * scale + bias`, and the product is rounded to the output's type too.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub storage: Storage,
    pub packed: &'a [u8],
    /// The bytes of each row, which may end in padding.
    pub row_bytes: usize,
    pub width: usize,
    /// How many neighbours share a scale. A row's last group may be shorter.
    pub group: usize,
    /// The group of each column, if groups are not runs of neighbours.
    pub column_groups: Option<&'a [u32]>,
    /// One for each group of each row, as are the zero points and the biases.
    pub scales: &'a [f32],
    pub zero_points: Option<&'a [f32]>,
    pub biases: Option<&'a [f32]>,
    pub factor: f32,
}

/// Values are decoded this many at a time, which is one or more whole vectors.
const STEP: usize = 16;

impl Storage {
    pub fn bits(self) -> u32 {
        match self {
            Storage::Signed => 8,
            Storage::Offset { bits } | Storage::Unsigned { bits } => bits,
        }
    }

    /// What [`Storage::unpack`] gives for the integer zero.
    fn zero(self) -> f32 {
        match self {
            Storage::Unsigned { .. } => 0.0,
            _ => (1 << (self.bits() - 1)) as f32,
        }
    }

    /// Unpacks a row to one unsigned byte for each code, as far as `codes` has room.
    #[inline(always)]
    fn unpack(self, packed: &[u8], codes: &mut [u8]) {
        match self.bits() {
            8 => {
                let flip = if self == Storage::Signed { 0x80 } else { 0 };
                for (code, byte) in codes.iter_mut().zip(packed) {
                    *code = byte ^ flip;
                }
            }
            4 => {
                for (pair, byte) in codes.as_chunks_mut().0.iter_mut().zip(packed) {
                    *pair = ((u16::from(*byte) << 4 | u16::from(*byte)) & 0x0f0f).to_le_bytes();
                }
            }
            bits => {
                let mask = |count: u32| (1u64 << (count * bits)) - 1;
                let starts = (0..packed.len()).step_by(bits as usize);
                for (eight, start) in codes.as_chunks_mut().0.iter_mut().zip(starts) {
                    let all = match packed[start..].first_chunk() {
                        Some(bytes) => u64::from_le_bytes(*bytes),
                        None => packed[start..].iter().rev().fold(0, |all, byte| all << 8 | u64::from(*byte)),
                    };
                    // Each step moves the upper half of every run of codes to the middle of its room.
                    let fours = all & mask(4) | (all >> (4 * bits) & mask(4)) << 32;
                    let of_pairs = mask(2) * 0x1_0000_0001;
                    let pairs = fours & of_pairs | (fours >> (2 * bits) & of_pairs) << 16;
                    let of_ones = mask(1) * 0x1_0001_0001_0001;
                    *eight = (pairs & of_ones | (pairs >> bits & of_ones) << 8).to_le_bytes();
                }
            }
        }
    }
}

impl Rows<'_> {
    /// Decodes the rows into `out`, in the type `to`.
    pub fn decode(self, isa: Isa, to: Float, out: &mut [u8]) -> Findings {
        let across = self.scales.len() / (self.packed.len() / self.row_bytes);
        let mut codes = vec![0u8; self.width.next_multiple_of(STEP)];
        let mut values = vec![0f32; codes.len()];
        let mut findings = Findings::default();
        let rows = self.packed.chunks(self.row_bytes).zip(out.chunks_mut(self.width * to.size()));
        vectorised!(isa, {
            for (row, (packed, out)) in rows.enumerate() {
                self.storage.unpack(packed, &mut codes);
                self.scale_row(row * across..(row + 1) * across, &codes, to, &mut values);
                store(&values[..self.width], to, out, &mut findings);
            }
        });
        if findings.not_finite {
            let mut numbers =
                [Some(self.scales), self.zero_points, self.biases].into_iter().flatten().flatten();
            let is_overflow = numbers.all(|number| number.is_finite());
            findings = Findings { not_finite: !is_overflow, overflow: findings.overflow || is_overflow };
        }
        findings
    }

    /// `groups` is the row's range of the scales.
    #[inline(always)]
    fn scale_row(&self, groups: std::ops::Range<usize>, codes: &[u8], to: Float, values: &mut [f32]) {
        let zero = self.storage.zero();
        let factor = self.factor;
        let scales = &self.scales[groups.clone()];
        match (self.biases, self.zero_points) {
            (Some(biases), _) => with_float_type!(to, F => {
                self.for_each_value(codes, scales, &biases[groups], values, #[inline(always)] |code, scale, bias| {
                    F::round(code * scale) + bias
                })
            }),
            (None, zero_points) => {
                // Without zero points the scales stand in for them, and are not used.
                let has_zero_points = zero_points.is_some();
                let zero_points = zero_points.map_or(scales, |zero_points| &zero_points[groups]);
                self.for_each_value(
                    codes,
                    scales,
                    zero_points,
                    values,
                    #[inline(always)]
                    |code, scale, zero_point| {
                        (code - if has_zero_points { zero + zero_point } else { zero }) * scale * factor
                    },
                )
            }
        }
    }

    /// Sets each value from its code, its group's scale, and its group's entry in `others`.
    #[inline(always)]
    fn for_each_value(
        &self,
        codes: &[u8],
        scales: &[f32],
        others: &[f32],
        values: &mut [f32],
        value: impl Fn(f32, f32, f32) -> f32,
    ) {
        let is_whole_steps = self.group.is_multiple_of(STEP) || self.group >= self.width;
        // Loops that change one slice in place are vectorised, where those over two were not.
        for (out, code) in values.iter_mut().zip(codes) {
            *out = f32::from(*code);
        }
        if let Some(groups) = self.column_groups {
            // With the bound in the loop, and no check that could panic, the compiler uses gathers.
            let last = scales.len().min(others.len()).checked_sub(1).expect("a row has a group");
            for (out, group) in values.iter_mut().zip(groups) {
                let group = last.min(*group as usize);
                *out = value(*out, scales[group], others[group]);
            }
        } else if is_whole_steps {
            let groups = values.as_chunks_mut::<STEP>().0.chunks_mut(self.group.div_ceil(STEP));
            for (steps, (&scale, &other)) in groups.zip(scales.iter().zip(others)) {
                for step in steps {
                    // Without `black_box`, the compiler vectorises across steps, with gathers.
                    for out in std::hint::black_box(step) {
                        *out = value(*out, scale, other);
                    }
                }
            }
        } else {
            for (column, out) in values[..self.width].iter_mut().enumerate() {
                *out = value(*out, scales[column / self.group], others[column / self.group]);
            }
        }
    }
}
