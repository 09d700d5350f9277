//! One group on its way to disk: scan, choose the codes, encode.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use ckptforge_codec::Isa;
use ckptforge_codec::df11::{self, Codebook, Encoder, Histogram, Span, Stream, Unfit};
use ckptforge_engine::{
    Buffer, Checksum, Dtype, Error, Outcome, Packer, Packing, Result, RunDiagnostics, Sink, Spec, Tensor,
};
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::error::Df11Error;
use crate::group::{Member, PARTS, Record, part_name};

/// The outputs, numbered as in [`PARTS`].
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

/// What the exponents of real weights take, in tenths of a bit.
const LIKELY_DECIBITS: u64 = 27;

/// About how many bytes DF11 saves on so many values. Each 64 bits of the stream have a gap of 5.
pub fn likely_saving(values: u64) -> u64 {
    values - values / 80 * LIKELY_DECIBITS * 69 / 64
}

thread_local! {
    static SPAN: RefCell<Span> = RefCell::default();
}

/// What can run the groups as they are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Dfloat11,
    /// dfloat11, where the model's experts are named as in the files.
    SameExpertNames,
    ComfyUi,
    Nobody,
}

pub struct GroupPacker {
    name: String,
    members: Vec<(Member, Tensor)>,
    /// Where each member's bytes end.
    ends: Vec<u64>,
    /// All members, end to end.
    values: Tensor,
    tied_copy: Option<String>,
    audience: Audience,
    diagnostics: RunDiagnostics,
}

impl GroupPacker {
    pub fn new(
        name: &str,
        members: Vec<(Member, Tensor)>,
        tied_copy: Option<String>,
        audience: Audience,
        diagnostics: RunDiagnostics,
    ) -> GroupPacker {
        let tensors = || members.iter().map(|(_, tensor)| tensor.clone());
        let ends = running_totals(tensors().map(|tensor| tensor.spec.bytes()));
        let count = tensors().map(|tensor| tensor.spec.values() as usize).sum::<usize>();
        let values = Tensor::joined(Spec::new(Dtype::BF16, [count]), tensors());
        GroupPacker { name: name.into(), members, ends, values, tied_copy, audience, diagnostics }
    }

    fn count(&self) -> u64 {
        self.values.spec.values()
    }

    /// A byte a value is the most that an optimal code takes; the rest is slack for tiny groups.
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

    fn loaders(&self, is_single_file: bool) -> Option<&'static str> {
        match self.audience {
            Audience::Nobody => Some("only ckptforge: run `ckptforge decompress` before use"),
            Audience::SameExpertNames if !is_single_file => Some(
                "dfloat11, only with model code that names the experts as these files do; any other loader needs `ckptforge decompress` first",
            ),
            Audience::ComfyUi if is_single_file => Some(
                "ComfyUI-DFloat11-Extended, whose member order it follows; any other loader needs `ckptforge decompress` first",
            ),
            _ => None,
        }
    }

    fn inputs(&self) -> Vec<(String, Tensor)> {
        self.members.iter().map(|(member, tensor)| (member.tensor_name(&self.name), tensor.clone())).collect()
    }

    fn fixed_outputs(&self) -> Vec<(String, Spec)> {
        let specs =
            [Spec::new(Dtype::U8, [self.count() as usize]), Spec::new(Dtype::I64, [self.members.len() - 1])];
        PARTS.iter().map(|part| part_name(&self.name, part)).zip(specs).collect()
    }

    fn scanned_outputs(&self) -> Vec<(String, Spec, Spec)> {
        let largest = scanned_specs(self.stream(self.most_bits(), 0), df11::MAX_LUT_ROWS);
        let likely = scanned_specs(self.stream(self.count() * LIKELY_DECIBITS / 10, 0), 5);
        let names = PARTS[FIXED_OUTPUTS..].iter().map(|part| part_name(&self.name, part));
        names.zip(largest).zip(likely).map(|((name, largest), likely)| (name, largest, likely)).collect()
    }

    fn start(&self, block_bytes: u64) -> Box<dyn Packing + '_> {
        let piece_values = block_bytes / 2;
        Box::new(Run {
            group: self,
            piece_values,
            histograms: (0..self.count().div_ceil(piece_values)).map(|_| OnceLock::new()).collect(),
            sums: self.members.iter().map(|_| AtomicU32::new(0)).collect(),
            coding: None,
        })
    }
}

struct Run<'a> {
    group: &'a GroupPacker,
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
        let (ends, mut at, mut rest) = (&self.group.ends, offset, bytes);
        let first = ends.partition_point(|end| *end <= offset);
        for (end, sum) in ends.iter().zip(&self.sums).skip(first) {
            if rest.is_empty() {
                break;
            }
            let own;
            (own, rest) = rest.split_at(rest.len().min((end - at) as usize));
            at += own.len() as u64;
            sum.fetch_xor(Checksum::share(own, end - at), Relaxed);
        }
    }

    fn coding(&self, book: Codebook) -> Result<Coding> {
        let edges =
            running_totals([0].into_iter().chain(self.histograms().map(|histogram| book.bits(histogram))));
        let size = self.group.values.spec.bytes();
        let last = df11::scan(Isa::current(), &self.group.values.read(size - 2..size)?, &mut [0]);
        let stream = self.group.stream(edges[edges.len() - 1], book.bits(&last));
        Ok(Coding { luts: book.luts(), stream, edges, encoder: Encoder::new(book) })
    }

    /// The reference's codes wherever the official kernel reads them rightly, else repaired ones.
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
        let remark = "the official kernel would misread dfloat11's own codes, so others that it does read were chosen for";
        self.group.diagnostics.add(remark, &self.group.name);
        Codebook::repaired(&counts).map_or_else(|unfit| Ok(Err(unfit)), |book| self.coding(book).map(Ok))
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
            self.group.values.read(2 * own.start..2 * self.group.count().min(own.end + df11::LOOKAHEAD))?;
        let bits = coding.edges[piece]..coding.edges[piece + 1];
        SPAN.with_borrow_mut(|span| {
            match coding.encoder.encode(Isa::current(), coding.stream, own.start, bits, &values, span) {
                true => use_span(span),
                false => Err(Error::check_failed(Df11Error::Changed(self.group.name.clone()))),
            }
        })
    }
}

impl Packing for Run<'_> {
    fn pieces(&self) -> usize {
        self.histograms.len()
    }

    fn scan(&self, piece: usize, sink: Sink) -> Result<()> {
        let own = self.values_of(piece);
        let values = self.group.values.read(2 * own.start..2 * own.end)?;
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
        self.histograms.iter_mut().for_each(|histogram| drop(histogram.take()));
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

    fn record(&self) -> Value {
        let member = |((member, _), sum): (&(Member, Tensor), &AtomicU32)| Member {
            crc32: Some(Checksum(sum.load(Relaxed))),
            ..member.clone()
        };
        json!(Record {
            members: self.group.members.iter().zip(&self.sums).map(member).collect(),
            tied_copy: self.group.tied_copy.clone()
        })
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
        let part = Tensor::inline(Spec::new(Dtype::BF16, [bytes.len() / 2]), bytes);
        let members = vec![(Member::new("", part.spec.shape.clone()), part); 2350];
        let diagnostics = RunDiagnostics::default();
        let packer = GroupPacker::new("g", members, None, Audience::Dfloat11, diagnostics.clone());
        let mut run = packer.start(1 << 20);
        (0..run.pieces()).for_each(|piece| run.scan(piece, &|_, _, _| Ok(())).unwrap());
        assert!(matches!(run.conclude().unwrap(), Outcome::Declined));
        assert!(diagnostics.take()[0].contains("2 GiB"));
    }
}
