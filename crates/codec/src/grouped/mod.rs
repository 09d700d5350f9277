//! Formats with a one-byte scale for every 16 or 32 values: MXFP8, MXFP4, NVFP4 and NF3.

mod error;
mod importance;
mod kernels;
mod nf3;
mod rows;

pub use self::error::Unencodable;
pub use self::importance::Importance;
pub use self::kernels::PowerRule;
use self::kernels::{ComfyNvfp4, Mx, Nvfp4};
pub use self::nf3::{Nf3Rule, nf3_loss};
use self::rows::{Sums, encode_rows};
use crate::isa::vectorised;
use crate::number::{E2m1, E4m3, Element};
use crate::{Float, Isa, Loss, Losses, Number};

/// A grouped format, together with the rule that chooses its scales.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grouped {
    Mxfp8(PowerRule),
    Mxfp4(PowerRule),
    /// The field is the tensor's global scale, from [`nvfp4_global_scale`].
    Nvfp4(f32),
    /// The same by ComfyUI's formula, which rounds a few scales otherwise and lets a scale be zero.
    ComfyNvfp4(f32),
    Nf3(Nf3Rule),
}

/// Computes NVFP4's global scale from the tensor's amax. It multiplies every group's scale, and is chosen
/// so that the largest of those is 448.
pub fn nvfp4_global_scale(amax: f32) -> f32 {
    // With a subnormal global scale, a group's scale could underflow to zero and then be a divisor.
    Some(amax / (E2m1::MAX * E4m3::MAX)).filter(|scale| scale.is_normal()).unwrap_or(1.0)
}

impl Grouped {
    /// Returns the number of values that share a scale.
    pub fn group(self) -> usize {
        if let Grouped::Nvfp4(_) | Grouped::ComfyNvfp4(_) = self { 16 } else { 32 }
    }

    pub fn number(self) -> Number {
        match self {
            Grouped::Mxfp8(_) => Number::E4m3,
            Grouped::Mxfp4(_) | Grouped::Nvfp4(_) | Grouped::ComfyNvfp4(_) => Number::E2m1,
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
        self.run(isa, float, values, codes, scales, None)
    }

    /// Encodes as [`Grouped::encode`] does, and measures the loss of every value.
    pub fn encode_measured(
        self,
        isa: Isa,
        float: Float,
        values: &[u8],
        codes: &mut [u8],
        scales: &mut [u8],
    ) -> Result<Loss, Unencodable> {
        let mut sums = Sums::default();
        self.run(isa, float, values, codes, scales, Some(&mut sums)).map(|()| sums.totals())
    }

    /// Encodes with the scales that do the least harm where it matters, and measures the loss. MXFP8 has nothing to
    /// gain from another scale, so it is encoded as ever, and its columns all count alike.
    pub fn encode_by_importance(
        self,
        isa: Isa,
        float: Float,
        values: &[u8],
        importance: Importance,
        codes: &mut [u8],
        scales: &mut [u8],
    ) -> Result<Losses, Unencodable> {
        macro_rules! with {
            ($kernel:expr) => {
                vectorised!(isa, simd => {
                    importance::encode_rows(simd, $kernel, (float, values), importance, codes, scales)
                })
            };
        }
        match self {
            Grouped::Mxfp8(_) => self.encode_measured(isa, float, values, codes, scales).map(Losses::from),
            Grouped::Mxfp4(rule) => with!(Mx::<E2m1>::new(rule)),
            Grouped::Nvfp4(global) | Grouped::ComfyNvfp4(global) => with!(Nvfp4(global)),
            Grouped::Nf3(_) => with!(Nf3Rule::Absmax),
        }
    }

    fn run(
        self,
        isa: Isa,
        float: Float,
        values: &[u8],
        codes: &mut [u8],
        scales: &mut [u8],
        sums: Option<&mut Sums>,
    ) -> Result<(), Unencodable> {
        macro_rules! with {
            ($kernel:expr) => {
                vectorised!(isa, simd => encode_rows(simd, $kernel, float, values, codes, scales, sums))
            };
        }
        match self {
            Grouped::Mxfp8(rule) => with!(Mx::<E4m3>::new(rule)),
            Grouped::Mxfp4(rule) => with!(Mx::<E2m1>::new(rule)),
            Grouped::Nvfp4(global) => with!(Nvfp4(global)),
            Grouped::ComfyNvfp4(global) => with!(ComfyNvfp4(global)),
            Grouped::Nf3(rule) => with!(rule),
        }
    }
}
