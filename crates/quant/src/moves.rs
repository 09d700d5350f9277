//! Weights that already have the wanted numbers, in another layout.

use std::collections::BTreeMap;

use ckptforge_engine::{Patterns, PlanContext, Result, names};
use ckptforge_formats::encode::{Encoding, move_codes};
use ckptforge_formats::{Element, Granularity, Model, Quantized, Weight};

use crate::options::Quantize;
use crate::weights::Choice;

impl Quantize {
    /// Moves the codes of the chosen weights that allow it, and takes those out of `choices`. Returns how many.
    pub(crate) fn move_codes(
        &self,
        encoding: Encoding,
        choices: &mut Vec<Choice>,
        model: &mut Model,
        context: &mut PlanContext,
    ) -> Result<usize> {
        // A scale rule or an imatrix asks for scales that the source may not have.
        if self.map.is_some() || self.scale_rule.is_some() || self.importance.is_some() {
            return Ok(0);
        }
        let is_by_default = self.include.is_empty() && self.tier.is_none();
        let mut candidates: Vec<&String> = choices.iter().map(|choice| &choice.name).collect();
        // One config block must describe them all, whichever the default selection would take.
        if is_by_default {
            candidates = model.quantized().map(|(name, _)| name).collect();
        }
        let exclude = Patterns::new(&self.exclude)?;
        let mut moved = BTreeMap::new();
        for name in candidates {
            let Some(weight) = model.weights.get(name).and_then(Weight::quantized) else { continue };
            if weight.layout == encoding.layout || exclude.matches(name)? || model.is_in_other_component(name)
            {
                continue;
            }
            let Some(new) = move_codes(name, weight, encoding).filter(|new| self.admits(new)) else {
                continue;
            };
            let how = format!("moved from {} to {}, with no rounding", weight.layout.name, new.layout.name);
            context.changed(&how, names::module_of(name));
            if weight.is_calibrated() && !new.is_calibrated() {
                context.changed(crate::dequantize::SCALES_REMOVED, names::module_of(name));
            }
            moved.insert(name.clone(), Weight::Quantized(new));
        }
        choices.retain(|choice| !moved.contains_key(&choice.name));
        if !moved.is_empty() && is_by_default && model.was_quantized_elsewhere() {
            for choice in choices.extract_if(.., |choice| model.tensor(&choice.name).is_some()) {
                context.left_alone("the source's makers left it plain", choice.name);
            }
        }
        let count = moved.len();
        model.replace(moved.into_iter().collect());
        Ok(count)
    }

    /// Whether a moved weight has the groups and zero points that the options insist on.
    fn admits(&self, weight: &Quantized) -> bool {
        let has_groups =
            self.group_size.is_none_or(|size| weight.scheme.granularity == Granularity::Group(size));
        has_groups
            && !(self.asymmetric
                && matches!(weight.scheme.element, Element::Integer { is_symmetric: true, .. }))
    }
}
