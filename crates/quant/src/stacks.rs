//! Weights that quantising makes out of other tensors: the experts of a stack, and a tied head.

use ckptforge_engine::{Spec, Tensor, limits, names, rearrange};
use ckptforge_formats::stacks::{self, Division, Stack};
use ckptforge_formats::{Model, Weight, roles};

/// The weights of each expert in `stack`, if its rows divide evenly among them.
pub fn experts(stack: &Tensor, division: &Division) -> Option<Vec<(String, Tensor)>> {
    let count = stack.spec.shape[0];
    let spec = Spec::new(stack.spec.dtype, division.shape(&stack.spec.shape)?);
    if spec.values() == 0 || limits::EXPERTS.check(count).is_err() {
        return None;
    }
    let upright = if division.is_transposed { rearrange::transpose_each(stack) } else { stack.clone() };
    let weight = |(name, index): (String, u64)| {
        (name, upright.bytes(index * spec.bytes()..(index + 1) * spec.bytes()).viewed_as(spec.clone()))
    };
    Some((0..count).flat_map(|expert| division.weights(expert)).zip(0..).map(weight).collect())
}

/// Replaces plain stacks by their experts, where `is_wanted` admits those.
pub(crate) fn divide(
    model: &mut Model,
    is_wanted: impl Fn(&str, &[(String, Tensor)]) -> bool,
) -> Vec<String> {
    let mut divided = Vec::new();
    for (name, tensor) in model.plain() {
        if let Some(Stack::Divisible(division)) = stacks::stack(name, &tensor.spec.shape, &model.config)
            && let Some(experts) = experts(tensor, &division)
            && is_wanted(name, &experts)
        {
            divided.push((name.clone(), experts));
        }
    }
    let mut names = Vec::new();
    for (stack, experts) in divided {
        model.weights.remove(&stack);
        model.weights.extend(experts.into_iter().map(|(name, tensor)| (name, Weight::Plain(tensor))));
        names.push(stack);
    }
    names
}

/// Gives `original` the same such weights as `quantized`, so that the two can be compared name by name.
pub fn mirror(original: &mut Model, quantized: &Model) {
    if let Some(head) = original.tied_head() {
        // An earlier release called every tied head by the usual name.
        let usual = names::weight_of(roles::head_module());
        let embedding = original.weights[head.embedding].clone();
        if let Some(name) = [head.weight, usual].into_iter().find(|name| quantized.weights.contains_key(name))
        {
            original.weights.insert(name, embedding);
        }
    }
    let has = |name: &str| quantized.weights.contains_key(name);
    divide(original, |stack, experts| !has(stack) && experts.iter().any(|(name, _)| has(name)));
}
