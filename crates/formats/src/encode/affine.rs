//! quanto's `qint4` and `qint2`.
//!
//! The weight is seen as rows of one group each. Those are cut into two or four slabs, and each
//! stored row holds one row of every slab.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::affine::{GroupScale, Slab};
use ckptforge_codec::ruin::RuinCheck;

use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{Dtype, Prepared, Result, Spec, Tensor, Transform, Units};

use super::source::{Source, Unencoded, read_units};

const MAX_SLABS: usize = 4;

/// A row that divides into no groups is held in memory whole.
const MAX_UNGROUPED_WIDTH: usize = ckptforge_engine::limits::ROW_VALUES.most as usize;

/// The group sizes that quanto tries, in turn.
pub const GROUP_SIZES: [usize; 4] = [128, 96, 64, 32];

/// How quanto groups a row of `width` values. It is not stored: the loader works it out again.
pub fn group_size(width: usize) -> Option<usize> {
    GROUP_SIZES.into_iter().find(|group| width > 128 && width.is_multiple_of(*group))
}

fn width_of(spec: &Spec) -> usize {
    spec.shape[1..].iter().product()
}

/// Whether quanto hands the weight to PyTorch's int4 kernel, which has ways of its own.
fn is_tinygemm(spec: &Spec, bits: u32) -> bool {
    bits == 4 && spec.dtype == Dtype::BF16 && spec.shape.len() == 2 && group_size(width_of(spec)) == Some(128)
}

pub(super) fn objection(spec: &Spec, bits: u32) -> Option<&'static str> {
    match (spec.shape[0], group_size(width_of(spec))) {
        (rows, _) if is_tinygemm(spec, bits) && rows % 16 != 0 => {
            Some("quanto cannot load qint4 in BF16 unless the rows are a multiple of 16")
        }
        (1, None) if spec.shape.len() > 2 => Some(
            "qint4 and qint2 need a convolution with one output channel to have a multiple of 32 values, and more than 128",
        ),
        (_, None) if width_of(spec) > MAX_UNGROUPED_WIDTH => {
            Some("its rows divide into no groups, and are too long to take whole")
        }
        _ => None,
    }
}

/// Returns the codes, the scales and the shifts.
pub(super) fn encode(weight: Unencoded, bits: u32) -> Vec<Tensor> {
    let Unencoded { source, tensor } = weight;
    let spec = tensor.spec.clone();
    let width = width_of(&spec);
    let per_byte = 8 / bits as usize;
    let (group, code_shape, scale_shape) = match (spec.shape[0], group_size(width)) {
        (rows, Some(group)) => {
            (group, vec![(rows * width / group).div_ceil(per_byte), group], vec![rows * width / group, 1])
        }
        // quanto takes a lone row by its columns, so each value is its own group.
        (1, None) => (1, spec.shape.clone(), spec.shape.clone()),
        (rows, None) => (
            width,
            [&[rows.div_ceil(per_byte)], &spec.shape[1..]].concat(),
            [&[rows], &vec![1; spec.shape.len() - 1][..]].concat(),
        ),
    };
    let codes = Spec::new(Dtype::U8, code_shape);
    let scales = Spec::new(spec.dtype, scale_shape);
    let stored_rows = codes.values() / group as u64;
    let size = source.float.size() as u64;

    // The codes, and then the scales and the shifts of each slab, which may be short or empty.
    let outputs: [(Spec, u64); 1 + 2 * MAX_SLABS] =
        std::array::from_fn(|output| match output.checked_sub(1) {
            None => (codes.clone(), group as u64),
            Some(at) => (
                Spec::new(
                    spec.dtype,
                    [scales.values().saturating_sub(at as u64 / 2 * stored_rows).min(stored_rows) as usize],
                ),
                size,
            ),
        });
    let units = Units { count: stored_rows, cost: (group * per_byte) as u64 * size };
    let slabs = Slabs { is_tinygemm: is_tinygemm(&spec, bits), source, bits, group, stored_rows };
    let [codes, rest @ ..] = Tensor::computed(slabs, [tensor], units, outputs);
    let [scales, shifts] =
        [0, 1].map(|side| Tensor::joined(scales.clone(), rest.iter().skip(side).step_by(2).cloned()));
    vec![codes, scales, shifts]
}

struct Slabs {
    source: Source,
    bits: u32,
    group: usize,
    stored_rows: u64,
    is_tinygemm: bool,
}

impl Transform for Slabs {
    fn weight_name(&self) -> Option<&Arc<str>> {
        Some(&self.source.name)
    }

    fn run(&self, inputs: &[Prepared], rows: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let source = &self.source;
        let [codes, rest @ ..] = outputs else { unreachable!("codes come first") };
        codes.fill(0);
        for (index, [scales, shifts]) in
            (0..).zip(rest.as_chunks_mut().0).filter(|(_, [scales, _])| !scales.is_empty())
        {
            let first = rows.start + u64::from(index) * self.stored_rows;
            let values = read_units(
                &inputs[0],
                first..first + (scales.len() / source.float.size()) as u64,
                self.group,
            )?;
            let slab = Slab { float: source.float, bits: self.bits, group: self.group, index };
            let found = slab.encode(Isa::current(), &values, codes).map_err(|why| source.refuse(why))?;
            source.report(RuinCheck::affine(Isa::current(), slab, &values, codes, &found));
            // That kernel keeps the middle of the range, and quanto gets the shift back from it.
            let shift = |&GroupScale { scale, shift }: &GroupScale| {
                if self.is_tinygemm { 8.0 * scale - Float::Bf16.round(8.0 * scale - shift) } else { shift }
            };
            scales.copy_from_slice(
                &source.float.store(&found.iter().map(|group| group.scale).collect::<Vec<_>>()),
            );
            shifts.copy_from_slice(&source.float.store(&found.iter().map(shift).collect::<Vec<_>>()));
        }
        Ok(())
    }
}
