//! INT4 in groups, as compressed-tensors packs it.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::grouped::Importance;
use ckptforge_codec::integer::{GroupScales, Int4Rule, Rows, Storage};
use ckptforge_codec::ruin::RuinCheck;
use ckptforge_codec::{Float, Isa, Losses, packing};
use ckptforge_engine::{Dtype, Prepared, Result, Spec, Tensor, Transform, Units};

use super::source::{BLOCK_FACTOR, Source, Unencoded};

/// One word holds the codes of so many columns, or the zero points of so many rows.
const PER_WORD: usize = 8;

/// Returns the codes, the scales, and the zero points if there are any.
pub(super) fn encode(weight: Unencoded, rule: Int4Rule) -> Vec<Tensor> {
    let Unencoded { source, tensor } = weight;
    let &[rows, width] = &tensor.spec.shape[..] else { unreachable!("only matrices are accepted") };
    let groups = width / rule.group;
    let size = source.float.size();
    let units = Units { count: rows.div_ceil(PER_WORD) as u64, cost: (PER_WORD * width * size) as u64 };
    let codes = (Spec::new(Dtype::I32, [rows, width / PER_WORD]), (PER_WORD * width / 2) as u64);
    let scales = (Spec::new(tensor.spec.dtype, [rows, groups]), (PER_WORD * groups * size) as u64);
    let zero_points = (Spec::new(Dtype::I32, [rows.div_ceil(PER_WORD), groups]), 4 * groups as u64);
    let bands = Bands { source, rule, width };
    if rule.is_symmetric {
        Tensor::computed(bands, [tensor], units, [codes, scales]).into()
    } else {
        Tensor::computed(bands, [tensor], units, [codes, scales, zero_points]).into()
    }
}

/// Encodes eight rows for each unit.
struct Bands {
    source: Source,
    rule: Int4Rule,
    width: usize,
}

impl Transform for Bands {
    fn block_factor(&self) -> u64 {
        BLOCK_FACTOR
    }

    fn weight_name(&self) -> Option<&Arc<str>> {
        Some(&self.source.name)
    }

    fn run(&self, inputs: &[Prepared], bands: Range<u64>, outputs: &mut [&mut [u8]]) -> Result<()> {
        let Bands { source, rule, width } = self;
        let [codes, scales, zero_points @ ..] = outputs else { unreachable!("two outputs or three") };
        let first = bands.start * (PER_WORD * width) as u64;
        let range = first..first + 2 * codes.len() as u64;
        let values = inputs[0].read_values(range.clone())?;
        let mut found = GroupScales::default();
        let mut encode = |run: Range<usize>, importance: Option<Importance>| {
            let values = &values[run.start * source.float.size()..run.end * source.float.size()];
            let codes = &mut codes[run.start / 2..run.end / 2];
            let own = rule
                .encode(Isa::current(), source.float, values, importance, codes)
                .map_err(|why| source.refuse(why))?;
            if source.diagnostics.is_measuring() {
                source.diagnostics.measure(&source.name, self.losses(values, codes, &own, importance));
            }
            found.scales.extend(own.scales);
            found.zero_points.extend(own.zero_points);
            Ok(())
        };
        match &source.importance {
            Some(columns) => columns.for_each_run(range, encode)?,
            None => encode(0..(range.end - range.start) as usize, None)?,
        }
        source.report(RuinCheck::int4(Isa::current(), *rule, source.block(&values, codes), &found));
        scales.copy_from_slice(&source.float.store(&found.scales));
        if let [packed] = zero_points {
            let integers: Vec<u8> =
                found.zero_points.iter().map(|zero| (*zero as i8).cast_unsigned()).collect();
            packing::pack_columns(&integers, width / rule.group, 4, packed);
        }
        Ok(())
    }
}

impl Bands {
    /// Measures whole rows.
    fn losses(
        &self,
        values: &[u8],
        codes: &[u8],
        found: &GroupScales,
        importance: Option<Importance>,
    ) -> Losses {
        let rows = Rows {
            storage: Storage::Offset { bits: 4 },
            packed: codes,
            row_bytes: self.width / 2,
            width: self.width,
            group: self.rule.group,
            column_groups: None,
            scales: &found.scales,
            zero_points: Some(&found.zero_points),
            biases: None,
            factor: 1.0,
        };
        let mut decoded = vec![0; 2 * codes.len() * size_of::<f32>()];
        rows.decode(Isa::current(), Float::F32, &mut decoded);
        let importance = importance.unwrap_or(Importance { columns: &[1.0], first: 0 });
        importance.losses(&Float::F32.load(&decoded), &self.source.float.load(values))
    }
}
