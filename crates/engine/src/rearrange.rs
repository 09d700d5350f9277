//! Tensors that are other tensors' bytes in another order. All are lazy, and hold no data.
//!
//! Every dtype here has whole bytes, and every range lies within its tensor.

mod transpose;

use std::ops::Range;

pub(crate) use self::transpose::{TILE_BLOCKS, Tile};
pub use self::transpose::{transpose, transpose_each};
use crate::blocks::Units;
use crate::error::Result;
use crate::spec::Spec;
use crate::tensor::{Access, Prepared, Tensor, Transform};

/// A unit larger than this becomes a list of slices, so that it is not copied through a buffer.
const MAX_UNIT_BYTES: u64 = 4 << 20;

pub(crate) fn element_bytes(spec: &Spec) -> u64 {
    spec.dtype.bitsize() as u64 / 8
}

/// The bytes under one index of `axis`.
fn stride(spec: &Spec, axis: usize) -> u64 {
    spec.shape[axis + 1..].iter().map(|size| *size as u64).product::<u64>() * element_bytes(spec)
}

fn with_size(spec: &Spec, axis: usize, size: usize) -> Spec {
    let mut spec = spec.clone();
    spec.shape[axis] = size;
    spec
}

/// An input of [`gather`], which is cut into units of `unit_bytes`.
struct Source {
    tensor: Tensor,
    unit_bytes: u64,
}

impl Source {
    /// Makes a unit of the bytes that span `axis` once.
    fn along(tensor: &Tensor, axis: usize) -> Source {
        let unit_bytes = tensor.spec.shape[axis] as u64 * stride(&tensor.spec, axis);
        Source { tensor: tensor.clone(), unit_bytes }
    }
}

/// A range of bytes within one unit of the source with the given number.
struct Run {
    source: usize,
    bytes: Range<u64>,
}

pub fn slice(tensor: &Tensor, axis: usize, range: Range<usize>) -> Tensor {
    let step = stride(&tensor.spec, axis);
    let run = Run { source: 0, bytes: range.start as u64 * step..range.end as u64 * step };
    gather(with_size(&tensor.spec, axis, range.len()), vec![Source::along(tensor, axis)], vec![run])
}

/// `tensors` must have one dtype, and the same shape on every axis but `axis`.
pub fn concatenate(tensors: &[&Tensor], axis: usize) -> Tensor {
    let spec = with_size(&tensors[0].spec, axis, tensors.iter().map(|tensor| tensor.spec.shape[axis]).sum());
    let sources: Vec<Source> = tensors.iter().map(|tensor| Source::along(tensor, axis)).collect();
    let whole_unit = |source: usize| Run { source, bytes: 0..sources[source].unit_bytes };
    let runs = (0..sources.len()).map(whole_unit).collect();
    gather(spec, sources, runs)
}

/// Within each run of `order.len()` rows, row `i` becomes what row `order[i]` was.
pub fn permute_rows(tensor: &Tensor, order: &[usize]) -> Tensor {
    let row = stride(&tensor.spec, 0);
    let runs =
        order.iter().map(|from| Run { source: 0, bytes: *from as u64 * row..(*from as u64 + 1) * row });
    let source = Source { tensor: tensor.clone(), unit_bytes: order.len() as u64 * row };
    gather(tensor.spec.clone(), vec![source], runs.collect())
}

/// Builds a tensor unit by unit. All sources have the same number of units, and unit `i` of the result
/// is the `runs` from unit `i` of the sources, end to end.
fn gather(spec: Spec, sources: Vec<Source>, runs: Vec<Run>) -> Tensor {
    let unit_bytes: u64 = runs.iter().map(|run| run.bytes.end - run.bytes.start).sum();
    let units = Units {
        count: spec.bytes().checked_div(unit_bytes).unwrap_or(0),
        cost: sources.iter().map(|source| source.unit_bytes).sum(),
    };
    if units.count > 1 && units.cost <= MAX_UNIT_BYTES {
        let unit_sizes = sources.iter().map(|source| source.unit_bytes).collect();
        let inputs = sources.into_iter().map(|source| source.tensor);
        let [tensor] = Tensor::computed(Gather { unit_sizes, runs }, inputs, units, [(spec, unit_bytes)]);
        return tensor;
    }
    let piece = |unit: u64, run: &Run| {
        let source = &sources[run.source];
        let start = unit * source.unit_bytes;
        source.tensor.bytes(start + run.bytes.start..start + run.bytes.end)
    };
    Tensor::joined(spec, (0..units.count).flat_map(|unit| runs.iter().map(move |run| piece(unit, run))))
}

struct Gather {
    /// The bytes in one unit of each input.
    unit_sizes: Vec<u64>,
    runs: Vec<Run>,
}

impl Transform for Gather {
    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let read = |(input, bytes): (&Prepared, &u64)| input.read(units.start * bytes..units.end * bytes);
        let read = inputs.iter().zip(&self.unit_sizes).map(read).collect::<Result<Vec<_>>>()?;
        let mut at = 0;
        for unit in 0..units.end - units.start {
            for run in &self.runs {
                let unit_start = (unit * self.unit_sizes[run.source]) as usize;
                let bytes = &read[run.source][unit_start..][run.bytes.start as usize..run.bytes.end as usize];
                outputs[0][at..at + bytes.len()].copy_from_slice(bytes);
                at += bytes.len();
            }
        }
        Ok(())
    }
}

/// A tensor of `spec` that `change` makes from `tensor`, unit by unit. A unit has `from` bytes there and `to` bytes
/// here, and the last may have fewer. `change` gets any number of units, and fills all of its output.
pub fn by_units(
    tensor: &Tensor,
    spec: Spec,
    [from, to]: [u64; 2],
    change: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static,
) -> Tensor {
    let units = Units { count: spec.bytes().div_ceil(to), cost: from.max(to) };
    let [changed] = Tensor::computed(ByUnits { from, change }, [tensor.clone()], units, [(spec, to)]);
    changed
}

struct ByUnits<F> {
    from: u64,
    change: F,
}

impl<F: Fn(&[u8], &mut [u8]) + Send + Sync> Transform for ByUnits<F> {
    fn access(&self) -> Access {
        Access::InOrder
    }

    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let end = inputs[0].spec().bytes().min(units.end * self.from);
        (self.change)(&inputs[0].read(units.start * self.from..end)?, outputs[0]);
        Ok(())
    }
}

/// Applies `change` to each matrix in the last two axes of `tensor`. It must give them all one dtype and shape.
pub fn each_matrix(tensor: &Tensor, change: impl Fn(&Tensor) -> Tensor) -> Tensor {
    let (stack, sides) = tensor.spec.shape.split_last_chunk::<2>().expect("a matrix, or a stack of them");
    if stack.is_empty() {
        return change(tensor);
    }
    let matrix = Spec::new(tensor.spec.dtype, *sides);
    let bytes = matrix.bytes();
    let changed =
        |index: u64| change(&tensor.bytes(index * bytes..(index + 1) * bytes).viewed_as(matrix.clone()));
    // An empty stack has no matrix to tell the result's shape, so one with no bytes stands in.
    let spec = change(&Tensor::inline(matrix.clone(), [])).spec;
    let count = stack.iter().product::<usize>() as u64;
    Tensor::joined(Spec::new(spec.dtype, [stack, &spec.shape].concat()), (0..count).map(changed))
}
