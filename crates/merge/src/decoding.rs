//! Puts merged weights into a model that may be quantised.

use ckptforge_engine::{Error, PlanContext, Result, Tensor};
use ckptforge_formats::{Model, Weight};

use crate::base::Base;
use crate::error::MergeError;

/// Stores the `merged` weights in `model`, and returns the names of all weights that have changed.
///
/// For some formats, such as bitsandbytes', ckptforge cannot write a config block that leaves out the merged weights.
/// All the others are then decoded too.
pub(crate) fn replace(
    model: &mut Model,
    merged: Vec<(String, Tensor)>,
    context: &mut PlanContext,
) -> Result<Vec<String>> {
    let quantized_before = model.quantized().count();
    let mut changed = store(model, merged, "", context);
    let quantized = model.quantized().count();
    if quantized > 0 && quantized < quantized_before && !model.can_be_described() {
        let base = Base::new(model, context.diagnostics.clone());
        let decode = |name: &String| match base.original(name) {
            Ok(values) => Ok((name.clone(), values)),
            Err(fault) => Err(Error::rejected(MergeError::Undecodable { name: name.clone(), fault })),
        };
        let rest = model.quantized().map(|(name, _)| decode(name)).collect::<Result<_>>()?;
        changed.extend(store(model, rest, ", since no config block can describe these alone", context));
    }
    Ok(changed)
}

/// `reason` ends the summary's line for the weights that were quantised.
fn store(
    model: &mut Model,
    weights: Vec<(String, Tensor)>,
    reason: &str,
    context: &mut PlanContext,
) -> Vec<String> {
    for (name, tensor) in &weights {
        if let Some(Weight::Quantized(weight)) = model.weights.get(name) {
            context.changed(
                &format!("decoded from {} to {}{reason}", weight.layout.name, tensor.spec.dtype),
                name,
            );
        }
    }
    let names = weights.iter().map(|(name, _)| name.clone()).collect();
    model.replace(weights.into_iter().map(|(name, tensor)| (name, Weight::Plain(tensor))).collect());
    names
}
