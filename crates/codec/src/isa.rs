//! The choice of instruction set, made at run time.

use std::sync::LazyLock;

use fearless_simd::{Level, Simd};

/// A vector of f32 in the native width of the instruction set `S`.
pub(crate) type Floats<S> = <S as Simd>::f32s;

/// A vector of u32 with as many lanes as [`Floats`].
pub(crate) type Words<S> = <S as Simd>::u32s;

/// The number of 32-bit lanes in the widest vectors, which are AVX-512's.
pub(crate) const MAX_LANES: usize = 16;

/// An instruction set that this CPU has. Results never depend on it.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    name: &'static str,
    pub(crate) level: Level,
}

impl Isa {
    /// The environment variable that selects a lesser instruction set, by name.
    pub const VARIABLE: &str = "CKPTFORGE_SIMD";

    /// Lists the instruction sets that this CPU has, best first.
    pub fn available() -> Vec<Isa> {
        let best = Level::new();
        let levels = [
            #[cfg(target_arch = "x86_64")]
            ("avx512", best.as_avx512().map(Level::Avx512)),
            #[cfg(target_arch = "x86_64")]
            ("avx2", best.as_avx2().map(Level::Avx2)),
            #[cfg(target_arch = "aarch64")]
            ("neon", best.as_neon().map(Level::Neon)),
            ("baseline", Some(Level::baseline())),
        ];
        levels.into_iter().filter_map(|(name, level)| Some(Isa { name, level: level? })).collect()
    }

    /// Returns the instruction set that [`Isa::VARIABLE`] names if the CPU has it, and otherwise the best.
    pub fn current() -> Isa {
        static CURRENT: LazyLock<Isa> = LazyLock::new(|| {
            let wanted = std::env::var(Isa::VARIABLE).unwrap_or_default();
            let available = Isa::available();
            *available.iter().find(|isa| isa.name == wanted).unwrap_or(&available[0])
        });
        *CURRENT
    }

    pub fn name(self) -> &'static str {
        self.name
    }
}

/// Compiles `$body` for every instruction set and runs the version for `$isa`. Functions that the body
/// calls must be `#[inline(always)]`, or they are compiled for the baseline only.
macro_rules! vectorised {
    ($isa:expr, $simd:ident => $body:expr) => {
        fearless_simd::dispatch!($isa.level, $simd => $body)
    };
    ($isa:expr, $body:expr) => {
        fearless_simd::dispatch!($isa.level, _simd => $body)
    };
}
pub(crate) use vectorised;
