//! Weights that quantising makes out of other tensors: the experts of a stack, and a tied head.

use std::cell::LazyCell;

use ckptforge_engine::roles::{self, Stack};
use ckptforge_engine::{Checkpoint, Spec, Tensor, layout, limits, names};

/// The weights of each expert in the stack `name`, whose rows divide into `parts`.
pub fn experts(name: &str, stack: &Tensor, parts: &[&str]) -> Option<Vec<(String, Tensor)>> {
    let [count, rows, width] = stack.spec.shape[..] else { return None };
    let (spec, scope) = (Spec::new(stack.spec.dtype, [rows / parts.len(), width]), names::parent(name)?);
    let weight = |index: usize| {
        let bytes = stack.bytes(index as u64 * spec.bytes()..(index as u64 + 1) * spec.bytes());
        (
            format!("{scope}.{}.{}.weight", index / parts.len(), parts[index % parts.len()]),
            bytes.viewed_as(spec.clone()),
        )
    };
    (rows.is_multiple_of(parts.len()) && spec.values() > 0 && limits::EXPERTS.check(count).is_ok())
        .then(|| (0..count * parts.len()).map(weight).collect())
}

/// Gives `original` the same such weights as `quantised`, so that the two can be compared name by name.
pub fn mirror(original: &mut Checkpoint, quantised: &Checkpoint) {
    let shapes = LazyCell::new(|| layout::logical_shapes(&quantised.tensors));
    let head = names::weight_of(roles::head_module());
    if let Some(embedding) = roles::tied_embedding(original)
        .filter(|_| shapes.contains_key(&head))
        .map(|(_, tensor)| tensor.clone())
    {
        original.tensors.insert(head, embedding);
    }
    let unstacked = |(name, tensor): (&String, &Tensor)| match roles::stack(
        name,
        &tensor.spec.shape,
        &original.config,
    )? {
        Stack::Divisible(parts) if !shapes.contains_key(name) => {
            Some((name.clone(), experts(name, tensor, &parts)?))
        }
        _ => None,
    };
    for (stack, weights) in original.tensors.iter().filter_map(unstacked).collect::<Vec<_>>() {
        if weights.iter().any(|(name, _)| shapes.contains_key(name)) {
            original.tensors.remove(&stack);
            original.tensors.extend(weights);
        }
    }
}
