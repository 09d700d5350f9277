//! A stored group as lazy BF16 tensors. Any range can be decoded on its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::Isa;
use ckptforge_codec::df11::{self, BLOCK_BITS, BLOCK_BYTES, BLOCK_GAP_BYTES, Block, Damage, Decoder};
use ckptforge_engine::{Buffer, Dtype, Error, Result, Spec, Tensor, Transform, Units, limits};

use crate::error::Df11Error;
use crate::group::{self, Member, part_name};

pub struct StoredGroup {
    pub name: String,
    pub sign_mantissa: Tensor,
    splits: Tensor,
    positions: Tensor,
    pub luts: Tensor,
    pub gaps: Tensor,
    pub stream: Tensor,
}

/// What decoding a group needs at hand.
pub struct Tables {
    pub group: Arc<StoredGroup>,
    pub decoder: Decoder,
    pub positions: Vec<u32>,
}

thread_local! {
    /// A thread stays with one group for long, so one entry is cache enough, and memory stays fixed.
    static TABLES: RefCell<Option<Tables>> = const { RefCell::new(None) };
}

pub fn damaged(group: &str, problem: impl ToString) -> Error {
    Error::rejected(Df11Error::Damaged { group: group.into(), problem: problem.to_string() })
}

impl StoredGroup {
    /// Finds the six tensors of `name`, and checks what their shapes can tell.
    pub fn find(name: &str, tensors: &BTreeMap<String, Tensor>) -> Result<Arc<StoredGroup>> {
        let take = |part: &str, dtypes: &[Dtype]| match tensors.get(&part_name(name, part)) {
            Some(tensor) if dtypes.contains(&tensor.spec.dtype) => Ok(tensor.clone()),
            Some(tensor) => Err(damaged(name, format!("{part} is {}, not {}", tensor.spec.dtype, dtypes[0]))),
            None => Err(damaged(name, format!("{part} is missing"))),
        };
        let group = StoredGroup {
            name: name.into(),
            sign_mantissa: take(group::SIGN_MANTISSA, &[Dtype::U8])?,
            splits: take(group::SPLIT_POSITIONS, &[Dtype::I64])?,
            positions: take(group::OUTPUT_POSITIONS, &[Dtype::U8, Dtype::U32])?,
            luts: take(group::LUTS, &[Dtype::U8])?,
            gaps: take(group::GAPS, &[Dtype::U8])?,
            stream: take(group::ENCODED_EXPONENT, &[Dtype::U8])?,
        };
        let blocks = group.stream.spec.bytes().div_ceil(BLOCK_BYTES);
        let position_bytes = group.positions.spec.bytes();
        let faults = [
            (
                group.count() == 0 || group.count() > u64::from(u32::MAX),
                "sign_mantissa has an impossible length",
            ),
            (
                group.stream.spec.bytes() > 4 * group.count(),
                "encoded_exponent is longer than its values could need",
            ),
            (
                position_bytes < 8 || ![4 * blocks, 4 * blocks + 4].contains(&position_bytes),
                "output_positions does not fit encoded_exponent",
            ),
            (group.gaps.spec.bytes() < blocks * BLOCK_GAP_BYTES, "gaps is too short for encoded_exponent"),
            (
                group.luts.spec.bytes() > 256 * df11::MAX_LUT_ROWS as u64,
                "luts has more rows than can be pointed to",
            ),
            (group.luts.spec.shape.last() != Some(&256), "the rows of luts are not 256 cells long"),
            (limits::TENSORS.check(group.splits.spec.values()).is_err(), "split_positions is too long"),
        ];
        match faults.iter().find(|(is_faulty, _)| *is_faulty) {
            Some((_, problem)) => Err(damaged(name, problem)),
            None => Ok(Arc::new(group)),
        }
    }

    pub fn count(&self) -> u64 {
        self.sign_mantissa.spec.values()
    }

    pub fn member_count(&self) -> usize {
        self.splits.spec.values() as usize + 1
    }

    /// The values of each member, of which there should be `expected`.
    pub fn member_ranges(&self, expected: usize) -> Result<Vec<Range<u64>>> {
        let splits = self.splits.to_vec()?;
        let inner = splits.as_chunks().0.iter().map(|split| u64::from_le_bytes(*split));
        let edges: Vec<u64> = [0].into_iter().chain(inner).chain([self.count()]).collect();
        if !edges.is_sorted_by(|a, b| a < b) {
            return Err(damaged(&self.name, "split_positions does not rise"));
        }
        if self.member_count() != expected {
            let (group, found) = (self.name.clone(), self.member_count());
            return Err(Error::rejected(Df11Error::WrongMembers { group, found, expected }));
        }
        Ok(edges.windows(2).map(|edge| edge[0]..edge[1]).collect())
    }

    /// The member whose values start at `first`.
    pub fn member(self: &Arc<Self>, first: u64, member: &Member) -> Tensor {
        let spec = Spec::new(Dtype::BF16, member.shape.clone());
        let units = Units { count: spec.values(), cost: 2 };
        let [mut tensor] = Tensor::computed(Decoding { group: self.clone(), first }, units, [(spec, 2)]);
        tensor.checksum = member.crc32;
        tensor
    }

    pub fn tables(self: &Arc<Self>) -> Result<Tables> {
        let decoder = Decoder::new(self.luts.to_vec()?).map_err(|damage| damaged(&self.name, damage))?;
        let positions: Vec<u32> =
            self.positions.to_vec()?.as_chunks().0.iter().map(|entry| u32::from_le_bytes(*entry)).collect();
        let is_sound = |block: &[u32]| {
            block[1].checked_sub(block[0]).is_some_and(|values| u64::from(values) <= BLOCK_BITS)
        };
        if positions[0] != 0
            || u64::from(positions[positions.len() - 1]) != self.count()
            || !positions.windows(2).all(is_sound)
        {
            return Err(damaged(&self.name, "output_positions does not rise from 0 to the number of values"));
        }
        Ok(Tables { group: self.clone(), decoder, positions })
    }
}

impl Tables {
    /// Fails unless the stream ends with its last code, which ends at `bit`.
    pub fn check_end(&self, bit: u64) -> Result<()> {
        let (used, size) = (bit.div_ceil(8), self.group.stream.spec.bytes());
        // A stream that was cut after a whole block keeps the next chunk, which its last lane loads.
        let blocks_end = (self.positions.len() as u64 - 1) * BLOCK_BYTES;
        let is_cut = size == blocks_end + 8 && (blocks_end..size).contains(&used);
        if used == size || is_cut { Ok(()) } else { Err(damaged(&self.group.name, Damage::Stream)) }
    }

    /// The stream of `blocks` and of the chunk after them, then zeros.
    pub fn read_stream(&self, blocks: Range<usize>) -> Result<Buffer> {
        let (start, len) = (blocks.start as u64 * BLOCK_BYTES, blocks.len() * BLOCK_BYTES as usize + 8);
        let stored = len.min((self.group.stream.spec.bytes() - start) as usize);
        let mut stream = Buffer::new(len + Decoder::PADDING);
        self.group.stream.read_into(start, &mut stream[..stored])?;
        stream[stored..].fill(0);
        Ok(stream)
    }

    fn decode(&self, values: Range<u64>, out: &mut [u8]) -> Result<()> {
        let Tables { group, decoder, positions } = self;
        let first = positions.partition_point(|position| u64::from(*position) <= values.start) - 1;
        let end = positions.partition_point(|position| u64::from(*position) < values.end);
        // The next block too, with no values, so that the decoder checks where ours end.
        let has_next = end + 1 < positions.len();
        let gaps = group
            .gaps
            .read(first as u64 * BLOCK_GAP_BYTES..(end + usize::from(has_next)) as u64 * BLOCK_GAP_BYTES)?;
        let block = |(index, gaps): (usize, &[u8])| Block {
            bit: (index - first) as u64 * BLOCK_BITS + df11::first_gap(gaps[0]),
            values: if index < end { (positions[index + 1] - positions[index]) as usize } else { 0 },
        };
        let blocks: Vec<Block> = (first..).zip(gaps.chunks(BLOCK_GAP_BYTES as usize)).map(block).collect();

        let stream = self.read_stream(first..end)?;
        let mut exponents = Buffer::new((positions[end] - positions[first]) as usize);
        let last_bit = decoder
            .decode(Isa::current(), &stream, &blocks, &mut exponents)
            .map_err(|damage| damaged(&group.name, damage))?;
        if u64::from(positions[end]) == group.count() {
            self.check_end(first as u64 * BLOCK_BITS + last_bit)?;
        }
        let skipped = (values.start - u64::from(positions[first])) as usize;
        df11::merge(Isa::current(), &exponents[skipped..], &group.sign_mantissa.read(values)?, out);
        Ok(())
    }
}

struct Decoding {
    group: Arc<StoredGroup>,
    first: u64,
}

impl Transform for Decoding {
    fn inputs(&self) -> Vec<&Tensor> {
        // A group is only ever read from files, which need no preparing.
        Vec::new()
    }

    /// The stream's blocks at the two ends are decoded twice.
    fn block_factor(&self) -> u64 {
        2
    }

    fn run(&self, values: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        TABLES.with_borrow_mut(|cached| {
            let tables = cached.take().filter(|tables| Arc::ptr_eq(&tables.group, &self.group));
            let tables = cached.insert(tables.map_or_else(|| self.group.tables(), Ok)?);
            tables.decode(self.first + values.start..self.first + values.end, outputs[0])
        })
    }
}
