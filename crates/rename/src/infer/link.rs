//! A finding: one tensor on one side holds the values of one or more on the other.

use super::sample::Sample;
use super::view::RowOrder;

/// How the whole is made of its parts, in the terms of a key map's cell.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arrangement {
    pub order: RowOrder,
    /// The axis on which several parts are joined.
    pub axis: usize,
    /// Whether they take turns on it, row by row.
    pub is_interleaved: bool,
    pub is_transposed: bool,
    pub is_reshaped: bool,
    pub stacking: Stacking,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stacking {
    #[default]
    Neither,
    /// The whole is a stack, and each member has parts of its own.
    Whole,
    /// The whole and its one part are both stacks.
    Both,
}

pub struct Link {
    pub whole: usize,
    /// The parts of each member of a stack. Anything else has one member.
    pub members: Vec<Vec<usize>>,
    pub arrangement: Arrangement,
}

impl Link {
    pub fn plain(whole: usize, part: usize) -> Link {
        Link { whole, members: vec![vec![part]], arrangement: Arrangement::default() }
    }

    pub fn ids(&self) -> impl Iterator<Item = usize> {
        [self.whole].into_iter().chain(self.members.iter().flatten().copied())
    }

    /// The link's tensors in A, and those in B.
    pub fn by_side(&self, samples: &[Sample]) -> [Vec<usize>; 2] {
        [0, 1].map(|side| self.ids().filter(|id| samples[*id].side == side).collect())
    }
}
