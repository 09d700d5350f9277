//! The order in which to go through a tensor that is made from transposed matrices.
//!
//! Each block in the tensor's own order would read from every row of the source, which is quadratic. In tiles, each
//! byte of the source is read once.

use std::ops::Range;

use rayon::prelude::*;

use crate::error::Result;
use crate::rearrange::{TILE_BLOCKS, Tile, element_bytes};
use crate::tensor::{Access, Data, Prepared, Tensor};

/// The columns of matrices that a tensor is made from, in its order. Each gives an equal share of its bytes.
struct Columns<'a> {
    matrices: Vec<(&'a Prepared, Range<u64>)>,
    count: u64,
    height: u64,
    /// A tile must start at a multiple of so many rows, or it would cut through a unit of some transform.
    grain: u64,
}

impl<'a> Columns<'a> {
    fn of(tensor: &'a Tensor) -> Option<Columns<'a>> {
        match &tensor.data {
            Data::Stored { .. } | Data::Inline(_) => None,
            Data::Computed { computation, .. } => match computation.transform().access() {
                Access::Any => None,
                Access::InOrder => {
                    Columns::of(computation.inputs[0].tensor())?.cut_into(computation.units.count)
                }
                Access::Transposed => Columns::of_matrix(&computation.inputs[0]),
            },
            Data::Slice { whole, offset } => {
                let columns = Columns::of(whole)?;
                let share = exact_quotient(whole.spec.bytes(), columns.count)?;
                let first = exact_quotient(*offset, share)?;
                let count = exact_quotient(tensor.spec.bytes(), share)?;
                (count > 0).then(|| columns.part(first..first + count))
            }
            Data::Joined(pieces) => {
                let (_, first) = pieces.first()?;
                let mut all = Columns::of(first)?;
                let share = exact_quotient(first.spec.bytes(), all.count)?;
                for (_, piece) in &pieces[1..] {
                    let own = Columns::of(piece)?;
                    if (own.height, own.grain) != (all.height, all.grain)
                        || piece.spec.bytes() != own.count * share
                    {
                        return None;
                    }
                    all.count += own.count;
                    all.matrices.extend(own.matrices);
                }
                Some(all)
            }
        }
    }

    fn of_matrix(source: &'a Prepared) -> Option<Columns<'a>> {
        let height = source.spec().shape[0] as u64;
        let count = source.spec().shape[1] as u64;
        (height * count > 0).then(|| Columns { matrices: vec![(source, 0..count)], count, height, grain: 1 })
    }

    fn part(self, wanted: Range<u64>) -> Columns<'a> {
        let mut matrices = Vec::new();
        let mut start = 0;
        for (source, columns) in self.matrices {
            let end = start + columns.end - columns.start;
            let own = wanted.start.max(start)..wanted.end.min(end);
            if !own.is_empty() {
                matrices.push((source, columns.start + own.start - start..columns.start + own.end - start));
            }
            start = end;
        }
        Columns { matrices, count: wanted.end - wanted.start, ..self }
    }

    /// Makes the grain fit work that has `units`. Returns `None` unless each column has a whole number of them.
    fn cut_into(self, units: u64) -> Option<Columns<'a>> {
        let per_column = exact_quotient(units, self.count).filter(|per_column| *per_column > 0)?;
        let grain = self.height / common_divisor(self.height, per_column);
        Some(Columns { grain: self.grain / common_divisor(self.grain, grain) * grain, ..self })
    }

    /// The rows and the columns of a tile of a matrix that has `width` columns, and elements of `size` bytes.
    fn tile_shape(&self, width: u64, size: u64, block_bytes: u64) -> (u64, u64) {
        let block = block_bytes / size;
        let area = block * TILE_BLOCKS;
        // A write costs more than a read, so tiles are about twice as tall as wide.
        let widest = evenly(width, (area / 2).isqrt());
        let rows =
            evenly(self.height, (area / widest).min(block)).next_multiple_of(self.grain).min(self.height);
        // The tiles of a short matrix are only as wide as makes its reads cheap, so that they stay in the cache.
        (rows, (area / rows).clamp(1, (block / rows).max(2 * widest)))
    }
}

fn exact_quotient(whole: u64, part: u64) -> Option<u64> {
    whole.checked_div(part).filter(|_| whole.is_multiple_of(part))
}

fn common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

/// The size of the fewest equal parts of `whole` that are no larger than `most`.
fn evenly(whole: u64, most: u64) -> u64 {
    whole.div_ceil(whole.div_ceil(most.max(1)))
}

/// Ranges of units that are worked on one after another.
pub(super) type Runs<'a> = &'a mut dyn Iterator<Item = Range<u64>>;

pub(super) struct Tiling<'a> {
    /// Each tile, with the number of its first column among all the tensor's.
    tiles: Vec<(u64, Tile<'a>)>,
    height: u64,
    units_per_column: u64,
}

impl<'a> Tiling<'a> {
    /// For work of so many `units`, which read equal shares of `tensor` in turn. Returns `None` if tiles do not help.
    pub fn of(tensor: &'a Tensor, units: u64, block_bytes: u64) -> Option<Tiling<'a>> {
        let all = Columns::of(tensor)?.cut_into(units)?;
        if all.matrices[0].0.spec().bytes() < block_bytes {
            return None;
        }
        let mut tiles = Vec::new();
        let mut before = 0;
        for (source, columns) in &all.matrices {
            let width = columns.end - columns.start;
            let (tile_rows, tile_columns) = all.tile_shape(width, element_bytes(source.spec()), block_bytes);
            let tile_columns = evenly(width, tile_columns);
            for left in columns.clone().step_by(tile_columns as usize) {
                for top in (0..all.height).step_by(tile_rows as usize) {
                    let rows = top..all.height.min(top + tile_rows);
                    let tile = Tile { source, rows, columns: left..columns.end.min(left + tile_columns) };
                    tiles.push((before + left - columns.start, tile));
                }
            }
            before += width;
        }
        Some(Tiling { tiles, height: all.height, units_per_column: units / all.count })
    }

    /// Calls `work` in parallel with the units of each tile, and returns the results in the tiles' order.
    pub fn map<T: Send>(&self, work: impl Fn(Runs) -> Result<T> + Sync) -> Result<Vec<T>> {
        let unit_at = |column: u64, row: u64| {
            let within = u128::from(row) * u128::from(self.units_per_column) / u128::from(self.height);
            column * self.units_per_column + within as u64
        };
        let on_tile = |(first, tile): &(u64, Tile)| {
            let columns = *first..first + tile.columns.end - tile.columns.start;
            if tile.rows == (0..self.height) {
                return work(&mut std::iter::once(unit_at(columns.start, 0)..unit_at(columns.end, 0)));
            }
            let run = |column| unit_at(column, tile.rows.start)..unit_at(column, tile.rows.end);
            tile.hold(|| work(&mut columns.map(run)))
        };
        self.tiles.par_iter().with_max_len(4).map(on_tile).collect()
    }

    /// As [`Tiling::of`], for work that reads two tensors side by side. Only one of them may be transposed.
    pub fn of_pair([a, b]: [&'a Tensor; 2], units: u64, block_bytes: u64) -> Option<Tiling<'a>> {
        let [other, tiled] = if a.block_factor() < b.block_factor() { [a, b] } else { [b, a] };
        Tiling::of(tiled, units, block_bytes).filter(|_| other.block_factor() < TILE_BLOCKS)
    }
}
