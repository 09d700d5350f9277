//! The other tests try every instruction set that is available, so on Arm they would pass without NEON too.

#![cfg(target_arch = "aarch64")]

use ckptforge_codec::Isa;

#[test]
fn neon_is_the_best_instruction_set() {
    assert_eq!(Isa::available()[0].name(), "neon");
}
