//! Tensors that are other tensors' bytes in another order. All are lazy, and hold no data.
//!
//! Every dtype here has whole bytes, and every range lies within its tensor.

use std::ops::Range;

use crate::blocks::Units;
use crate::error::Result;
use crate::spec::Spec;
use crate::tensor::{Prepared, Tensor, Transform};

/// A unit larger than this becomes a list of slices, so that it is not copied through a buffer.
const MAX_UNIT_BYTES: u64 = 4 << 20;

fn element_bytes(spec: &Spec) -> u64 {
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

/// `tensor` must be a matrix.
pub fn transpose(tensor: &Tensor) -> Tensor {
    let spec = Spec::new(tensor.spec.dtype, [tensor.spec.shape[1], tensor.spec.shape[0]]);
    let size = element_bytes(&spec);
    let [transposed] = Tensor::computed(
        Transpose,
        [tensor.clone()],
        Units { count: spec.values(), cost: size },
        [(spec, size)],
    );
    transposed
}

/// Transposes each matrix of a 3-D tensor.
pub fn transpose_each(stack: &Tensor) -> Tensor {
    let &[count, rows, columns] = &stack.spec.shape[..] else { unreachable!("a stack has three axes") };
    let matrix = Spec::new(stack.spec.dtype, [rows, columns]);
    let bytes = matrix.bytes();
    let transposed =
        |index: u64| transpose(&stack.bytes(index * bytes..(index + 1) * bytes).viewed_as(matrix.clone()));
    Tensor::joined(Spec::new(stack.spec.dtype, [count, columns, rows]), (0..count as u64).map(transposed))
}

struct Transpose;

impl Transpose {
    /// Transposes the rectangle of `source` at `rows` and `columns` into `out`.
    fn copy_rectangle(
        source: &Prepared,
        rows: Range<u64>,
        columns: Range<u64>,
        out: &mut [u8],
    ) -> Result<()> {
        /// Up to this size, reading through the gap between two rows costs less than another read.
        const SKIP_BYTES: u64 = 4096;
        let size = element_bytes(source.spec());
        let stride = stride(source.spec(), 0);
        let height = (rows.end - rows.start) as usize;
        let width = (columns.end - columns.start) * size;
        let together = if stride - width <= SKIP_BYTES { ((256 << 10) / stride).max(1) } else { 1 };
        for first in rows.clone().step_by(together as usize) {
            let last = rows.end.min(first + together) - 1;
            let read =
                source.read(first * stride + columns.start * size..last * stride + columns.end * size)?;
            for (row, bytes) in ((first - rows.start) as usize..).zip(read.chunks(stride as usize)) {
                let targets = out.chunks_exact_mut(size as usize).skip(row).step_by(height);
                let values = bytes[..width as usize].chunks_exact(size as usize);
                for (target, value) in targets.zip(values) {
                    target.copy_from_slice(value);
                }
            }
        }
        Ok(())
    }
}

impl Transform for Transpose {
    /// A block takes a little of every row of the source, so larger blocks mean far fewer reads.
    fn block_factor(&self) -> u64 {
        32
    }

    fn run(&self, inputs: &[Prepared], values: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let source = &inputs[0];
        let height = source.spec().shape[0] as u64;
        let size = element_bytes(source.spec());
        let mut at = values.start;
        while at < values.end {
            // Copy whole rows of the result where possible. A block may start or end inside a row.
            let column = at / height;
            let row = at % height;
            let left = values.end - at;
            let (rows, columns) = if row == 0 && left >= height {
                (0..height, left / height)
            } else {
                (row..height.min(row + left), 1)
            };
            let count = (rows.end - rows.start) * columns;
            Transpose::copy_rectangle(
                source,
                rows,
                column..column + columns,
                &mut outputs[0][((at - values.start) * size) as usize..][..(count * size) as usize],
            )?;
            at += count;
        }
        Ok(())
    }
}
