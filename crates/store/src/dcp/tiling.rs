//! How shards fill a tensor, and how any range of the tensor is read from them.
//!
//! A tensor is cut along one axis, and each part again, until every part is one shard. The bytes that a part
//! gives to a range of the whole are consecutive in the part, so a read takes one read of each shard that it touches.

use crate::error::{Result, ShardFault};
use crate::limits::NESTING;

/// A box within a tensor. Both fields count values along each axis.
#[derive(Clone, PartialEq)]
pub(super) struct Region {
    pub start: Vec<usize>,
    pub shape: Vec<usize>,
}

impl Region {
    fn end(&self, axis: usize) -> usize {
        self.start[axis].saturating_add(self.shape[axis])
    }

    fn overlaps(&self, other: &Region) -> bool {
        (0..self.start.len())
            .all(|axis| self.start[axis] < other.end(axis) && other.start[axis] < self.end(axis))
    }

    /// The region's first index, moved to `at` along `axis`.
    fn start_at(&self, axis: usize, at: usize) -> Vec<usize> {
        let mut index = self.start.clone();
        index[axis] = at;
        index
    }
}

/// A shard's region, and the number by which it is read.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub region: &'a Region,
    pub number: usize,
}

/// Fills a buffer from an offset in the shard of a number.
pub(super) type ReadShard<'a> = &'a dyn Fn(usize, u64, &mut [u8]) -> Result<()>;

pub(super) enum Tiling {
    Shard(usize),
    /// The parts take turns, and each fills its share of every `period` bytes. For a matrix that is cut into
    /// columns, a period is a row. For one that is cut into rows, it is the whole matrix.
    Cut {
        period: u64,
        parts: Vec<Part>,
    },
}

pub(super) struct Part {
    /// Where in a period the part's bytes begin.
    start: u64,
    len: u64,
    tiling: Tiling,
}

impl Tiling {
    /// Arranges `tiles`, none of them empty, as a tensor whose values take `width` bytes each.
    /// Fails unless every value is in exactly one of them. The shape must be within the limits.
    pub fn of(shape: &[usize], width: u64, tiles: &mut [Tile]) -> Result<Tiling, ShardFault> {
        let whole = Region { start: vec![0; shape.len()], shape: shape.to_vec() };
        let is_outside = |tile: &&Tile| (0..shape.len()).any(|axis| tile.region.end(axis) > shape[axis]);
        if let Some(tile) = tiles.iter().find(is_outside) {
            return Err(ShardFault::Outside(tile.region.start.clone()));
        }
        if shape.contains(&0) { Ok(Tiling::end_to_end([])) } else { fill(&whole, width, tiles, 0) }
    }

    /// Puts tilings of these sizes one after the other.
    pub fn end_to_end(tilings: impl IntoIterator<Item = (u64, Tiling)>) -> Tiling {
        let mut period = 0;
        let mut parts = Vec::new();
        for (len, tiling) in tilings.into_iter().filter(|(len, _)| *len > 0) {
            parts.push(Part { start: period, len, tiling });
            period += len;
        }
        Tiling::Cut { period, parts }
    }

    /// Fills `out` from `offset` of the whole in row order. The range must lie within the whole.
    pub fn read_at(&self, offset: u64, out: &mut [u8], read: ReadShard) -> Result<()> {
        match self {
            _ if out.is_empty() => Ok(()),
            Tiling::Shard(number) => read(*number, offset, out),
            Tiling::Cut { period, parts } if offset % period + out.len() as u64 <= *period => {
                read_in_one_period(parts, *period, offset, out, read)
            }
            Tiling::Cut { period, parts } => {
                let mut buffer = Vec::new();
                for part in parts {
                    let first = part.bytes_before(offset, *period);
                    let end = part.bytes_before(offset + out.len() as u64, *period);
                    buffer.resize((end - first) as usize, 0);
                    part.tiling.read_at(first, &mut buffer, read)?;
                    part.scatter(&buffer, first, *period, offset, out);
                }
                Ok(())
            }
        }
    }
}

/// Within one period the parts follow each other, so each is read straight into its place.
fn read_in_one_period(
    parts: &[Part],
    period: u64,
    offset: u64,
    mut out: &mut [u8],
    read: ReadShard,
) -> Result<()> {
    let mut at = offset % period;
    for part in &parts[parts.partition_point(|part| part.start + part.len <= at)..] {
        if out.is_empty() {
            break;
        }
        let within = at - part.start;
        let len = (part.len - within).min(out.len() as u64);
        let (own, rest) = out.split_at_mut(len as usize);
        part.tiling.read_at(offset / period * part.len + within, own, read)?;
        out = rest;
        at += len;
    }
    Ok(())
}

impl Part {
    /// How many of the part's bytes come before `offset` of the whole.
    fn bytes_before(&self, offset: u64, period: u64) -> u64 {
        offset / period * self.len + (offset % period).saturating_sub(self.start).min(self.len)
    }

    /// Copies `bytes`, which begin at `first` of the part, to their places in `out`, which begins at `offset` of the whole.
    fn scatter(&self, bytes: &[u8], first: u64, period: u64, offset: u64, out: &mut [u8]) {
        if bytes.is_empty() {
            return;
        }
        let within = first % self.len;
        let mut to = (first / self.len * period + self.start + within - offset) as usize;
        let (head, rest) = bytes.split_at(bytes.len().min((self.len - within) as usize));
        for run in [head].into_iter().chain(rest.chunks(self.len as usize)) {
            out[to..][..run.len()].copy_from_slice(run);
            to += run.len() + (period - self.len) as usize;
        }
    }
}

/// Cuts `whole` along the first axis on which no tile lies across the cuts. All `tiles` are within it.
fn fill(whole: &Region, width: u64, tiles: &mut [Tile], depth: usize) -> Result<Tiling, ShardFault> {
    match tiles {
        [] => return Err(ShardFault::Missing(whole.start.clone())),
        [only] if only.region == whole => return Ok(Tiling::Shard(only.number)),
        _ => NESTING.check(depth).map_err(|_| ShardFault::Interlocked(whole.start.clone()))?,
    }
    for axis in 0..whole.shape.len() {
        tiles.sort_by_key(|tile| tile.region.start[axis]);
        let slabs = slabs(whole, axis, tiles)?;
        if slabs.len() == 1 {
            continue;
        }
        let stride = whole.shape[axis + 1..].iter().fold(width, |bytes, side| bytes * *side as u64);
        let mut rest = &mut *tiles;
        let mut parts = Vec::new();
        for Slab { region, tiles } in slabs {
            let (own, others) = rest.split_at_mut(tiles);
            parts.push((region.shape[axis] as u64 * stride, fill(&region, width, own, depth + 1)?));
            rest = others;
        }
        return Ok(Tiling::end_to_end(parts));
    }
    Err(explain_tangle(whole, tiles))
}

/// A part of a region between two cuts, and how many tiles lie in it.
struct Slab {
    region: Region,
    tiles: usize,
}

/// Makes every cut along `axis` that crosses none of `tiles`, which are sorted along it. Fails at a gap.
fn slabs(whole: &Region, axis: usize, tiles: &[Tile]) -> Result<Vec<Slab>, ShardFault> {
    let mut slabs: Vec<Slab> = Vec::new();
    let mut reached = whole.start[axis];
    for tile in tiles {
        if tile.region.start[axis] > reached {
            return Err(ShardFault::Missing(whole.start_at(axis, reached)));
        }
        if tile.region.start[axis] == reached {
            let region = Region { start: whole.start_at(axis, reached), shape: whole.shape.clone() };
            slabs.push(Slab { region, tiles: 0 });
        }
        reached = reached.max(tile.region.end(axis));
        let slab = slabs.last_mut().expect("the first tile begins a slab");
        slab.region.shape[axis] = reached - slab.region.start[axis];
        slab.tiles += 1;
    }
    if reached == whole.end(axis) {
        Ok(slabs)
    } else {
        Err(ShardFault::Missing(whole.start_at(axis, reached)))
    }
}

/// Names two of `tiles` that overlap. Comparing all pairs would take quadratic time, so the search may give up.
fn explain_tangle(whole: &Region, tiles: &[Tile]) -> ShardFault {
    const MOST_PAIRS: usize = 1 << 22;
    let pairs = (1..tiles.len()).flat_map(|apart| tiles.iter().zip(&tiles[apart..]));
    match pairs.take(MOST_PAIRS).find(|(a, b)| a.region.overlaps(b.region)) {
        Some((a, b)) => ShardFault::Overlap(a.region.start[..].into(), b.region.start[..].into()),
        None => ShardFault::Interlocked(whole.start.clone()),
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Cuts `region` in two at random, again and again.
    fn cut(region: Region, random: &mut Rng, regions: &mut Vec<Region>) {
        let axis = random.usize(..region.shape.len());
        if region.shape[axis] == 1 || random.u8(..5) == 0 {
            return regions.push(region);
        }
        let at = random.usize(1..region.shape[axis]);
        let mut first = region.clone();
        first.shape[axis] = at;
        let mut second = region;
        second.start[axis] += at;
        second.shape[axis] -= at;
        cut(first, random, regions);
        cut(second, random, regions);
    }

    fn arrange(shape: &[usize], regions: &[Region]) -> Result<Tiling, ShardFault> {
        let tiles = regions.iter().enumerate().map(|(number, region)| Tile { region, number });
        Tiling::of(shape, 2, &mut Vec::from_iter(tiles))
    }

    /// The bytes of `region`, in a tensor whose values are their own positions.
    fn bytes_of(region: &Region, shape: &[usize]) -> Vec<u8> {
        let mut positions = vec![0];
        for (axis, side) in shape.iter().enumerate() {
            let along =
                |outer: usize| (region.start[axis]..region.end(axis)).map(move |at| outer * side + at);
            positions = positions.into_iter().flat_map(along).collect();
        }
        positions.into_iter().flat_map(|position| (position as u16).to_le_bytes()).collect()
    }

    #[test]
    fn any_range_of_any_tiling_is_read_and_any_lost_or_repeated_shard_is_found() {
        for seed in 0..300 {
            let mut random = Rng::with_seed(seed);
            let shape: Vec<usize> = (0..random.usize(1..5)).map(|_| random.usize(1..7)).collect();
            let whole = Region { start: vec![0; shape.len()], shape: shape.clone() };
            let expected = bytes_of(&whole, &shape);
            let mut regions = Vec::new();
            cut(whole, &mut random, &mut regions);
            random.shuffle(&mut regions);
            let shards: Vec<Vec<u8>> = regions.iter().map(|region| bytes_of(region, &shape)).collect();
            let tiling = arrange(&shape, &regions).unwrap();
            for _ in 0..20 {
                let start = random.usize(..expected.len());
                let mut found = vec![0xee; random.usize(..=expected.len() - start)];
                let touched = std::cell::RefCell::new(std::collections::HashSet::new());
                let read = |number: usize, offset: u64, out: &mut [u8]| {
                    assert!(touched.borrow_mut().insert(number), "seed {seed}: a shard is read twice");
                    out.copy_from_slice(&shards[number][offset as usize..][..out.len()]);
                    Ok(())
                };
                tiling.read_at(start as u64, &mut found, &read).unwrap();
                assert_eq!(found, expected[start..][..found.len()], "seed {seed}");
            }

            let Err(ShardFault::Missing(index)) = arrange(&shape, &regions[1..]) else {
                panic!("seed {seed}")
            };
            assert!(
                regions[0].overlaps(&Region { start: index, shape: vec![1; shape.len()] }),
                "seed {seed}"
            );
            regions.push(regions[0].clone());
            assert!(matches!(arrange(&shape, &regions), Err(ShardFault::Overlap(..))), "seed {seed}");
        }
    }

    #[test]
    fn a_pinwheel_is_refused() {
        let boxes =
            [([0, 0], [1, 2]), ([0, 2], [2, 1]), ([2, 1], [1, 2]), ([1, 0], [2, 1]), ([1, 1], [1, 1])];
        let regions = boxes.map(|(start, shape)| Region { start: start.into(), shape: shape.into() });
        assert!(matches!(arrange(&[3, 3], &regions), Err(ShardFault::Interlocked(_))));
    }
}
