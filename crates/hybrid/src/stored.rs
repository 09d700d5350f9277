//! The weights that a hybrid's source has quantised already. Rounding one again would only lose more.

use std::collections::BTreeMap;

use ckptforge_engine::{PlanContext, names, some_of};
use ckptforge_formats::conventions::modelopt;
use ckptforge_formats::imatrix::Statistics;
use ckptforge_formats::{Model, Quantized, Weight};
use ckptforge_quant::{Choice, quantize_weights};

pub struct Stored(BTreeMap<String, Quantized>);

impl Stored {
    pub fn of(source: &Model) -> Stored {
        Stored(source.quantized().map(|(name, weight)| (name.clone(), weight.clone())).collect())
    }

    /// Quantises `choices`, but copies those that the source has in the wanted format.
    pub fn quantize(
        &self,
        model: &mut Model,
        mut choices: Vec<Choice>,
        statistics: Option<&Statistics>,
        context: &mut PlanContext,
    ) {
        let mut copies = Vec::new();
        let mut promoted = Vec::new();
        choices.retain(|choice| {
            let layout = choice.encoding.layout;
            match self
                .0
                .get(&choice.name)
                .filter(|weight| *weight.shape == *model.weights[&choice.name].shape())
            {
                // NVFP4 is the donor's to copy, which also checks that gate and up share their global scale.
                Some(weight) if weight.is_in(layout) && *layout != modelopt::NVFP4 => {
                    context
                        .changed(&format!("copied as {}, byte for byte", choice.encoding.name), &choice.name);
                    copies.push((
                        choice.name.clone(),
                        Weight::Quantized(Quantized { layout, ..weight.clone() }),
                    ));
                    false
                }
                stored => {
                    if stored.is_some_and(|weight| *weight.layout == modelopt::NF3) {
                        promoted.push(choice.name.clone());
                    }
                    true
                }
            }
        });
        if !promoted.is_empty() {
            context.warn(format!(
                "the source has these experts only in NF3, so keeping them makes the model larger and no better; start from the \
                 original model, with `--overlay --base` and this hybrid to store only what differs: {}",
                some_of(&names::fold(promoted))
            ));
        }
        model.replace(copies);
        quantize_weights(model, choices, statistics, context);
    }

    /// Warns of the weights that have been decoded and are now plain.
    pub fn warn_of_decoded(&self, model: &Model, context: &mut PlanContext) {
        let is_decoded = |(name, weight): &(&String, &Quantized)| {
            *weight.layout == modelopt::MXFP8 && model.tensor(name).is_some()
        };
        let decoded = names::fold(self.0.iter().filter(is_decoded).map(|(name, _)| name));
        if !decoded.is_empty() {
            context.warn(format!(
                "these are BF16 again, but keep the error of the source's MXFP8: {}",
                some_of(&decoded)
            ));
        }
    }
}
