//! The choice of instruction set, made at run time.

use std::sync::LazyLock;

use fearless_simd::Simd;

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

/// The proof that the CPU has an instruction set. The SIMD crate has more levels, and each costs a copy of
/// every codec.
///
/// Its AVX-512 needs Ice Lake, so Skylake gets AVX2. Compiling the AVX2 code with Skylake's features saves 5% at most.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "x86_64")]
    Sse2(fearless_simd::Sse2),
    #[cfg(not(target_arch = "x86_64"))]
    Other(fearless_simd::Level),
}

impl Isa {
    /// The environment variable that selects a lesser instruction set, by name.
    pub const VARIABLE: &str = "CKPTFORGE_SIMD";

    /// Lists the instruction sets that this CPU has, best first.
    pub fn available() -> Vec<Isa> {
        let best = fearless_simd::Level::new();
        #[cfg(target_arch = "x86_64")]
        let levels = [
            ("avx512", best.as_avx512().map(Level::Avx512)),
            ("avx2", best.as_avx2().map(Level::Avx2)),
            ("baseline", best.as_sse2().map(Level::Sse2)),
        ];
        #[cfg(not(target_arch = "x86_64"))]
        let levels = [
            #[cfg(target_arch = "aarch64")]
            ("neon", best.as_neon().map(|_| Level::Other(best))),
            ("baseline", Some(Level::Other(fearless_simd::Level::baseline()))),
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
    (@with $simd:ident => $body:expr) => {
        fearless_simd::Simd::vectorize($simd, #[inline(always)] || $body)
    };
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa.level {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Level::Avx512($simd) => $crate::isa::vectorised!(@with $simd => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Level::Avx2($simd) => $crate::isa::vectorised!(@with $simd => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Level::Sse2($simd) => $crate::isa::vectorised!(@with $simd => $body),
            #[cfg(not(target_arch = "x86_64"))]
            $crate::isa::Level::Other(level) => fearless_simd::dispatch!(level, $simd => $body),
        }
    };
    ($isa:expr, $body:expr) => {
        $crate::isa::vectorised!($isa, _simd => $body)
    };
}
pub(crate) use vectorised;
