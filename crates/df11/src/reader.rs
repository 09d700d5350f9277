//! A stored group as lazy BF16 tensors. Any range can be decoded on its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::Isa;
use ckptforge_codec::df11::{self, BLOCK_BITS, BLOCK_BYTES, BLOCK_GAP_BYTES, Block, Damage, Decoder};
use ckptforge_engine::{Buffer, Dtype, Error, Prepared, Result, Spec, Tensor, Transform, Units, limits};

use crate::error::Df11Error;
use crate::group::{self, Member, child_name};

pub struct StoredGroup {
    pub name: String,
    pub sign_mantissa: Prepared,
    splits: Prepared,
    positions: Prepared,
    pub luts: Prepared,
    pub gaps: Prepared,
    pub stream: Prepared,
}

/// The tables that decoding a group keeps in memory.
pub struct Tables {
    pub group: Arc<StoredGroup>,
    pub decoder: Decoder,
    pub positions: Vec<u32>,
}

thread_local! {
    /// The tables that this thread used last. A thread works on one group for a long time, so one entry
    /// is enough, and memory stays fixed.
    static TABLES: RefCell<Option<Tables>> = const { RefCell::new(None) };
}

pub fn damaged(group: &str, problem: impl ToString) -> Error {
    Error::rejected(Df11Error::Damaged { group: group.into(), problem: problem.to_string() })
}

impl StoredGroup {
    /// Finds the six tensors of `name`, and checks what their shapes can tell.
    pub fn find(name: &str, tensors: &BTreeMap<String, Tensor>) -> Result<Arc<StoredGroup>> {
        let take = |suffix: &str, dtypes: &[Dtype]| match tensors.get(&child_name(name, suffix)) {
            Some(tensor) if dtypes.contains(&tensor.spec.dtype) => tensor.prepared(),
            Some(tensor) => {
                Err(damaged(name, format!("{suffix} is {}, not {}", tensor.spec.dtype, dtypes[0])))
            }
            None => Err(damaged(name, format!("{suffix} is missing"))),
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
        group.check_shapes()?;
        Ok(Arc::new(group))
    }

    fn check_shapes(&self) -> Result<()> {
        let refuse = |problem: &str| Err(damaged(&self.name, problem));
        let stream_bytes = self.stream.spec().bytes();
        let blocks = stream_bytes.div_ceil(BLOCK_BYTES);
        let position_bytes = self.positions.spec().bytes();
        if self.count() == 0 || self.count() > u64::from(u32::MAX) {
            return refuse("sign_mantissa has an impossible length");
        }
        if stream_bytes > 4 * self.count() {
            return refuse("encoded_exponent is longer than its values could need");
        }
        if position_bytes < 8 || ![4 * blocks, 4 * blocks + 4].contains(&position_bytes) {
            return refuse("output_positions does not fit encoded_exponent");
        }
        if self.gaps.spec().bytes() < blocks * BLOCK_GAP_BYTES {
            return refuse("gaps is too short for encoded_exponent");
        }
        if self.luts.spec().bytes() > 256 * df11::MAX_LUT_ROWS as u64 {
            return refuse("luts has more rows than can be pointed to");
        }
        if self.luts.spec().shape.last() != Some(&256) {
            return refuse("the rows of luts are not 256 cells long");
        }
        if limits::TENSORS.check(self.splits.spec().values()).is_err() {
            return refuse("split_positions is too long");
        }
        Ok(())
    }

    pub fn count(&self) -> u64 {
        self.sign_mantissa.spec().values()
    }

    pub fn member_count(&self) -> usize {
        self.splits.spec().values() as usize + 1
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
            let group = self.name.clone();
            let found = self.member_count();
            return Err(Error::rejected(Df11Error::WrongMembers { group, found, expected }));
        }
        Ok(edges.windows(2).map(|edge| edge[0]..edge[1]).collect())
    }

    /// The member whose values start at `first`.
    pub fn member(self: &Arc<Self>, first: u64, member: &Member) -> Tensor {
        let spec = Spec::new(Dtype::BF16, member.shape.clone());
        let units = Units { count: spec.values(), cost: 2 };
        let [mut tensor] = Tensor::computed(Decoding { group: self.clone(), first }, [], units, [(spec, 2)]);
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
        let used = bit.div_ceil(8);
        let size = self.group.stream.spec().bytes();
        // A stream that was cut after a whole block keeps 8 more bytes, which the block's last GPU thread loads.
        let blocks_end = (self.positions.len() as u64 - 1) * BLOCK_BYTES;
        let is_cut = size == blocks_end + 8 && (blocks_end..size).contains(&used);
        if used == size || is_cut { Ok(()) } else { Err(damaged(&self.group.name, Damage::Stream)) }
    }

    /// Reads the stream of `blocks` and the 8 bytes after them, padded with zeros.
    pub fn read_stream(&self, blocks: Range<usize>) -> Result<Buffer> {
        let start = blocks.start as u64 * BLOCK_BYTES;
        let len = blocks.len() * BLOCK_BYTES as usize + 8;
        let stored = len.min((self.group.stream.spec().bytes() - start) as usize);
        let mut stream = Buffer::new(len + Decoder::PADDING);
        self.group.stream.read_into(start, &mut stream[..stored])?;
        stream[stored..].fill(0);
        Ok(stream)
    }

    fn decode(&self, values: Range<u64>, out: &mut [u8]) -> Result<()> {
        let Tables { group, decoder, positions } = self;
        let first = positions.partition_point(|position| u64::from(*position) <= values.start) - 1;
        let end = positions.partition_point(|position| u64::from(*position) < values.end);
        // The next block is included with no values, so that the decoder checks where the last real one ends.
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
    /// The stream's blocks at both ends of a range are decoded twice, so larger ranges waste less.
    fn block_factor(&self) -> u64 {
        2
    }

    fn run(&self, _: &[Prepared], values: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        TABLES.with_borrow_mut(|cached| {
            let tables = cached.take().filter(|tables| Arc::ptr_eq(&tables.group, &self.group));
            let tables = cached.insert(tables.map_or_else(|| self.group.tables(), Ok)?);
            tables.decode(self.first + values.start..self.first + values.end, outputs[0])
        })
    }
}
