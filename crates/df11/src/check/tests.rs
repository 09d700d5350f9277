//! Whatever the packer writes passes the check, and damage does not.

use std::collections::BTreeSet;
use std::sync::Mutex;

use ckptforge_engine::{Dtype, ErrorKind, Executor, Outcome, Packer, Progress, RunDiagnostics, Spec, Tensor};

use super::*;
use crate::group::Member;
use crate::packer::GroupPacker;

fn check_groups(checkpoint: &Checkpoint) -> Vec<Error> {
    let groups = ckptforge_formats::df11::groups(&checkpoint.tensors);
    groups.into_iter().filter_map(|name| group_fault(name, checkpoint)).collect()
}

/// A checkpoint with one group, `g`, of values that have these exponents.
fn packed(exponents: &[u8]) -> Checkpoint {
    let bytes: Vec<u8> =
        exponents.iter().flat_map(|exponent| (u16::from(*exponent) << 7).to_le_bytes()).collect();
    let member = (
        Member::new("", vec![exponents.len()]),
        Tensor::inline(Spec::new(Dtype::BF16, [exponents.len()]), bytes),
    );
    let packer = GroupPacker::new("g", vec![member], None, RunDiagnostics::default());
    let outputs = Mutex::new(vec![Vec::new(); 6]);
    let sink = |output: usize, _: u64, bytes: &[u8]| {
        outputs.lock().unwrap()[output].extend_from_slice(bytes);
        Ok(())
    };
    let progress = Progress::default();
    let mut run = packer.start(Executor { progress: &progress, block_bytes: 1 << 15 }).unwrap();
    for piece in 0..run.pieces() {
        run.scan(piece, &sink).unwrap();
    }
    let Outcome::Shapes(shapes) = run.conclude().unwrap() else { panic!("declined") };
    for piece in 0..run.pieces() {
        run.write(piece, &sink).unwrap();
    }
    let scanned = packer.scanned_outputs().into_iter().map(|output| output.name).zip(shapes);
    let stored = packer.fixed_outputs().into_iter().chain(scanned).zip(outputs.into_inner().unwrap());
    let tensors = stored.map(|((name, spec), bytes)| (name, Tensor::inline(spec, bytes))).collect();
    Checkpoint { tensors, ..Checkpoint::default() }
}

fn edited(checkpoint: &Checkpoint, suffix: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Checkpoint {
    let mut checkpoint = checkpoint.clone();
    let tensor = checkpoint.tensors.get_mut(&format!("g.{suffix}")).unwrap();
    let mut bytes = tensor.prepared().unwrap().to_vec().unwrap();
    edit(&mut bytes);
    let is_resized = bytes.len() as u64 != tensor.spec.bytes();
    *tensor = Tensor::inline(
        if is_resized { Spec::new(Dtype::U8, [bytes.len()]) } else { tensor.spec.clone() },
        bytes,
    );
    checkpoint
}

#[track_caller]
fn assert_fails(checkpoint: &Checkpoint, words: &str) {
    let errors = check_groups(checkpoint);
    assert_eq!(errors.iter().map(Error::kind).collect::<Vec<_>>(), [ErrorKind::Check]);
    assert!(errors[0].to_string().contains(words) && errors[0].to_string().contains("`g`"), "{}", errors[0]);
}

fn bell(seed: u64, count: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| (((random.f32() + random.f32() - 1.0) * 0.05).to_bits() >> 23) as u8).collect()
}

#[test]
fn odd_histograms_are_written_so_that_the_kernel_reads_them() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..150 {
        let mut exponents = Vec::new();
        for _ in 0..1 << random.u32(..9) {
            let most = if random.u8(..16) == 0 { 40_000 } else { 1 << random.u32(..8) };
            exponents.extend(vec![random.u8(..240); random.usize(1..=most)]);
        }
        if random.bool() {
            random.shuffle(&mut exponents);
        }
        assert_eq!(check_groups(&packed(&exponents)).first().map(Error::to_string), None, "round {round}");
    }
}

#[test]
fn every_ending_of_a_stream_passes() {
    // The last code is long, so that it can spill by a whole byte.
    let exponents = |filler: usize, odd: usize| -> Vec<u8> {
        let ladder = (1..10).flat_map(|step| vec![100 + step; 1 << step]);
        (0..filler).map(|at| 120 + (at % 3) as u8).chain(ladder).chain(vec![109; odd]).chain([100]).collect()
    };
    let bytes = |checkpoint: &Checkpoint, name: &str| checkpoint.tensors[name].spec.bytes();
    let short_by = BLOCK_BYTES - bytes(&packed(&exponents(12_000, 0)), "g.encoded_exponent");
    let full = 12_000 + 4 * short_by as usize;
    let mut endings = BTreeSet::new();
    for (filler, odd) in (full - 6..full + 12).flat_map(|filler| [(filler, 0), (filler, 1)]) {
        let checkpoint = packed(&exponents(filler, odd));
        assert_eq!(check_groups(&checkpoint).first().map(Error::to_string), None, "{filler} and {odd}");
        let spills = bytes(&checkpoint, "g.encoded_exponent") > BLOCK_BYTES;
        endings.insert((spills, bytes(&checkpoint, "g.output_positions") / 4));
    }
    assert_eq!(Vec::from_iter(endings), [(false, 2), (true, 2), (true, 3)]);
}

#[test]
fn a_wrong_gap_is_found_in_any_chunk() {
    let good = packed(&bell(2, 450_000));
    assert!(check_groups(&good).is_empty());
    let chunks = good.tensors["g.encoded_exponent"].spec.bytes() as usize / 8;
    for chunk in
        [0, 1, 511, 512, 513, 512 * BLOCKS_AT_ONCE, chunks - 1].into_iter().chain((7..chunks).step_by(997))
    {
        let bit = 5 * chunk + chunk % 5;
        assert_fails(&edited(&good, "gaps", |gaps| gaps[bit / 8] ^= 128 >> (bit % 8)), "disagrees");
    }
}

#[test]
fn wrong_tables_are_found() {
    let good = packed(&bell(3, 50_000));
    assert_fails(&edited(&good, "output_positions", |positions| positions[8] ^= 1), "disagrees");
    assert_fails(&edited(&good, "luts", |luts| luts[3] = 240), "leads to no code");
    assert_fails(&edited(&good, "luts", |luts| luts[3] = 7), "leads to no code");
    assert_fails(&edited(&good, "luts", |luts| *luts.last_mut().unwrap() = 16), "NaN");
    assert_fails(&edited(&good, "encoded_exponent", |stream| stream.push(0)), "disagrees");
    assert_fails(&edited(&good, "encoded_exponent", |stream| stream[100..140].fill(0)), "disagrees");
    assert_fails(&edited(&good, "gaps", |gaps| gaps.truncate(320)), "too short");
}

#[test]
fn a_block_too_full_for_shared_memory_is_found() {
    // dfloat11 gives a constant tensor a code of one bit, which crowds its blocks like this.
    let mut crowded = edited(&packed(&[127]), "encoded_exponent", |stream| *stream = vec![255; 3000]);
    crowded = edited(&crowded, "sign_mantissa", |raw| raw.resize(24_000, 0));
    crowded = edited(&crowded, "output_positions", |positions| {
        positions[4..].copy_from_slice(&24_000u32.to_le_bytes())
    });
    assert_fails(&edited(&crowded, "gaps", |gaps| gaps.fill(0)), "shared memory");
}

#[test]
fn random_damage_never_panics_in_the_check_or_the_reader() {
    let good = packed(&bell(4, 40_000));
    let mut random = fastrand::Rng::with_seed(5);
    let mut found = 0;
    for suffix in ["encoded_exponent", "gaps", "luts", "output_positions", "sign_mantissa"].repeat(60) {
        let damaged = edited(&good, suffix, |bytes| match (random.u8(..3), random.usize(..bytes.len())) {
            (0, at) => bytes.truncate(at),
            (1, at) => bytes.resize(bytes.len() + at, random.u8(..)),
            (_, at) => bytes[at] = random.u8(..),
        });
        let read = StoredGroup::find("g", &damaged.tensors).and_then(|group| {
            group.member(0, &Member::new("", vec![group.count() as usize])).prepared()?.to_vec()
        });
        let is_found = !check_groups(&damaged).is_empty();
        assert!(is_found || read.is_ok(), "{suffix}: the check passes what the reader refuses");
        found += usize::from(is_found);
    }
    assert!(found > 150, "{found}");
}
