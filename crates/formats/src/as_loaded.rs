//! A file's tensors as transformers holds them once it has loaded them. An adapter is trained on that model.

use crate::architecture::renames::Operation;
use crate::modules::{Modules, known_role};
use crate::roles::Role;

impl Modules<'_> {
    /// The names of `tensor` in the config's class and in its base model. There are none if transformers joins or cuts
    /// the tensor.
    pub fn names_in_transformers(&self, tensor: &str) -> Vec<String> {
        let Some(architecture) = &self.architecture else { return Vec::new() };
        let located = architecture.locate(tensor);
        match located.operation() {
            None | Some(Operation::TransposeStack) => {
                vec![architecture.in_base(&located.name).into(), located.name]
            }
            Some(_) => Vec::new(),
        }
    }

    /// Whether transformers changes the values of `tensor`, or their order, in a way that no key map can redo.
    pub fn is_rearranged_by_transformers(&self, tensor: &str) -> bool {
        self.locate(tensor).is_some_and(|located| located.operation() == Some(Operation::Other))
    }

    /// Whether `weight` is stored as `[inputs, outputs]`, as in GPT-2. `None` if there are no facts about its module.
    pub fn is_conv1d(&self, weight: &str) -> Option<bool> {
        Some(known_role(&self.locate(weight)?)? == Role::Conv1d)
    }
}
