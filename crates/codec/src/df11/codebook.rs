//! The Huffman codes of one group, and the `luts` tensor that stores them.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use super::{FIRST_POINTER, Histogram, MAX_CODE_BITS, MAX_LUT_ROWS};

/// Why a group cannot be stored in a form that the official kernel decodes correctly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("it holds NaN, infinity or a value of 2^113 or more, for which DF11 has no code")]
    HugeExponent,
    #[error("its exponents would take more than the 2 GiB that the DF11 kernel can address")]
    TooLong,
    #[error("its exponents are too evenly spread to compress")]
    Incompressible,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Code {
    pub bits: u64,
    pub len: u32,
}

/// The Huffman code of each exponent. The codes are not canonical, so their lengths alone do not determine
/// them.
#[derive(Clone, Debug)]
pub struct Codebook {
    pub(super) codes: [Code; 256],
    /// The code of the end mark. It is a leaf of the tree, but is written only to pad the last byte.
    pub(super) end: Code,
}

impl Codebook {
    /// Builds the codes that dfloat11 builds for these exponent counts.
    pub fn reference(counts: &[u64; 256]) -> Result<Codebook, Unfit> {
        if counts[usize::from(FIRST_POINTER)..].iter().any(|count| *count > 0) {
            return Err(Unfit::HugeExponent);
        }
        // If the tree is too deep, the counts of more and more of the rarest exponents are set to 1 until
        // it fits.
        let mut rarest: Vec<usize> = (0..256).filter(|exponent| counts[*exponent] > 0).collect();
        rarest.sort_by_key(|exponent| counts[*exponent]);
        let flattened = (2..=rarest.len()).map(|flat| {
            let mut counts = *counts;
            rarest[..flat].iter().for_each(|exponent| counts[*exponent] = 1);
            counts
        });
        let mut books = [*counts].into_iter().chain(flattened).map(|counts| Codebook::huffman(&counts));
        books.find(Codebook::is_shallow).ok_or(Unfit::Incompressible)
    }

    /// Builds codes of at least two bits whose table has no more rows than the kernel can point to. This is
    /// for counts that [`Codebook::reference`] accepts, but whose codes the kernel would misread.
    pub fn repaired(counts: &[u64; 256]) -> Result<Codebook, Unfit> {
        let top = counts.iter().copied().max().unwrap_or(1);
        for floor in (0..48).map(|doublings| 1 << doublings) {
            let mut counts = counts.map(|count| if count == 0 { 0 } else { count.max(floor) });
            let mut unused: Vec<usize> =
                (0..usize::from(FIRST_POINTER)).rev().filter(|exponent| counts[*exponent] == 0).collect();
            let mut book = Codebook::huffman(&counts);
            while let (1, Some(decoy)) = (book.shortest(), unused.pop()) {
                counts[decoy] = top.max(floor);
                book = Codebook::huffman(&counts);
            }
            if book.shortest() > 1 && book.is_shallow() && book.fits_luts() {
                return Ok(book);
            }
        }
        Err(Unfit::Incompressible)
    }

    /// Builds the tree by joining the two smallest nodes, ordered by (weight, tag). The smaller takes bit 0
    /// and gives its tag to the parent.
    fn huffman(counts: &[u64; 256]) -> Codebook {
        // Tag 0 is the end mark, and tag e + 1 is exponent e.
        let mut codes = [Code::default(); 257];
        let weights = [1].iter().chain(counts).enumerate().filter(|(_, weight)| **weight > 0);
        let mut nodes: BinaryHeap<_> =
            weights.map(|(tag, weight)| Reverse((*weight, tag, vec![tag]))).collect();
        while let (Some(Reverse(zero)), Some(Reverse(one))) = (nodes.pop(), nodes.pop()) {
            let (weight, tag, mut leaves) = zero;
            for leaf in &one.2 {
                codes[*leaf].bits |= 1u64.unbounded_shl(codes[*leaf].len);
            }
            leaves.extend(one.2);
            leaves.iter().for_each(|leaf| codes[*leaf].len += 1);
            nodes.push(Reverse((weight + one.0, tag, leaves)));
        }
        Codebook { codes: std::array::from_fn(|exponent| codes[exponent + 1]), end: codes[0] }
    }

    fn used(&self) -> impl Iterator<Item = (u8, Code)> {
        (0..=u8::MAX).zip(self.codes).filter(|(_, code)| code.len > 0)
    }

    fn is_shallow(&self) -> bool {
        self.end.len <= MAX_CODE_BITS && self.codes.iter().all(|code| code.len <= MAX_CODE_BITS)
    }

    /// Returns the table that the CUDA encoder reads: `[bits, length]` for each exponent, and then for the
    /// end mark.
    pub fn table(&self) -> Vec<[u32; 2]> {
        self.codes.iter().chain([&self.end]).map(|code| [code.bits as u32, code.len]).collect()
    }

    /// Returns the length of the shortest code in bits.
    pub fn shortest(&self) -> u32 {
        self.used().map(|(_, code)| code.len).min().unwrap_or(0)
    }

    /// Whether the kernel can point to every row of the table.
    pub fn fits_luts(&self) -> bool {
        self.row_prefixes().len() < MAX_LUT_ROWS
    }

    /// Returns the number of stream bits that values with these counts take.
    pub fn bits(&self, counts: &Histogram) -> u64 {
        let bits = |(exponent, count): &(u8, u32)| {
            u64::from(*count) * u64::from(self.codes[usize::from(*exponent)].len)
        };
        counts.iter().map(bits).sum()
    }

    /// Returns the (length, bits) of every proper prefix of a code that is a whole number of bytes. Each
    /// has a row in `luts`, in this order.
    fn row_prefixes(&self) -> Vec<(u32, u64)> {
        let prefixes = self.used().flat_map(|(_, code)| {
            (0..code.len).step_by(8).map(move |len| (len, code.bits >> (code.len - len)))
        });
        prefixes.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Builds the `luts` tensor: rows of 256 cells, with the code lengths in the last row.
    /// [`Codebook::fits_luts`] must hold.
    pub fn luts(&self) -> Vec<u8> {
        let prefixes = self.row_prefixes();
        let row_of = |prefix: (u32, u64)| prefixes.partition_point(|other| *other < prefix);
        let mut cells = vec![None; prefixes.len() * 256];
        for (row, (len, bits)) in prefixes.iter().copied().enumerate().skip(1) {
            cells[row_of((len - 8, bits >> 8)) * 256 + (bits & 255) as usize] = Some((256 - row) as u8);
        }
        for (exponent, code) in self.used() {
            let own_bits = (code.len - 1) % 8 + 1;
            let row = row_of((code.len - own_bits, code.bits >> own_bits));
            let first = row * 256 + ((code.bits << (8 - own_bits)) & 255) as usize;
            cells[first..][..1 << (8 - own_bits)].fill(Some(exponent));
        }
        // As in dfloat11, the end mark's cells repeat the cell before them. If there is none, or if it is a
        // pointer that could make the kernel loop forever, they take the end mark's sibling.
        let sibling = cells.iter().skip_while(|cell| cell.is_some()).find_map(|cell| *cell).unwrap_or(0);
        let repeat = |before: &mut u8, cell: &Option<u8>| {
            *before = cell.unwrap_or(*before);
            Some(*before)
        };
        let mut luts: Vec<u8> = cells.iter().scan(sibling, repeat).collect();
        if can_circle(&luts) {
            luts = cells.iter().map(|cell| cell.unwrap_or(sibling)).collect();
        }
        luts.extend(self.codes.iter().map(|code| code.len as u8));
        luts
    }
}

/// Whether some input reaches a pointer in the kernel's fourth and last lookup. The kernel would read the
/// pointer as an exponent whose code has length 0, and never advance.
fn can_circle(rows: &[u8]) -> bool {
    let mut reached = BTreeSet::from([0]);
    for _ in 0..MAX_CODE_BITS / 8 {
        let cells = reached.iter().flat_map(|row| &rows[row * 256..][..256]);
        reached = cells.filter(|cell| **cell >= FIRST_POINTER).map(|cell| 256 - usize::from(*cell)).collect();
    }
    !reached.is_empty()
}
