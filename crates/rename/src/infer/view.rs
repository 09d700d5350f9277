//! A part of a tensor, described by strides, and the spot check that another tensor holds its values.

use ckptforge_engine::Result;

use super::sample::{HEAD, Sample};

/// Enough that chance agreement is rare even in 4-bit values, of which one in ten is like another.
const PROBES: u64 = 16;

/// How a view's rows are taken from those of its tensor.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowOrder {
    #[default]
    Kept,
    SwappedHalves,
    /// The tensor has, within each head of so many rows, the view's even rows and then its odd ones.
    Rope(usize),
}

impl RowOrder {
    pub fn fits(self, rows: usize) -> bool {
        match self {
            RowOrder::Kept => true,
            RowOrder::SwappedHalves => rows > 0 && rows.is_multiple_of(2),
            RowOrder::Rope(head) => rows > 0 && rows.is_multiple_of(head),
        }
    }
}

#[derive(Clone)]
pub struct View<'a> {
    sample: &'a Sample<'a>,
    pub shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
    order: RowOrder,
}

impl<'a> View<'a> {
    pub fn of(sample: &'a Sample) -> View<'a> {
        View::reshaped(sample, sample.shape())
    }

    /// `shape` must have as many values as `sample`.
    pub fn reshaped(sample: &'a Sample, shape: &[usize]) -> View<'a> {
        let strides = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect();
        View { sample, shape: shape.into(), strides, offset: 0, order: RowOrder::Kept }
    }

    /// One member of a stack.
    pub fn member(&self, index: usize) -> View<'a> {
        let mut view = self.slice(0, index, 1, 1);
        view.shape.remove(0);
        view.strides.remove(0);
        view
    }

    /// With its last two axes exchanged.
    pub fn transposed(&self) -> View<'a> {
        let mut view = self.clone();
        let rank = view.shape.len();
        view.shape.swap(rank - 2, rank - 1);
        view.strides.swap(rank - 2, rank - 1);
        view
    }

    /// `len` indices of `axis`, from `start` in steps of `step`.
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: usize) -> View<'a> {
        let mut view = self.clone();
        view.offset += start * view.strides[axis];
        view.shape[axis] = len;
        view.strides[axis] *= step;
        view
    }

    pub fn in_order(&self, order: RowOrder) -> View<'a> {
        View { order, ..self.clone() }
    }

    pub fn values(&self) -> usize {
        self.shape.iter().product()
    }

    /// The value at `position`, counted in the view's own row order.
    fn value(&self, mut position: usize) -> Result<f32> {
        let mut at = self.offset;
        for (axis, (size, stride)) in self.shape.iter().zip(&self.strides).enumerate().rev() {
            let index = position % size;
            position /= size;
            at += stride
                * match self.order {
                    RowOrder::SwappedHalves if axis == 0 => (index + size / 2) % size,
                    RowOrder::Rope(head) if axis == 0 => {
                        index / head * head + index % 2 * (head / 2) + index % head / 2
                    }
                    _ => index,
                };
        }
        Ok(self.sample.read(at..at + 1)?[0])
    }

    pub fn head(&self) -> Result<Vec<f32>> {
        (0..HEAD.min(self.values())).map(|position| self.value(position)).collect()
    }

    /// Whether `other` has the view's shape, and its values wherever they are probed.
    pub fn agrees_with(&self, other: &Sample) -> Result<bool> {
        let count = self.values();
        if self.shape != other.shape() || count == 0 {
            return Ok(self.shape == other.shape());
        }
        // Under a rope permute, the second row tells the size of a head.
        let row = count / self.shape.first().unwrap_or(&1);
        let fixed = [row, count - 1, 0, row + 1, 2 * row, 3 * row].map(|position| position.min(count - 1));
        // Multiples of the golden ratio spread evenly over any length.
        let spread = (1..=PROBES).map(|probe| {
            ((u128::from(probe.wrapping_mul(0x9e37_79b9_7f4a_7c15)) * count as u128) >> 64) as usize
        });
        for position in fixed.into_iter().chain(spread) {
            let ours = self.value(position)?;
            let theirs = other.read(position..position + 1)?[0];
            if !self.sample.has_cast(ours, theirs) && !other.has_cast(theirs, ours) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
