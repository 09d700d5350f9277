//! Formats with a one-byte scale for every 16 or 32 values: MXFP8, MXFP4, NVFP4 and NF3.

mod kernels;
mod nf3;
mod rows;

use self::kernels::{Mx, Nvfp4};
pub use self::nf3::{Nf3Rule, nf3_loss};
use self::rows::{Sums, encode_rows};
use crate::isa::vectorised;
use crate::number::{Code, E2m1, E4m3};
use crate::{Float, Isa, NotFinite, Number};

/// A format, with how its scales are chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grouped {
    Mxfp8(PowerRule),
    Mxfp4(PowerRule),
    /// With the scale of the whole tensor, from [`nvfp4_global_scale`].
    Nvfp4(f32),
    Nf3(Nf3Rule),
}

/// When a power-of-two scale steps up, for a largest value of `m * 2^e`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PowerRule {
    /// As soon as a value would be clipped: vLLM, ModelOpt, torchao's `RCEIL`.
    Ceil,
    /// From `m` = 1.75.
    CompressedTensors,
    /// Never, as in the OCP standard; large values are clipped.
    Floor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unencodable {
    #[error(transparent)]
    NotFinite(#[from] NotFinite),
    #[error("holds a value of 32 or more, which is beyond NF3's largest scale")]
    TooLarge,
}

/// NVFP4's second scale, which multiplies: it makes the largest block's scale 448.
pub fn nvfp4_global_scale(largest: f32) -> f32 {
    // Near zero, the least block scale times this would underflow, and be divided by.
    Some(largest / (E2m1::MAX * E4m3::MAX)).filter(|scale| scale.is_normal()).unwrap_or(1.0)
}

impl Grouped {
    /// The values that share a scale.
    pub fn group(self) -> usize {
        if let Grouped::Nvfp4(_) = self { 16 } else { 32 }
    }

    pub fn number(self) -> Number {
        match self {
            Grouped::Mxfp8(_) => Number::E4m3,
            Grouped::Mxfp4(_) | Grouped::Nvfp4(_) => Number::E2m1,
            Grouped::Nf3(_) => Number::Nf3,
        }
    }

    /// Encodes whole groups, one for each byte of `scales`.
    pub fn encode(
        self,
        isa: Isa,
        float: Float,
        values: &[u8],
        codes: &mut [u8],
        scales: &mut [u8],
    ) -> Result<(), Unencodable> {
        self.run(isa, float, values, [codes, scales], None)
    }

    /// As [`Grouped::encode`]. Returns the sum of the squared errors, and that of the squared values.
    pub fn encode_measured(
        self,
        isa: Isa,
        float: Float,
        values: &[u8],
        codes: &mut [u8],
        scales: &mut [u8],
    ) -> Result<[f64; 2], Unencodable> {
        let mut sums = Sums::default();
        self.run(isa, float, values, [codes, scales], Some(&mut sums)).map(|()| sums.totals())
    }

    fn run(
        self,
        isa: Isa,
        float: Float,
        values: &[u8],
        outputs: [&mut [u8]; 2],
        sums: Option<&mut Sums>,
    ) -> Result<(), Unencodable> {
        macro_rules! with {
            ($kernel:expr) => {
                vectorised!(isa, simd => encode_rows(simd, $kernel, float, values, outputs, sums))
            };
        }
        match self {
            Grouped::Mxfp8(rule) => with!(Mx::<E4m3>::new(rule)),
            Grouped::Mxfp4(rule) => with!(Mx::<E2m1>::new(rule)),
            Grouped::Nvfp4(global) => with!(Nvfp4(global)),
            Grouped::Nf3(rule) => with!(rule),
        }
    }
}
