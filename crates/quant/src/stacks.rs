//! Weights that quantising makes out of other tensors: the experts of a stack, and a tied head.

use ckptforge_engine::{Spec, Tensor, limits, names};
use ckptforge_formats::roles::{self, Stack};
use ckptforge_formats::{Model, Weight};

/// The weights of each expert in the stack `name`, whose rows divide evenly among `modules`.
pub fn experts(name: &str, stack: &Tensor, modules: &[&str]) -> Option<Vec<(String, Tensor)>> {
    let [count, rows, width] = stack.spec.shape[..] else { return None };
    let spec = Spec::new(stack.spec.dtype, [rows / modules.len(), width]);
    if !rows.is_multiple_of(modules.len()) || spec.values() == 0 || limits::EXPERTS.check(count).is_err() {
        return None;
    }
    let scope = names::parent(name)?;
    let weight = |index: usize| {
        let name = format!("{scope}.{}.{}.weight", index / modules.len(), modules[index % modules.len()]);
        let bytes = stack.bytes(index as u64 * spec.bytes()..(index as u64 + 1) * spec.bytes());
        (name, bytes.viewed_as(spec.clone()))
    };
    Some((0..count * modules.len()).map(weight).collect())
}

/// Gives `original` the same such weights as `quantized`, so that the two can be compared name by name.
pub fn mirror(original: &mut Model, quantized: &Model) {
    let head = names::weight_of(roles::head_module());
    if quantized.weights.contains_key(&head)
        && let Some(embedding) = original.tied_embedding()
    {
        original.weights.insert(head, embedding.clone());
    }
    let mut unstacked = Vec::new();
    for (name, tensor) in original.plain().filter(|(name, _)| !quantized.weights.contains_key(*name)) {
        if let Some(Stack::Divisible(modules)) = roles::stack(name, &tensor.spec.shape, &original.config)
            && let Some(experts) = experts(name, tensor, &modules)
            && experts.iter().any(|(name, _)| quantized.weights.contains_key(name))
        {
            unstacked.push((name.clone(), experts));
        }
    }
    for (stack, experts) in unstacked {
        original.weights.remove(&stack);
        original.weights.extend(experts.into_iter().map(|(name, tensor)| (name, Weight::Plain(tensor))));
    }
}
