//! Splits, joins, stacks and permutes items, with their scales, or says why that cannot be done.

use std::ops::Range;

use ckptforge_engine::layout::{self, Code, Tile};
use ckptforge_engine::{Checkpoint, Spec, Tensor, limits};

use crate::item::{Item, Piece};
use crate::obstacle::Obstacle;
use crate::rearrange;

/// An empty tensor can claim any length, and each expert costs memory.
const MAX_STACK: usize = limits::EXPERTS.most as usize;

pub struct Restructure {
    /// The rows and columns that share a scale, in a layout with blocks.
    block: [usize; 2],
}

/// How a piece runs along one axis of its weight.
#[derive(Clone, Copy, PartialEq)]
enum Grain {
    /// So many of the weight's indices take so many of the piece's.
    Each(usize, usize),
    /// One value serves them all.
    Shared,
}

impl Restructure {
    pub fn new(checkpoint: &Checkpoint) -> Restructure {
        Restructure { block: layout::block_size(&checkpoint.config) }
    }

    fn grain(&self, item: &Item, piece: &Piece, axis: usize) -> Result<Grain, Obstacle> {
        let (rank, stored) = (item.shape.len(), &piece.tensor.spec);
        if axis >= rank {
            return Err(Obstacle::TooFewDimensions(rank));
        }
        if !stored.dtype.bitsize().is_multiple_of(8) {
            return Err(Obstacle::PackedDtype(stored.dtype.to_string()));
        }
        let Some(layout) = item.layout else { return Ok(Grain::Each(1, 1)) };
        let is_last = axis + 1 == rank;
        let grain = match (piece.part, layout.tile) {
            _ if layout.code == Code::Opaque => return Err(Obstacle::PackedRows(layout.name)),
            (0, _) if is_last => Grain::Each(layout.code.packing().0, layout.code.packing().1),
            (0, _) => Grain::Each(1, 1),
            (1, Tile::Row) if stored.shape.get(axis) == Some(&item.shape[axis]) && !is_last => {
                Grain::Each(1, 1)
            }
            (1, Tile::Group(size)) => Grain::Each(if is_last { size } else { 1 }, 1),
            (1, Tile::Block) => {
                Grain::Each((axis + 2).checked_sub(rank).map_or(1, |side| self.block[side]), 1)
            }
            _ => Grain::Shared,
        };
        match grain {
            Grain::Each(values, elements)
                if stored.shape[axis] != item.shape[axis].div_ceil(values) * elements =>
            {
                Err(Obstacle::UnknownBlock { scales: stored.shape.clone(), block: self.block })
            }
            grain => Ok(grain),
        }
    }

    /// `item` with a new shape, and each of its tensors changed.
    fn rebuild(
        &self,
        item: &Item,
        shape: Vec<usize>,
        axis: usize,
        change: impl Fn(usize, &Tensor, Grain) -> Result<Tensor, Obstacle>,
    ) -> Result<Item, Obstacle> {
        let piece = |(index, piece): (usize, &Piece)| {
            Ok(Piece {
                tensor: change(index, &piece.tensor, self.grain(item, piece, axis)?)?,
                ..piece.clone()
            })
        };
        let pieces = item.pieces.iter().enumerate().map(piece).collect::<Result<_, Obstacle>>()?;
        Ok(Item {
            name: item.name.clone(),
            origins: item.origins.clone(),
            layout: item.layout,
            shape,
            pieces,
        })
    }

    fn slice(&self, item: &Item, axis: usize, range: Range<usize>) -> Result<Item, Obstacle> {
        let mut shape = item.shape.clone();
        let size = std::mem::replace(&mut shape[axis], range.len());
        self.rebuild(item, shape, axis, |_, tensor, grain| {
            let Grain::Each(values, elements) = grain else { return Ok(tensor.clone()) };
            if let Some(cut) =
                [range.start, range.end].into_iter().find(|cut| cut % values != 0 && *cut != size)
            {
                return Err(Obstacle::SeamCutsBlock { at: cut, block: values });
            }
            Ok(rearrange::slice(
                tensor,
                axis,
                range.start / values * elements..range.end.div_ceil(values) * elements,
            ))
        })
    }

    fn concatenate(&self, items: &[Item], axis: usize) -> Result<Item, Obstacle> {
        let first = &items[0];
        let kind = |item: &Item| {
            (
                item.layout,
                item.pieces.iter().map(|piece| (piece.part, piece.tensor.spec.dtype)).collect::<Vec<_>>(),
            )
        };
        let others = |item: &Item| {
            (item.shape.iter().enumerate())
                .map(|(at, size)| if at == axis { 0 } else { *size })
                .collect::<Vec<_>>()
        };
        if let Some(odd) =
            items.iter().find(|item| kind(item) != kind(first) || others(item) != others(first))
        {
            return Err(Obstacle::UnlikeParts(first.describe(), odd.describe()));
        }
        let mut shape = first.shape.clone();
        *shape.get_mut(axis).ok_or(Obstacle::TooFewDimensions(first.shape.len()))? =
            items.iter().map(|item| item.shape[axis]).sum();
        let mut joined = self.rebuild(first, shape, axis, |index, tensor, grain| {
            if items.iter().any(|item| self.grain(item, &item.pieces[index], axis) != Ok(grain)) {
                return Err(Obstacle::UnlikeScales);
            }
            let tensors: Vec<&Tensor> = items.iter().map(|item| &item.pieces[index].tensor).collect();
            match grain {
                Grain::Each(values, _) => {
                    match items[..items.len() - 1].iter().find(|item| item.shape[axis] % values != 0) {
                        Some(ragged) => {
                            Err(Obstacle::SeamCutsBlock { at: ragged.shape[axis], block: values })
                        }
                        None => Ok(rearrange::concatenate(&tensors, axis)),
                    }
                }
                Grain::Shared if tensors.iter().all(|other| other.is_known_to_equal(tensor)) => {
                    Ok(tensor.clone())
                }
                Grain::Shared => Err(Obstacle::SeveralScales),
            }
        })?;
        joined.origins = items.iter().flat_map(|item| item.origins.iter().cloned()).collect();
        Ok(joined)
    }

    /// Cuts in proportion to `shares`.
    pub fn split(&self, item: &Item, axis: usize, shares: &[usize]) -> Result<Vec<Item>, Obstacle> {
        let size = *item.shape.get(axis).ok_or(Obstacle::TooFewDimensions(item.shape.len()))?;
        let mut start = 0;
        let slice = |len: usize| {
            start += len;
            self.slice(item, axis, start - len..start)
        };
        divide(size, shares)?.into_iter().map(slice).collect()
    }

    /// The inverse of [`Restructure::split`], which must be able to undo it.
    pub fn join(&self, items: &[Item], axis: usize, shares: &[usize]) -> Result<Item, Obstacle> {
        let joined = self.concatenate(items, axis)?;
        let sizes: Vec<usize> = items.iter().map(|item| item.shape[axis]).collect();
        if divide(joined.shape[axis], shares).is_ok_and(|expected| expected == sizes) {
            return Ok(joined);
        }
        Err(Obstacle::OutOfProportion { sizes, shares: shares.into() })
    }

    pub fn swap_halves(&self, item: &Item) -> Result<Item, Obstacle> {
        let mut halves = self.split(item, 0, &[1, 1])?;
        halves.reverse();
        Ok(Item { origins: item.origins.clone(), ..self.concatenate(&halves, 0)? })
    }

    /// On a new first axis, or if `is_flat` along the rows.
    pub fn stack(&self, items: &[Item], is_flat: bool) -> Result<Item, Obstacle> {
        if is_flat {
            return self.join(items, 0, &vec![1; items.len()]);
        }
        if let Some(layout) =
            items[0].layout.filter(|layout| items[0].pieces.len() > 2 || layout.tile == Tile::Whole)
        {
            return Err(Obstacle::NoStackedForm(layout.name));
        }
        let lift = |item: &Item| {
            self.rebuild(item, [&[1], &item.shape[..]].concat(), 0, |_, tensor, _| {
                Ok(reshaped(tensor, [&[1], &tensor.spec.shape[..]].concat()))
            })
        };
        self.concatenate(&items.iter().map(lift).collect::<Result<Vec<_>, _>>()?, 0)
    }

    /// Along the first axis, or into `flat_count` runs of rows.
    pub fn unstack(&self, item: &Item, flat_count: Option<usize>) -> Result<Vec<Item>, Obstacle> {
        let count =
            flat_count.or(item.shape.first().copied()).filter(|count| (1..=MAX_STACK).contains(count));
        let least_rank = if item.layout.is_some() && flat_count.is_none() { 3 } else { 2 };
        let count = count
            .filter(|_| item.shape.len() >= least_rank)
            .ok_or_else(|| Obstacle::NoStack(item.describe()))?;
        let members = self.split(item, 0, &vec![1; count])?;
        let lower = |member: &Item| {
            self.rebuild(member, member.shape[1..].to_vec(), 0, |_, tensor, grain| match grain {
                Grain::Each(..) => Ok(reshaped(tensor, tensor.spec.shape[1..].to_vec())),
                Grain::Shared if tensor.spec.values() == 1 => Ok(tensor.clone()),
                Grain::Shared => Err(Obstacle::UnknownScales),
            })
        };
        if flat_count.is_some() { Ok(members) } else { members.iter().map(lower).collect() }
    }

    /// From rotating neighbours to rotating the two halves of each head, or back.
    pub fn permute_for_rope(
        &self,
        item: &Item,
        head: usize,
        heads: Option<usize>,
        is_inverse: bool,
    ) -> Result<Item, Obstacle> {
        let rows = item.shape.first().copied().unwrap_or(0);
        if !(2..=rows.min(MAX_STACK)).contains(&head)
            || !head.is_multiple_of(2)
            || !rows.is_multiple_of(head)
            || heads.is_some_and(|heads| heads != rows / head)
        {
            return Err(Obstacle::NotHeads { rows, head, heads });
        }
        let half = head / 2;
        let order: Vec<usize> = (0..head)
            .map(|row| if is_inverse { row % 2 * half + row / 2 } else { row % half * 2 + row / half })
            .collect();
        self.rebuild(item, item.shape.clone(), 0, |_, tensor, grain| match grain {
            Grain::Each(1, _) => Ok(rearrange::permute_rows(tensor, &order)),
            Grain::Each(block, _) if block % head != 0 => Err(Obstacle::RopeCutsBlock { head, block }),
            // Rows move only within a head, and so within their block.
            _ => Ok(tensor.clone()),
        })
    }

    /// A vector, such as a bias, has no other way round.
    pub fn transpose(&self, item: &Item) -> Result<Item, Obstacle> {
        let [rows, columns] = match item.shape[..] {
            [_] => return Ok(item.clone()),
            [rows, columns] => [rows, columns],
            _ => return Err(Obstacle::NoMatrix(item.describe())),
        };
        let is_symmetric =
            |tile| tile == Tile::Whole || (tile == Tile::Block && self.block[0] == self.block[1]);
        if item.layout.is_some_and(|layout| !is_symmetric(layout.tile)) {
            return Err(Obstacle::TransposeCutsScales);
        }
        self.rebuild(item, vec![columns, rows], 0, |_, tensor, grain| {
            Ok(if grain == Grain::Shared { tensor.clone() } else { rearrange::transpose(tensor) })
        })
    }
}

fn reshaped(tensor: &Tensor, shape: Vec<usize>) -> Tensor {
    tensor.clone().viewed_as(Spec::new(tensor.spec.dtype, shape))
}

fn divide(size: usize, shares: &[usize]) -> Result<Vec<usize>, Obstacle> {
    let total: u128 = shares.iter().map(|share| *share as u128).sum();
    let part = |share: &usize| {
        Some(size as u128 * *share as u128)
            .filter(|scaled| *share > 0 && scaled.is_multiple_of(total))
            .map(|scaled| (scaled / total) as usize)
    };
    shares
        .iter()
        .map(part)
        .collect::<Option<_>>()
        .ok_or_else(|| Obstacle::Indivisible { size, shares: shares.into() })
}
