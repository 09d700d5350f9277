//! The arithmetic of a quantised weight, apart from the names of its tensors.

/// What a weight's codes are, and which of them share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scheme {
    pub element: Element,
    pub granularity: Granularity,
}

/// How one value is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    /// One byte, whose dtype says whether it is FP8 or an integer.
    Byte,
    /// E2M1.
    Fp4,
    /// E2M1 of a stack's matrices transposed, with each group of 32 on an axis of its own.
    Fp4Transposed,
    Nf3,
    /// An unsigned integer. Several rows share each byte, so the codes' shape is not the weight's.
    Unsigned {
        bits: u32,
    },
    /// An integer of at most eight bits, packed as its convention has it. An asymmetric one has zero points.
    Integer {
        bits: u32,
        is_symmetric: bool,
    },
    /// Four bits that index a table of levels.
    Level,
}

/// Which values share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Granularity {
    /// All of a matrix. In a stack, each matrix may have its own.
    Tensor,
    Row,
    /// So many neighbours in a row.
    Group(usize),
    /// So many neighbours in a column of a stack. The scales are [expert, column, group].
    ColumnGroup(usize),
    /// A rectangle of so many rows and columns. Those at the edges may be cut short.
    Block([usize; 2]),
    /// Scales of any shape.
    Any,
}

/// How values map to stored elements. FP4 has 2 values per byte, and NF3 has 8 values per 3 bytes.
#[derive(Clone, Copy)]
pub struct Packing {
    pub values: usize,
    pub elements: usize,
}

impl Scheme {
    pub const fn new(element: Element, granularity: Granularity) -> Scheme {
        Scheme { element, granularity }
    }
}

impl Element {
    pub fn packing(self) -> Packing {
        match self {
            Element::Fp4 => Packing { values: 2, elements: 1 },
            Element::Nf3 => Packing { values: 8, elements: 3 },
            _ => Packing { values: 1, elements: 1 },
        }
    }

    /// Whether each row of codes stores one row of the weight, so that the weight can be cut and joined.
    pub fn keeps_rows(self) -> bool {
        matches!(self, Element::Byte | Element::Fp4 | Element::Nf3)
    }

    /// The shape of the weight whose codes have the shape `stored`.
    pub(crate) fn weight_shape(self, stored: &[usize]) -> Option<Vec<usize>> {
        if self == Element::Fp4Transposed {
            let &[experts, columns, groups, 16] = stored else { return None };
            return Some(vec![experts, groups.checked_mul(32)?, columns]);
        }
        let Packing { values, elements } = self.packing();
        let (width, rest) = stored.split_last()?;
        if !width.is_multiple_of(elements) {
            return None;
        }
        Some([rest, &[(width / elements).checked_mul(values)?]].concat())
    }
}

impl Granularity {
    /// The block that loaders assume where a config states none.
    pub const DEFAULT_BLOCK: [usize; 2] = [128, 128];

    pub fn block(self) -> Option<[usize; 2]> {
        match self {
            Granularity::Block(size) => Some(size),
            _ => None,
        }
    }

    /// Whether a weight of this shape can have `scales` of that one. Blocks of any size pass, since
    /// only a config tells their size.
    pub(crate) fn admits(self, weight: &[usize], scales: &[usize]) -> bool {
        let pairs = || weight.iter().zip(scales);
        let same_rank = weight.len() == scales.len();
        let is_single = scales.iter().all(|size| *size == 1);
        match self {
            Granularity::Tensor => is_single || is_one_for_each_matrix(weight, scales),
            Granularity::Row => {
                let kept = pairs().take_while(|(weight, scales)| weight == scales).count();
                let keeps_rows = kept > usize::from(weight.len() == 3);
                (weight[0] == 1 && is_single) || (keeps_rows && scales[kept..].iter().all(|size| *size == 1))
            }
            Granularity::Group(size) => {
                let last = weight.len() - 1;
                same_rank
                    && weight[..last] == scales[..last]
                    && Some(weight[last]) == scales[last].checked_mul(size)
            }
            Granularity::ColumnGroup(size) => {
                matches!(weight, &[experts, rows, columns] if scales == [experts, columns, rows / size])
            }
            Granularity::Block(_) => {
                same_rank && weight.len() >= 2 && pairs().all(|(weight, scales)| scales <= weight)
            }
            Granularity::Any => true,
        }
    }
}

/// Whether `scales` has exactly one entry for each `block` of each matrix in `weight`.
pub(crate) fn is_grid_of(block: [usize; 2], weight: &[usize], scales: &[usize]) -> bool {
    let Some((stack, &[rows, width])) = weight.split_last_chunk() else { return false };
    scales.split_last_chunk() == Some((stack, &[rows.div_ceil(block[0]), width.div_ceil(block[1])]))
}

/// Whether `weight` is a stack, and `scales` has one value for each of its matrices.
pub fn is_one_for_each_matrix(weight: &[usize], scales: &[usize]) -> bool {
    matches!((weight, scales), ([count, _, _], [first, rest @ ..]) if first == count && rest.iter().all(|size| *size == 1))
}
