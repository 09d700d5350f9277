//! Tests the fast encoder and decoder against a plain twin that works one bit at a time.

use super::*;
use crate::Isa;

#[derive(Debug, Default, PartialEq)]
struct Encoded {
    stream: Vec<u8>,
    gaps: Vec<u8>,
    positions: Vec<u32>,
}

fn values_of(exponents: &[u8]) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(7);
    let value = |exponent: &u8| (random.u16(..) & 0x807f | u16::from(*exponent) << 7).to_le_bytes();
    exponents.iter().flat_map(value).collect()
}

fn counts_of(exponents: &[u8]) -> [u64; 256] {
    let mut counts = [0; 256];
    exponents.iter().for_each(|exponent| counts[usize::from(*exponent)] += 1);
    counts
}

fn bits_of(bits: u64, len: u32) -> impl Iterator<Item = u8> {
    (0..len).rev().map(move |at| (bits >> at) as u8 & 1)
}

fn bytes_of(bits: &[u8]) -> Vec<u8> {
    bits.chunks(8).map(|byte| byte.iter().fold(0, |all, bit| all << 1 | bit)).collect()
}

fn plain_twin(book: &Codebook, exponents: &[u8]) -> Encoded {
    let mut bits = Vec::new();
    let mut starts = Vec::new();
    for exponent in exponents {
        let code = book.codes[usize::from(*exponent)];
        starts.push(bits.len());
        bits.extend(bits_of(code.bits, code.len));
    }
    if bits.len() % 8 != 0 {
        starts.push(bits.len());
        let room = 8 - bits.len() % 8;
        bits.extend(bits_of(book.end.bits, book.end.len).chain([0; 8]).take(room));
    }
    let last = *starts.last().unwrap();
    let first_from = |bit: usize| starts.partition_point(|start| *start < bit);
    let gap = |bit: usize| bits_of((starts[first_from(bit)] - bit) as u64, 5);
    let mut gaps: Vec<u8> = (0..=last).step_by(64).flat_map(gap).collect();
    gaps.resize(bits.len().div_ceil(32768) * 512 * 5, 0);
    let positions = (0..=last).step_by(32768).map(first_from).chain([exponents.len()]);
    Encoded {
        stream: bytes_of(&bits),
        gaps: bytes_of(&gaps),
        positions: positions.map(|at| at as u32).collect(),
    }
}

fn encode(isa: Isa, book: &Codebook, values: &[u8], piece: usize) -> Encoded {
    let mut edges = vec![0];
    for piece in values.chunks(2 * piece) {
        edges.push(edges[edges.len() - 1] + book.bits(&scan(isa, piece, &mut vec![0; piece.len() / 2])));
    }
    let stream = Stream {
        values: values.len() as u64 / 2,
        bits: edges[edges.len() - 1],
        last_code_bits: book.bits(&scan(isa, &values[values.len() - 2..], &mut [0])),
    };
    let encoder = Encoder::new(book.clone());
    let mut span = Span::default();
    let mut whole = Encoded::default();
    for (index, edge) in edges.windows(2).enumerate() {
        let first = index * piece;
        let end = (2 * (first + piece + LOOKAHEAD as usize)).min(values.len());
        assert!(encoder.encode(
            isa,
            stream,
            first as u64,
            edge[0]..edge[1],
            &values[2 * first..end],
            &mut span
        ));
        assert_eq!(
            (span.stream_offset, span.gap_offset),
            (whole.stream.len() as u64, whole.gaps.len() as u64)
        );
        assert!(span.positions.is_empty() || span.first_position == whole.positions.len() as u64);
        whole.stream.extend(span.stream());
        whole.gaps.extend(&span.gaps);
        whole.positions.extend(&span.positions);
    }
    whole
}

fn decode(isa: Isa, luts: Vec<u8>, encoded: &Encoded) -> Result<Vec<u8>, Damage> {
    let block = |(index, edge): (usize, &[u32])| Block {
        bit: index as u64 * BLOCK_BITS + first_gap(encoded.gaps[index * BLOCK_GAP_BYTES as usize]),
        values: (edge[1] - edge[0]) as usize,
    };
    let blocks: Vec<Block> = encoded.positions.windows(2).enumerate().map(block).collect();
    let mut exponents = vec![0; *encoded.positions.last().unwrap() as usize];
    let stream = [&encoded.stream[..], &[0; Decoder::PADDING]].concat();
    Decoder::new(luts)?.decode(isa, &stream, &blocks, &mut exponents)?;
    Ok(exponents)
}

/// Checks both directions on every instruction set, and returns the encoding.
fn check(book: &Codebook, exponents: &[u8], piece: usize) -> Encoded {
    let values = values_of(exponents);
    let expected = plain_twin(book, exponents);
    for isa in Isa::available() {
        let mut sign_mantissa = vec![0; exponents.len()];
        let mut counts = [0; 256];
        for (exponent, count) in scan(isa, &values, &mut sign_mantissa) {
            counts[usize::from(exponent)] = u64::from(count);
        }
        assert_eq!(counts, counts_of(exponents));
        assert!(encode(isa, book, &values, piece) == expected, "{isa:?}, pieces of {piece}");
        assert!(decode(isa, book.luts(), &expected).unwrap() == exponents, "{isa:?}");
        let mut merged = vec![0; values.len()];
        merge(isa, exponents, &sign_mantissa, &mut merged);
        assert!(merged == values);
    }
    expected
}

fn bell(random: &mut fastrand::Rng, count: usize) -> Vec<u8> {
    (0..count).map(|_| (((random.f32() + random.f32() - 1.0) * 0.05).to_bits() >> 23) as u8).collect()
}

#[test]
fn gives_the_bytes_that_dfloat11_gives() {
    let exponents = [&[120, 121, 122, 123, 124, 124, 121, 121, 122].repeat(4)[..], &[125, 126, 126]].concat();
    let book = Codebook::reference(&counts_of(&exponents)).unwrap();
    let encoded = check(&book, &exponents, 1000);
    let hex: String = encoded.stream.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(hex, "f8cb47c65a3e32d1f1968e7bde");
    assert_eq!(encoded.gaps, [&[0x00, 0xc0][..], &[0; 318]].concat());
    assert_eq!(encoded.positions, [0, 39]);
    let runs = [(122, 64), (124, 64), (121, 64), (123, 36), (125, 4), (126, 8), (120, 16)];
    let row: Vec<u8> = runs.into_iter().flat_map(|(exponent, cells)| vec![exponent; cells]).collect();
    assert_eq!((&book.luts()[..256], book.luts().len()), (&row[..], 512));
}

#[test]
fn piece_size_changes_nothing() {
    let exponents = bell(&mut fastrand::Rng::with_seed(1), 90_001);
    let book = Codebook::reference(&counts_of(&exponents)).unwrap();
    for piece in [7, 500, 4096, 30_000, 90_000, 1 << 20] {
        check(&book, &exponents, piece);
    }
}

#[test]
fn every_way_that_a_stream_can_end_at_a_block() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut endings = std::collections::BTreeSet::new();
    for _ in 0..30 {
        let exponents = bell(&mut random, 14_000);
        let book = Codebook::reference(&counts_of(&exponents)).unwrap();
        let mut bits = 0;
        for count in 1..exponents.len() {
            // Ending on the rarest exponent makes the last code spill far enough to fill a byte.
            let rare = (0..=255).max_by_key(|exponent| book.codes[*exponent as usize].len).unwrap();
            bits += book.codes[usize::from(exponents[count - 1])].len;
            if (32_745..32_772).contains(&bits) {
                for exponents in [exponents[..count].to_vec(), [&exponents[..count], &[rare]].concat()] {
                    let Encoded { stream, positions, .. } = check(&book, &exponents, 5000);
                    endings.insert((
                        stream.len() > 4096,
                        positions.len(),
                        positions[1] as usize == exponents.len(),
                    ));
                }
            }
        }
    }
    let expected = [(false, 2, true), (true, 2, true), (true, 3, false), (true, 3, true)];
    assert_eq!(Vec::from_iter(endings), expected);
}

#[test]
fn odd_histograms_decode_with_the_reference_codes_or_the_repair() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut too_many_rows = 0;
    for _ in 0..200 {
        let mut exponents = Vec::new();
        for _ in 0..1 << random.u32(..9) {
            let most = if random.u8(..16) == 0 { 20_000 } else { 1 << random.u32(..8) };
            exponents.extend(vec![random.u8(..240); random.usize(1..=most)]);
        }
        random.shuffle(&mut exponents);
        let counts = counts_of(&exponents);
        let reference = Codebook::reference(&counts).unwrap();
        if reference.fits_luts() {
            check(&reference, &exponents, 3000);
        } else {
            too_many_rows += 1;
        }
        let repaired = Codebook::repaired(&counts).unwrap();
        assert!(repaired.shortest() >= 2 && repaired.luts().len() <= MAX_LUT_ROWS * 256);
        check(&repaired, &exponents, 3000);
    }
    assert!(too_many_rows > 0);
}

#[test]
fn codes_are_limited_to_32_bits() {
    let mut counts = [0; 256];
    (0..36).for_each(|step| counts[100 + step] = 2 << step);
    let book = Codebook::reference(&counts).unwrap();
    assert_eq!(book.codes.iter().map(|code| code.len).max(), Some(32));
    let mut random = fastrand::Rng::with_seed(4);
    check(&book, &(0..20_000).map(|_| random.u8(100..136)).collect::<Vec<_>>(), 999);
}

#[test]
fn exponents_that_would_be_read_as_pointers_are_refused() {
    assert!(Codebook::reference(&counts_of(&[1, 239])).is_ok());
    assert_eq!(Codebook::reference(&counts_of(&[1, 240])).unwrap_err(), Unfit::HugeExponent);
}

#[test]
fn damage_gives_an_error_or_other_values_but_never_a_panic() {
    let mut random = fastrand::Rng::with_seed(5);
    let exponents = bell(&mut random, 70_000);
    let book = Codebook::reference(&counts_of(&exponents)).unwrap();
    let mut errors = 0;
    for round in 0..200 {
        let mut encoded = encode(Isa::current(), &book, &values_of(&exponents), 1 << 20);
        let mut luts = book.luts();
        let target = if round % 2 == 0 { &mut encoded.stream } else { &mut luts };
        let at = random.usize(..target.len() - 40);
        random.fill(&mut target[at..at + 40]);
        errors += usize::from(decode(Isa::current(), luts, &encoded).is_err());
    }
    assert!(errors > 100, "{errors}");
}

#[test]
fn no_bits_send_the_kernel_in_circles() {
    // Each count is about the sum of all before it, which makes the tree a chain. Ties decide on which side
    // of it the end mark lies.
    let mut random = fastrand::Rng::with_seed(6);
    let mut departures = 0;
    for _ in 0..3000 {
        let mut counts = [0; 256];
        let mut sum = 1;
        for count in &mut counts[100..random.usize(108..126)] {
            *count = sum + u64::from(random.u8(..8) == 0) - u64::from(sum > 1);
            sum += *count;
        }
        let book = Codebook::reference(&counts).unwrap();
        let luts = book.luts();
        let decoder = Decoder::new(luts.clone()).unwrap();
        let end = book.end.bits << (64 - book.end.len);
        for tail in [0, u64::MAX >> book.end.len] {
            assert!(decoder.lookup(end | tail).is_ok(), "{counts:?}");
        }
        // The reference repeats the pointer in cell 255 at the start of the row that it points to.
        departures += usize::from(book.end.len > 8 && end >> 48 == 0xff00 && luts[255] == 255);
    }
    assert!(departures > 0);
}
