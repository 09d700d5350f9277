//! One group on its way to disk: scan, choose the codes, encode.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use ckptforge_codec::Isa;
use ckptforge_codec::df11::{self, Codebook, Encoder, Histogram, Span, Stream, Unfit};
use ckptforge_engine::{
    Buffer, Checksum, Dtype, Error, Executor, Outcome, Packer, Packing, Prepared, Result, RunDiagnostics,
    ScannedOutput, Sink, Spec, Tensor,
};
use rayon::prelude::*;

use crate::error::Df11Error;
use crate::group::{Member, Record, SUFFIXES, child_name};

/// The outputs, numbered as in [`SUFFIXES`].
#[derive(Clone, Copy)]
enum Output {
    SignMantissa,
    SplitPositions,
    Positions,
    Luts,
    Gaps,
    EncodedExponent,
}

const FIXED_OUTPUTS: usize = 2;

/// The typical size of a real weight's encoded exponent, in tenths of a bit.
const LIKELY_DECIBITS: u64 = 27;

/// Estimates the bytes that DF11 saves on `values` values. Every 64 bits of the stream add a 5-bit gap.
pub fn likely_saving(values: u64) -> u64 {
    values - values / 80 * LIKELY_DECIBITS * 69 / 64
}

thread_local! {
    static SPAN: RefCell<Span> = RefCell::default();
}

pub struct GroupPacker {
    name: String,
    members: Vec<(Member, Tensor)>,
    /// Where each member's bytes end.
    ends: Vec<u64>,
    /// All members, end to end.
    values: Tensor,
    tied_copy: Option<String>,
    diagnostics: RunDiagnostics,
}

impl GroupPacker {
    pub fn new(
        name: &str,
        members: Vec<(Member, Tensor)>,
        tied_copy: Option<String>,
        diagnostics: RunDiagnostics,
    ) -> GroupPacker {
        let tensors = || members.iter().map(|(_, tensor)| tensor.clone());
        let ends = running_totals(tensors().map(|tensor| tensor.spec.bytes()));
        let count = tensors().map(|tensor| tensor.spec.values() as usize).sum::<usize>();
        let values = Tensor::joined(Spec::new(Dtype::BF16, [count]), tensors());
        GroupPacker { name: name.into(), members, ends, values, tied_copy, diagnostics }
    }

    /// The group's record for the header. `checksum` gives the checksum of the member with a given number.
    fn record(&self, checksum: impl Fn(usize) -> Checksum) -> String {
        let members = self
            .members
            .iter()
            .enumerate()
            .map(|(index, (member, _))| Member { crc32: Some(checksum(index)), ..member.clone() });
        let record = Record { members: members.collect(), tied_copy: self.tied_copy.clone() };
        serde_json::to_string(&record).expect("only string keys")
    }

    fn count(&self) -> u64 {
        self.values.spec.values()
    }

    /// The longest stream. An optimal code takes at most a byte per value; the rest is slack for tiny groups.
    fn most_bits(&self) -> u64 {
        8 * self.count() + 4096
    }

    fn stream(&self, bits: u64, last_code_bits: u64) -> Stream {
        Stream { values: self.count(), bits, last_code_bits }
    }
}

fn running_totals(sizes: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut total = 0;
    sizes
        .map(|size| {
            total += size;
            total
        })
        .collect()
}

fn scanned_specs(stream: Stream, lut_rows: usize) -> Vec<Spec> {
    let bytes = |count: u64| Spec::new(Dtype::U8, [count as usize]);
    vec![
        bytes(4 * stream.positions()),
        Spec::new(Dtype::U8, [lut_rows, 256]),
        bytes(stream.gap_bytes()),
        bytes(stream.bytes()),
    ]
}

impl Packer for GroupPacker {
    fn name(&self) -> &str {
        &self.name
    }

    fn layout(&self) -> &'static str {
        ckptforge_formats::df11::NAME
    }

    fn inputs(&self) -> Vec<(String, Tensor)> {
        self.members.iter().map(|(member, tensor)| (member.tensor_name(&self.name), tensor.clone())).collect()
    }

    fn input_bytes(&self) -> u64 {
        self.values.spec.bytes()
    }

    fn fixed_outputs(&self) -> Vec<(String, Spec)> {
        let specs =
            [Spec::new(Dtype::U8, [self.count() as usize]), Spec::new(Dtype::I64, [self.members.len() - 1])];
        SUFFIXES.iter().map(|suffix| child_name(&self.name, suffix)).zip(specs).collect()
    }

    fn scanned_outputs(&self) -> Vec<ScannedOutput> {
        let largest = scanned_specs(self.stream(self.most_bits(), 0), df11::MAX_LUT_ROWS);
        let likely = scanned_specs(self.stream(self.count() * LIKELY_DECIBITS / 10, 0), 5);
        let names = SUFFIXES[FIXED_OUTPUTS..].iter().map(|suffix| child_name(&self.name, suffix));
        names
            .zip(largest)
            .zip(likely)
            .map(|((name, largest), likely)| ScannedOutput { name, largest, likely })
            .collect()
    }

    fn longest_record(&self) -> String {
        self.record(|_| Checksum::default())
    }

    fn start(&self, executor: Executor) -> Result<Box<dyn Packing + '_>> {
        let piece_values = executor.block_bytes / 2;
        Ok(Box::new(Run {
            group: self,
            values: executor.prepare(&self.values)?,
            piece_values,
            histograms: (0..self.count().div_ceil(piece_values)).map(|_| OnceLock::new()).collect(),
            sums: self.members.iter().map(|_| AtomicU32::new(0)).collect(),
            coding: None,
        }))
    }
}

struct Run<'a> {
    group: &'a GroupPacker,
    /// All members, end to end.
    values: Prepared,
    piece_values: u64,
    histograms: Vec<OnceLock<Box<Histogram>>>,
    /// The checksum of each member.
    sums: Vec<AtomicU32>,
    coding: Option<Coding>,
}

/// A codebook, applied to the pieces of a group.
struct Coding {
    encoder: Encoder,
    luts: Vec<u8>,
    stream: Stream,
    /// The bit at which each piece starts, and the total.
    edges: Vec<u64>,
}

impl Run<'_> {
    fn values_of(&self, piece: usize) -> Range<u64> {
        let first = piece as u64 * self.piece_values;
        first..self.group.count().min(first + self.piece_values)
    }

    fn histograms(&self) -> impl Iterator<Item = &Histogram> {
        self.histograms.iter().filter_map(|histogram| Some(&**histogram.get()?))
    }

    fn add_to_checksums(&self, offset: u64, bytes: &[u8]) {
        let ends = &self.group.ends;
        let mut at = offset;
        let mut rest = bytes;
        let first = ends.partition_point(|end| *end <= offset);
        for (end, sum) in ends.iter().zip(&self.sums).skip(first) {
            if rest.is_empty() {
                break;
            }
            let (own, later) = rest.split_at(rest.len().min((end - at) as usize));
            rest = later;
            at += own.len() as u64;
            sum.fetch_xor(Checksum::share(own, end - at), Relaxed);
        }
    }

    fn coding(&self, book: Codebook) -> Result<Coding> {
        let edges =
            running_totals([0].into_iter().chain(self.histograms().map(|histogram| book.bits(histogram))));
        let size = self.group.values.spec.bytes();
        let last = df11::scan(Isa::current(), &self.values.read(size - 2..size)?, &mut [0]);
        let stream = self.group.stream(edges[edges.len() - 1], book.bits(&last));
        Ok(Coding { luts: book.luts(), stream, edges, encoder: Encoder::new(book) })
    }

    /// Chooses dfloat11's own codes if the official kernel would decode them correctly, and else repaired ones.
    fn choose_coding(&self) -> Result<Result<Coding, Unfit>> {
        let mut counts = [0; 256];
        for (exponent, count) in self.histograms().flatten() {
            counts[usize::from(*exponent)] += u64::from(*count);
        }
        let reference = match Codebook::reference(&counts) {
            Ok(reference) => reference,
            Err(unfit) => return Ok(Err(unfit)),
        };
        if reference.fits_luts() {
            // Only a one-bit code can put too many values in a block.
            let may_crowd = reference.shortest() == 1;
            let coding = self.coding(reference)?;
            if !may_crowd || self.fullest_block(&coding)? <= df11::MAX_BLOCK_VALUES {
                return Ok(Ok(coding));
            }
        }
        let warning = "the official kernel would misread dfloat11's own codes, so others that it does read were chosen for";
        self.group.diagnostics.add(warning, &self.group.name);
        match Codebook::repaired(&counts) {
            Ok(book) => Ok(Ok(self.coding(book)?)),
            Err(unfit) => Ok(Err(unfit)),
        }
    }

    fn fullest_block(&self, coding: &Coding) -> Result<u32> {
        let pieces = (0..self.pieces())
            .into_par_iter()
            .map(|piece| self.encode(coding, piece, |span| Ok(span.positions.clone())));
        let positions = pieces.collect::<Result<Vec<_>>>()?.concat();
        Ok(positions.windows(2).map(|block| block[1].wrapping_sub(block[0])).max().unwrap_or(0))
    }

    fn encode<T>(
        &self,
        coding: &Coding,
        piece: usize,
        use_span: impl FnOnce(&Span) -> Result<T>,
    ) -> Result<T> {
        let own = self.values_of(piece);
        let values =
            self.values.read(2 * own.start..2 * self.group.count().min(own.end + df11::LOOKAHEAD))?;
        let bits = coding.edges[piece]..coding.edges[piece + 1];
        SPAN.with_borrow_mut(|span| {
            if !coding.encoder.encode(Isa::current(), coding.stream, own.start, bits, &values, span) {
                return Err(Error::check_failed(Df11Error::Changed(self.group.name.clone())));
            }
            use_span(span)
        })
    }
}

impl Packing for Run<'_> {
    fn pieces(&self) -> usize {
        self.histograms.len()
    }

    fn scan(&self, piece: usize, sink: Sink) -> Result<()> {
        let own = self.values_of(piece);
        let values = self.values.read(2 * own.start..2 * own.end)?;
        let mut sign_mantissa = Buffer::new(values.len() / 2);
        self.histograms[piece].get_or_init(|| df11::scan(Isa::current(), &values, &mut sign_mantissa));
        self.add_to_checksums(2 * own.start, &values);
        if piece == 0 {
            let splits =
                self.group.ends[..self.group.ends.len() - 1].iter().flat_map(|end| (end / 2).to_le_bytes());
            sink(Output::SplitPositions as usize, 0, &splits.collect::<Vec<u8>>())?;
        }
        sink(Output::SignMantissa as usize, own.start, &sign_mantissa)
    }

    fn conclude(&mut self) -> Result<Outcome> {
        let coding = self.choose_coding()?.and_then(|coding| match coding.stream {
            stream if stream.bytes() > df11::MAX_STREAM_BYTES => Err(Unfit::TooLong),
            stream if stream.bits > self.group.most_bits() => Err(Unfit::Incompressible),
            _ => Ok(coding),
        });
        // The histograms have served their purpose, so their memory is freed before the write.
        for histogram in &mut self.histograms {
            histogram.take();
        }
        match coding {
            Ok(coding) => {
                let specs = scanned_specs(coding.stream, coding.luts.len() / 256);
                self.coding = Some(coding);
                Ok(Outcome::Shapes(specs))
            }
            Err(unfit) => {
                self.group
                    .diagnostics
                    .add(&format!("a group stays plain BF16 because {unfit}"), &self.group.name);
                Ok(Outcome::Declined)
            }
        }
    }

    fn write(&self, piece: usize, sink: Sink) -> Result<()> {
        let coding = self.coding.as_ref().expect("only a group that was accepted is written");
        if piece == 0 {
            sink(Output::Luts as usize, 0, &coding.luts)?;
        }
        self.encode(coding, piece, |span| {
            let positions: Vec<u8> =
                span.positions.iter().flat_map(|position| position.to_le_bytes()).collect();
            sink(Output::Positions as usize, 4 * span.first_position, &positions)?;
            sink(Output::Gaps as usize, span.gap_offset, &span.gaps)?;
            sink(Output::EncodedExponent as usize, span.stream_offset, span.stream())
        })
    }

    fn record(&self) -> String {
        self.group.record(|member| Checksum(self.sums[member].load(Relaxed)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "scans 4.6 GB"]
    fn a_stream_beyond_the_kernels_reach_is_declined() {
        // 240 equally likely exponents take nearly a byte each.
        let bytes: Vec<u8> =
            (0..240 * 4096).flat_map(|at| (((at % 240) as u16) << 7).to_le_bytes()).collect();
        let tensor = Tensor::inline(Spec::new(Dtype::BF16, [bytes.len() / 2]), bytes);
        let members = vec![(Member::new("", tensor.spec.shape.clone()), tensor); 2350];
        let diagnostics = RunDiagnostics::default();
        let packer = GroupPacker::new("g", members, None, diagnostics.clone());
        let progress = ckptforge_engine::Progress::default();
        let mut run = packer.start(Executor { progress: &progress, block_bytes: 1 << 20 }).unwrap();
        for piece in 0..run.pieces() {
            run.scan(piece, &|_, _, _| Ok(())).unwrap();
        }
        assert!(matches!(run.conclude().unwrap(), Outcome::Declined));
        assert!(diagnostics.take()[0].contains("2 GiB"));
    }
}
