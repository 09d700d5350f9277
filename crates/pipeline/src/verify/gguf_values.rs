//! Compares one tensor of a GGUF with its original.

use std::collections::BTreeMap;

use ckptforge_codec::compare::{Difference, Limit, Precision, compare};
use ckptforge_codec::ggml::BlockType;
use ckptforge_codec::{Float, Isa};
use ckptforge_engine::{ErrorKind, Executor, Result, Tensor};
use ckptforge_gguf::Entry;

use super::values::{Allowance, Verdict};

/// The error that Q8_0 may give one value, over the amax of its block. It is twice what rounding costs.
const Q8_0_STEP: f32 = 1.0 / 127.0;
/// The same for the other block types. Their searches may clip a value that counts little, so only gross damage shows.
const SEARCHED_STEP: f32 = 1.1;
/// A block's scale is F16, whose smallest step the largest code multiplies.
const SCALE_FLOOR: f32 = 128.0 / (1 << 24) as f32;

pub(super) struct Comparison<'a> {
    /// The scales that the file has beside its NVFP4 weights, by the weights' names.
    pub global_scales: BTreeMap<&'a String, Tensor>,
    /// Whether an imatrix chose the file's scales.
    pub has_importance: bool,
    pub max_error: Option<f64>,
    pub executor: Executor<'a>,
}

impl Comparison<'_> {
    pub fn judge(&self, name: &String, found: &Entry, original: &Entry) -> Result<Verdict> {
        match self.verdict(name, found, original) {
            Err(error) if error.kind() < ErrorKind::Io => Ok(Verdict::Wrong(error.to_string())),
            verdict => verdict,
        }
    }

    fn verdict(&self, name: &String, found: &Entry, original: &Entry) -> Result<Verdict> {
        let wrong = |why: &str| Ok(Verdict::Wrong(why.into()));
        if found.shape() != original.shape() {
            return wrong("tensors have another shape than the source's");
        }
        if found.kind == original.kind {
            if self.executor.are_same(&found.data, &original.data)? {
                return Ok(Verdict::Same);
            }
            if self.max_error.is_none() {
                return wrong("tensors that should be the source's bit for bit are not");
            }
        }
        if !found.is_decodable() || !original.is_decodable() {
            let kind = if found.is_decodable() { original.kind } else { found.kind };
            return wrong(&format!("tensors cannot be compared, since ckptforge does not decode {kind}"));
        }
        let values =
            [found.scaled_values(name, self.global_scales.get(name).cloned())?, original.values(name)?];
        let [Some(float), Some(_)] = values.each_ref().map(|values| values.spec.float()) else {
            return wrong("tensors have another type than the source's");
        };

        let precision = Precision::of_float(float);
        let codec = BlockType::named(found.kind.name);
        let (step, floor) = match codec {
            Some(BlockType::Q8_0) => (Q8_0_STEP, SCALE_FLOOR),
            Some(_) => (SEARCHED_STEP, SCALE_FLOOR),
            None => (precision.budget.step, precision.least),
        };
        let limit = Limit { ceilings: None, step, floor, clips: false };
        let difference = self.difference(&values, codec.map(|_| found.kind.block_values), limit)?;
        let relative_rms =
            codec.map_or(precision.budget.relative_rms, |codec| codec.error_budget(self.has_importance));
        let allowance = Allowance { name: found.kind.name, relative_rms, is_for_float: codec.is_none() };
        Ok(Verdict::Lossy(allowance.judge(
            name,
            found.kind.to_string(),
            &found.shape(),
            difference,
            self.max_error,
        )))
    }

    /// With `block_values`, each value's ceiling is the amax of its block in the original.
    fn difference(
        &self,
        values: &[Tensor; 2],
        block_values: Option<usize>,
        limit: Limit,
    ) -> Result<Difference> {
        let isa = Isa::current();
        let [found, original] = [self.executor.prepare(&values[0])?, self.executor.prepare(&values[1])?];
        let [found_float, original_float] =
            values.each_ref().map(|values| values.spec.float().unwrap_or(Float::F32));
        let unit = block_values.unwrap_or(1) as u64;
        let parts = self.executor.survey(found.spec().values(), original_float.size() as u64, |range| {
            // Both ends move up to a block's edge, so that each block is in one part.
            let range = range.start.next_multiple_of(unit)..range.end.next_multiple_of(unit);
            let found = found.read_values(range.clone())?;
            let original = original.read_values(range)?;
            let ceilings = block_values.map(|count| {
                let amax = |block| original_float.amax(isa, block).unwrap_or(0.0);
                let blocks = original.chunks(count * original_float.size());
                Vec::from_iter(blocks.flat_map(|block| std::iter::repeat_n(amax(block).to_le_bytes(), count)))
            });
            let limit = Limit { ceilings: ceilings.as_deref().map(<[[u8; 4]]>::as_flattened), ..limit };
            Ok(compare(isa, (found_float, &found), (original_float, &original), limit))
        })?;
        Ok(parts.into_iter().fold(Difference::default(), Difference::merge))
    }
}
