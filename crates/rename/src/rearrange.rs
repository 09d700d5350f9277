//! Tensors that are other tensors' bytes in another order. All are lazy, and hold no data.
//!
//! Every dtype here has whole bytes, and every range lies within its tensor.

use std::ops::Range;

use ckptforge_engine::{Result, Spec, Tensor, Transform, Units};

/// Longer runs are described one by one rather than copied through a buffer.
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

pub fn slice(tensor: &Tensor, axis: usize, range: Range<usize>) -> Tensor {
    let step = stride(&tensor.spec, axis);
    let run = (0, range.start as u64 * step..range.end as u64 * step);
    gather(
        with_size(&tensor.spec, axis, range.len()),
        vec![(tensor.clone(), tensor.spec.shape[axis] as u64 * step)],
        vec![run],
    )
}

/// `parts` must agree in dtype, and in shape but for `axis`.
pub fn concatenate(parts: &[&Tensor], axis: usize) -> Tensor {
    let spec = with_size(&parts[0].spec, axis, parts.iter().map(|part| part.spec.shape[axis]).sum());
    let sources: Vec<(Tensor, u64)> = parts
        .iter()
        .map(|part| ((*part).clone(), part.spec.shape[axis] as u64 * stride(&part.spec, axis)))
        .collect();
    let runs = sources.iter().enumerate().map(|(source, (_, bytes))| (source, 0..*bytes)).collect();
    gather(spec, sources, runs)
}

/// Within each run of `order.len()` rows, row `i` becomes what row `order[i]` was.
pub fn permute_rows(tensor: &Tensor, order: &[usize]) -> Tensor {
    let row = stride(&tensor.spec, 0);
    let runs = order.iter().map(|from| (0, *from as u64 * row..(*from as u64 + 1) * row)).collect();
    gather(tensor.spec.clone(), vec![(tensor.clone(), order.len() as u64 * row)], runs)
}

/// Each source is cut into equally many units of its own size. A unit of the result is `runs` of
/// the sources' units, end to end.
fn gather(spec: Spec, sources: Vec<(Tensor, u64)>, runs: Vec<(usize, Range<u64>)>) -> Tensor {
    let unit_bytes: u64 = runs.iter().map(|(_, run)| run.end - run.start).sum();
    let units = Units {
        count: spec.bytes().checked_div(unit_bytes).unwrap_or(0),
        cost: sources.iter().map(|(_, bytes)| bytes).sum(),
    };
    if units.count > 1 && units.cost <= MAX_UNIT_BYTES {
        let [tensor] = Tensor::computed(Gather { sources, runs }, units, [(spec, unit_bytes)]);
        return tensor;
    }
    let part = |unit: u64, (source, run): &(usize, Range<u64>)| {
        let (tensor, bytes) = &sources[*source];
        tensor.bytes(unit * bytes + run.start..unit * bytes + run.end)
    };
    Tensor::joined(spec, (0..units.count).flat_map(|unit| runs.iter().map(move |run| part(unit, run))))
}

struct Gather {
    sources: Vec<(Tensor, u64)>,
    runs: Vec<(usize, Range<u64>)>,
}

impl Transform for Gather {
    fn inputs(&self) -> Vec<&Tensor> {
        self.sources.iter().map(|(tensor, _)| tensor).collect()
    }

    fn run(&self, units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let read = self
            .sources
            .iter()
            .map(|(tensor, bytes)| tensor.read(units.start * bytes..units.end * bytes))
            .collect::<Result<Vec<_>>>()?;
        let mut at = 0;
        for unit in 0..units.end - units.start {
            for (source, run) in &self.runs {
                let bytes = &read[*source][(unit * self.sources[*source].1) as usize..]
                    [run.start as usize..run.end as usize];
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
        Transpose(tensor.clone()),
        Units { count: spec.values(), cost: size },
        [(spec, size)],
    );
    transposed
}

struct Transpose(Tensor);

impl Transpose {
    /// Writes the source's `columns` over its `rows`, as rows of `out`.
    fn copy_rectangle(&self, rows: Range<u64>, columns: Range<u64>, out: &mut [u8]) -> Result<()> {
        /// A gap that costs less to read through than to skip with another call.
        const SKIP_BYTES: u64 = 4096;
        let (size, stride) = (element_bytes(&self.0.spec), stride(&self.0.spec, 0));
        let (height, width) = ((rows.end - rows.start) as usize, (columns.end - columns.start) * size);
        let together = if stride - width <= SKIP_BYTES { ((256 << 10) / stride).max(1) } else { 1 };
        for first in rows.clone().step_by(together as usize) {
            let last = rows.end.min(first + together) - 1;
            let read =
                self.0.read(first * stride + columns.start * size..last * stride + columns.end * size)?;
            for (row, bytes) in ((first - rows.start) as usize..).zip(read.chunks(stride as usize)) {
                let targets = out.chunks_exact_mut(size as usize).skip(row).step_by(height);
                targets
                    .zip(bytes[..width as usize].chunks_exact(size as usize))
                    .for_each(|(target, value)| target.copy_from_slice(value));
            }
        }
        Ok(())
    }
}

impl Transform for Transpose {
    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.0]
    }

    /// A block takes a little of every row of the source, so larger blocks mean far fewer reads.
    fn block_factor(&self) -> u64 {
        32
    }

    fn run(&self, values: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let (height, size) = (self.0.spec.shape[0] as u64, element_bytes(&self.0.spec));
        let mut at = values.start;
        while at < values.end {
            // Whole rows of the result where there are any, and else a part of one.
            let (column, row, left) = (at / height, at % height, values.end - at);
            let (rows, columns) = if row == 0 && left >= height {
                (0..height, left / height)
            } else {
                (row..height.min(row + left), 1)
            };
            let count = (rows.end - rows.start) * columns;
            self.copy_rectangle(
                rows,
                column..column + columns,
                &mut outputs[0][((at - values.start) * size) as usize..][..(count * size) as usize],
            )?;
            at += count;
        }
        Ok(())
    }
}
