//! Floats as lazy blocks.

use std::ops::Range;

use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{Dtype, Prepared, Result, Spec, Tensor, Transform, Units, clipped};
use ckptforge_formats::imatrix::Means;
use ckptforge_formats::split_at_spans;

use super::error::MixError;
use super::rule::Encoding;

/// A longer row is encoded in pieces, unless there is importance, for which some types need the whole row.
const LONGEST_ROW: usize = 1 << 16;

/// The blocks of the tensor `name`, whose `values` are of the type `float` and in rows that fit `encoding`.
pub(super) fn encode(
    name: &str,
    values: &Tensor,
    float: Float,
    encoding: Encoding,
    importance: Option<Means>,
) -> Tensor {
    let kind = encoding.kind;
    let mut shape = values.spec.shape.clone();
    let width = shape.pop().unwrap_or_default();
    let unit = if width > LONGEST_ROW && importance.is_none() { kind.block_values } else { width };
    let rows_per_matrix = shape.last().map_or(1, |rows| *rows as u64);
    let bytes_of = |values: usize| values / kind.block_values * kind.block_bytes;
    shape.push(bytes_of(width));

    let units = Units { count: values.spec.values() / unit as u64, cost: (unit * float.size()) as u64 };
    let unit_bytes = bytes_of(unit);
    let encode =
        Encode { name: clipped(name), float, encoding, unit, unit_bytes, rows_per_matrix, importance };
    let output = (Spec::new(Dtype::U8, shape), unit_bytes as u64);
    let [blocks] = Tensor::computed(encode, [values.clone()], units, [output]);
    blocks
}

struct Encode {
    name: String,
    float: Float,
    encoding: Encoding,
    /// The values in a unit, which is a row or a block.
    unit: usize,
    unit_bytes: usize,
    rows_per_matrix: u64,
    importance: Option<Means>,
}

impl Transform for Encode {
    fn run(&self, inputs: &[Prepared], units: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let values = inputs[0].read_values(units.start * self.unit as u64..units.end * self.unit as u64)?;
        let Some(importance) = &self.importance else { return self.encode(&values, None, outputs[0]) };
        let row_bytes = self.unit * self.float.size();
        for (matrix, rows) in split_at_spans(units, self.rows_per_matrix) {
            let values = &values[rows.start * row_bytes..rows.end * row_bytes];
            let blocks = &mut outputs[0][rows.start * self.unit_bytes..rows.end * self.unit_bytes];
            self.encode(values, Some(&importance.of_matrix(matrix)?), blocks)?;
        }
        Ok(())
    }
}

impl Encode {
    fn encode(&self, values: &[u8], importance: Option<&[f32]>, blocks: &mut [u8]) -> Result<()> {
        let Encoding { kind, codec } = self.encoding;
        let done = codec.encode(Isa::current(), (self.float, values), self.unit, importance, blocks);
        done.map_err(|why| MixError::Unencodable { name: self.name.clone(), kind: kind.name, why }.into())
    }
}
