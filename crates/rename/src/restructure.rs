//! Splits, joins, stacks and permutes items, with their scales, or says why that cannot be done.

use std::ops::Range;

use ckptforge_engine::{Result as EngineResult, Spec, Tensor, limits, rearrange};
use ckptforge_formats::{Granularity, Model, Packing, Purpose, is_one_for_each_matrix};

use crate::item::{Item, Piece, Storage};
use crate::obstacle::Obstacle;

/// The most experts in a stack. An empty tensor can claim any length, and each expert costs memory.
const MAX_STACK: usize = limits::EXPERTS.most as usize;

pub struct Restructure {
    /// Whether the model's config and markers are understood. If not, its codes may be in any order.
    is_understood: bool,
}

/// How the indices of a piece correspond to those of its weight, along one axis.
#[derive(Clone, Copy, PartialEq)]
enum Grain {
    /// Each run of `values` indices of the weight takes `elements` indices of the piece.
    Each { values: usize, elements: usize },
    /// One value, such as a per-tensor scale, serves every index of the weight.
    Shared,
}

/// Where the parts of a joined tensor meet.
#[derive(Clone, Copy)]
pub struct Seams {
    pub axis: usize,
    /// How many times the parts take turns along the axis. With 1, they lie end to end.
    pub rounds: usize,
}

impl Seams {
    pub fn along(axis: usize) -> Seams {
        Seams { axis, rounds: 1 }
    }

    /// The size of `item` along the axis, within one round.
    fn round_of(self, item: &Item) -> Result<usize, Obstacle> {
        let size = *item.shape.get(self.axis).ok_or(Obstacle::TooFewDimensions(item.shape.len()))?;
        let round = size.checked_div(self.rounds).filter(|_| size.is_multiple_of(self.rounds));
        round.ok_or(Obstacle::NoRounds { size, rounds: self.rounds })
    }

    /// Applies `change` to `tensors` with a new axis for the rounds, and takes that axis out of the result.
    fn in_each_round(self, tensors: &[&Tensor], change: impl Fn(&[&Tensor], usize) -> Tensor) -> Tensor {
        if self.rounds == 1 {
            return change(tensors, self.axis);
        }
        let unfold = |tensor: &&Tensor| {
            let mut shape = tensor.spec.shape.clone();
            shape[self.axis] /= self.rounds;
            shape.insert(self.axis, self.rounds);
            reshaped(tensor, shape)
        };
        let unfolded: Vec<Tensor> = tensors.iter().map(unfold).collect();
        let changed = change(&Vec::from_iter(&unfolded), self.axis + 1);
        let mut shape = changed.spec.shape.clone();
        shape.remove(self.axis);
        shape[self.axis] *= self.rounds;
        reshaped(&changed, shape)
    }
}

impl Restructure {
    pub fn new(model: &Model) -> EngineResult<Restructure> {
        let is_understood = model.unknown_declarations().is_empty() && model.unknown_markers()?.is_empty();
        Ok(Restructure { is_understood })
    }

    fn grain(&self, item: &Item, piece: &Piece, axis: usize) -> Result<Grain, Obstacle> {
        let rank = item.shape.len();
        let stored = &piece.tensor.spec;
        if axis >= rank {
            return Err(Obstacle::TooFewDimensions(rank));
        }
        if !stored.dtype.bitsize().is_multiple_of(8) {
            return Err(Obstacle::PackedDtype(stored.dtype.to_string()));
        }
        let (layout, scheme, is_in_rows) = match &item.storage {
            Storage::Plain | Storage::Auxiliary if self.is_understood || stored.float().is_some() => {
                return Ok(Grain::Each { values: 1, elements: 1 });
            }
            Storage::Quantized { layout, scheme, unpacker, .. } if self.is_understood => {
                (layout, scheme, unpacker.is_none())
            }
            _ => return Err(Obstacle::NotUnderstood),
        };
        if !scheme.element.keeps_rows() || !is_in_rows {
            return Err(Obstacle::PackedRows(layout.name));
        }
        let is_last = axis + 1 == rank;
        let one_for = |values| Packing { values, elements: 1 };
        // Zero points lie as their scales do.
        let purpose = if piece.purpose == Purpose::ZeroPoints { Purpose::Scales } else { piece.purpose };
        let is_for_each_matrix = stored.values() > 1 && is_one_for_each_matrix(&item.shape, &stored.shape);
        let Packing { values, elements } = match (purpose, scheme.granularity) {
            (Purpose::Codes, _) if is_last => scheme.element.packing(),
            (Purpose::Codes, _) => one_for(1),
            (Purpose::Scales, Granularity::Row)
                if stored.shape.get(axis) == Some(&item.shape[axis]) && !is_last =>
            {
                one_for(1)
            }
            (Purpose::Scales, Granularity::Group(size)) => one_for(if is_last { size } else { 1 }),
            (Purpose::Scales, Granularity::Block(block)) => {
                one_for((axis + 2).checked_sub(rank).map_or(1, |side| block[side]))
            }
            (Purpose::ColumnScales, _) if is_last => return Err(Obstacle::UnknownScales),
            (Purpose::Marker | Purpose::ColumnScales, _) => return Ok(Grain::Shared),
            _ if is_for_each_matrix && axis == 0 => one_for(1),
            (Purpose::Scales, _) => return Ok(Grain::Shared),
            _ if stored.values() > 1 && !is_for_each_matrix => return Err(Obstacle::UnknownScales),
            _ => return Ok(Grain::Shared),
        };
        if stored.shape.get(axis) != Some(&(item.shape[axis].div_ceil(values) * elements)) {
            let block = scheme.granularity.block().unwrap_or(Granularity::DEFAULT_BLOCK);
            return Err(Obstacle::UnknownBlock { scales: stored.shape.clone(), block });
        }
        Ok(Grain::Each { values, elements })
    }

    /// Returns `item` with a new shape. `change` gets each piece's number, tensor and grain along `axis`,
    /// and returns the new tensor.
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
            operations: item.operations,
            storage: item.storage.clone(),
            shape,
            pieces,
        })
    }

    /// Takes `range` from each round.
    fn slice(&self, item: &Item, seams: Seams, range: Range<usize>) -> Result<Item, Obstacle> {
        let mut shape = item.shape.clone();
        let size = std::mem::replace(&mut shape[seams.axis], range.len() * seams.rounds);
        self.rebuild(item, shape, seams.axis, |_, tensor, grain| {
            let Grain::Each { values, elements } = grain else { return Ok(tensor.clone()) };
            if let Some(cut) =
                [range.start, range.end].into_iter().find(|cut| cut % values != 0 && *cut != size)
            {
                return Err(Obstacle::SeamCutsBlock { at: cut, block: values });
            }
            let stored = range.start / values * elements..range.end.div_ceil(values) * elements;
            Ok(seams.in_each_round(&[tensor], |whole, axis| rearrange::slice(whole[0], axis, stored.clone())))
        })
    }

    pub fn concatenate(&self, items: &[Item], seams: Seams) -> Result<Item, Obstacle> {
        let axis = seams.axis;
        let first = &items[0];
        let kinds = |item: &Item| -> Vec<_> {
            item.pieces.iter().map(|piece| (piece.purpose, piece.tensor.spec.dtype)).collect()
        };
        let other_sides = |item: &Item| {
            (item.shape.iter().enumerate())
                .map(|(at, size)| if at == axis { 0 } else { *size })
                .collect::<Vec<_>>()
        };
        let is_like_first = |item: &Item| {
            item.storage == first.storage
                && kinds(item) == kinds(first)
                && other_sides(item) == other_sides(first)
        };
        if let Some(odd) = items.iter().find(|item| !is_like_first(item)) {
            return Err(Obstacle::UnlikeParts(first.describe(), odd.describe()));
        }
        let mut shape = first.shape.clone();
        let mut runs = items.iter().map(|item| seams.round_of(item)).collect::<Result<Vec<_>, _>>()?;
        if seams.rounds == 1 {
            // The last part may end inside a block.
            runs.pop();
        }
        shape[axis] = items.iter().map(|item| item.shape[axis]).sum();
        let mut joined = self.rebuild(first, shape, axis, |index, tensor, grain| {
            if items.iter().any(|item| self.grain(item, &item.pieces[index], axis) != Ok(grain)) {
                return Err(Obstacle::UnlikeScales);
            }
            let tensors: Vec<&Tensor> = items.iter().map(|item| &item.pieces[index].tensor).collect();
            match grain {
                Grain::Each { values, .. } => match runs.iter().find(|run| *run % values != 0) {
                    Some(ragged) => Err(Obstacle::SeamCutsBlock { at: *ragged, block: values }),
                    None => Ok(seams.in_each_round(&tensors, rearrange::concatenate)),
                },
                Grain::Shared if tensors.iter().all(|other| other.is_known_to_equal(tensor)) => {
                    Ok(tensor.clone())
                }
                Grain::Shared => Err(Obstacle::SeveralScales),
            }
        })?;
        joined.origins = items.iter().flat_map(|item| item.origins.iter().cloned()).collect();
        Ok(joined)
    }

    /// Cuts each round of `item` in proportion to `shares`.
    pub fn split(&self, item: &Item, seams: Seams, shares: &[usize]) -> Result<Vec<Item>, Obstacle> {
        let size = seams.round_of(item)?;
        let mut start = 0;
        let slice = |len: usize| {
            start += len;
            self.slice(item, seams, start - len..start)
        };
        divide(size, shares)?.into_iter().map(slice).collect()
    }

    /// Joins `items`. Their sizes must follow `shares`, so that [`Restructure::split`] can undo it.
    pub fn join(&self, items: &[Item], seams: Seams, shares: &[usize]) -> Result<Item, Obstacle> {
        let axis = seams.axis;
        let joined = self.concatenate(items, seams)?;
        let sizes: Vec<usize> = items.iter().map(|item| item.shape[axis]).collect();
        if divide(joined.shape[axis], shares).is_ok_and(|expected| expected == sizes) {
            return Ok(joined);
        }
        Err(Obstacle::OutOfProportion { sizes, shares: shares.into() })
    }

    pub fn swap_halves(&self, item: &Item) -> Result<Item, Obstacle> {
        let mut halves = self.split(item, Seams::along(0), &[1, 1])?;
        halves.reverse();
        Ok(Item { origins: item.origins.clone(), ..self.concatenate(&halves, Seams::along(0))? })
    }

    /// Stacks `items` on a new first axis or, if `is_flat`, along their rows.
    pub fn stack(&self, items: &[Item], is_flat: bool) -> Result<Item, Obstacle> {
        if is_flat {
            return self.join(items, Seams::along(0), &vec![1; items.len()]);
        }
        if let Some(layout) = items[0]
            .layout()
            .filter(|layout| items[0].pieces.len() > 2 || layout.scheme.granularity == Granularity::Tensor)
        {
            return Err(Obstacle::NoStackedForm(layout.name));
        }
        let add_axis = |item: &Item| {
            self.rebuild(item, [&[1], &item.shape[..]].concat(), 0, |_, tensor, _| {
                Ok(reshaped(tensor, [&[1], &tensor.spec.shape[..]].concat()))
            })
        };
        self.concatenate(&items.iter().map(add_axis).collect::<Result<Vec<_>, _>>()?, Seams::along(0))
    }

    /// Splits a stack along its first axis or, given a `flat_count`, into that many runs of rows.
    pub fn unstack(&self, item: &Item, flat_count: Option<usize>) -> Result<Vec<Item>, Obstacle> {
        let count =
            flat_count.or(item.shape.first().copied()).filter(|count| (1..=MAX_STACK).contains(count));
        let least_rank = if item.layout().is_some() && flat_count.is_none() { 3 } else { 2 };
        let count = count
            .filter(|_| item.shape.len() >= least_rank)
            .ok_or_else(|| Obstacle::NoStack(item.describe()))?;
        let members = self.split(item, Seams::along(0), &vec![1; count])?;
        let remove_axis = |member: &Item| {
            self.rebuild(member, member.shape[1..].to_vec(), 0, |_, tensor, grain| match grain {
                Grain::Each { .. } => Ok(reshaped(tensor, tensor.spec.shape[1..].to_vec())),
                Grain::Shared if tensor.spec.values() == 1 => Ok(tensor.clone()),
                Grain::Shared => Err(Obstacle::UnknownScales),
            })
        };
        if flat_count.is_some() { Ok(members) } else { members.iter().map(remove_axis).collect() }
    }

    /// Reorders each head's rows from the interleaved RoPE layout, which rotates neighbouring rows, to the
    /// one that rotates the two halves of the head. `is_inverse` goes the other way.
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
            Grain::Each { values: 1, .. } => Ok(rearrange::permute_rows(tensor, &order)),
            Grain::Each { values: block, .. } if block % head != 0 => {
                Err(Obstacle::RopeCutsBlock { head, block })
            }
            // Rows move only within a head, and so within their block.
            _ => Ok(tensor.clone()),
        })
    }

    /// Transposes a matrix. A vector, such as a bias, stays as it is.
    pub fn transpose(&self, item: &Item) -> Result<Item, Obstacle> {
        let shape = match item.shape[..] {
            [_] => return Ok(item.clone()),
            [rows, columns] => vec![columns, rows],
            _ => return Err(Obstacle::NoMatrix(item.describe())),
        };
        if let Storage::Quantized { scheme, .. } = item.storage
            && scheme.granularity != Granularity::Tensor
            && scheme.granularity.block().is_none_or(|[rows, columns]| rows != columns)
        {
            return Err(Obstacle::TransposeCutsScales);
        }
        if item.pieces.iter().any(|piece| piece.purpose == Purpose::ColumnScales) {
            return Err(Obstacle::TransposeCutsScales);
        }
        self.rebuild(item, shape, 0, |_, tensor, grain| {
            Ok(if grain == Grain::Shared { tensor.clone() } else { rearrange::transpose(tensor) })
        })
    }
}

fn reshaped(tensor: &Tensor, shape: Vec<usize>) -> Tensor {
    tensor.clone().viewed_as(Spec::new(tensor.spec.dtype, shape))
}

/// Divides `size` in proportion to `shares`, which must come out exactly.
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
