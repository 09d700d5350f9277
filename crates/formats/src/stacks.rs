//! A layer's experts in one 3-D tensor, and the weights that it divides into.

use std::collections::BTreeMap;

use ckptforge_engine::{Config, names};

use crate::architecture::Architecture;
use crate::architecture::renames::Operation;
use crate::{config, roles};

/// How a stack of experts may be quantised.
pub enum Stack {
    /// As the weights of each expert.
    Divisible(Division),
    /// As it is, since no loader is known to read its experts one by one.
    Whole,
    /// Only in the layout of its own releases: it is [expert, in, out], and gate and up alternate.
    Interleaved,
}

pub struct Division {
    /// The module beneath which the experts are numbered.
    pub scope: String,
    /// The modules of each expert that share the stack's rows evenly.
    pub modules: Vec<&'static str>,
    /// Whether the stack is [expert, in, out].
    pub is_transposed: bool,
}

/// Returns `None` unless the tensor `name` is a stack of experts.
pub fn stack(name: &str, shape: &[usize], config: &Config) -> Option<Stack> {
    let (scope, kind) = roles::stack_kind(name).filter(|_| shape.len() == 3)?;
    let scope = format!("{scope}experts");
    let architecture = Architecture::of(config);
    let entry = architecture.as_ref().and_then(|architecture| architecture.with_experts());
    let (Some(architecture), Some(entry)) = (&architecture, entry) else {
        let modules = kind.modules(&roles::expert_spellings()[0]);
        let division = Stack::Divisible(Division { scope, modules, is_transposed: false });
        return Some(if kind.needs_facts { Stack::Whole } else { division });
    };
    if entry.experts.interleaved {
        return Some(Stack::Interleaved);
    }
    // Only a stack that the class holds directly in its `experts` is read one expert at a time.
    let is_held_by_experts = || names::split_last(&architecture.locate(name).name).0.ends_with(".experts.");
    if kind.needs_facts && !is_held_by_experts() {
        return Some(Stack::Whole);
    }

    let spellings = roles::expert_spellings();
    let is_stacked_at_load = |spelling: &&Vec<String>| {
        let down = format!("{scope}.0.{}.weight", spelling[roles::DOWN]);
        architecture.locate(&down).operation() == Some(Operation::Stack)
    };
    let is_read_by_vllm = |spelling: &&Vec<String>| entry.vllm.expert_names.contains(spelling);
    let spelling = spellings.iter().find(is_stacked_at_load).or(spellings.iter().find(is_read_by_vllm));
    let modules = kind.modules(spelling.unwrap_or(&spellings[0]));

    // A model that was saved from memory may have the other orientation than its release.
    let hidden = config::stated(config, "hidden_size").and_then(|size| size.as_u64());
    let hidden_axis = if kind.parts == [roles::DOWN] { 1 } else { 2 };
    let is_upright = hidden == Some(shape[hidden_axis] as u64) && shape[1] != shape[2];
    Some(Stack::Divisible(Division {
        scope,
        modules,
        is_transposed: entry.experts.transposed && !is_upright,
    }))
}

/// Whether any of `weights`, which are names with shapes, is a [`Stack::Interleaved`].
pub fn has_interleaved(weights: &BTreeMap<&str, &[usize]>, config: &Config) -> bool {
    weights.iter().any(|(name, shape)| matches!(stack(name, shape, config), Some(Stack::Interleaved)))
}

impl Division {
    /// The shape of each weight that a stack of `shape` divides into, if its rows do divide.
    pub fn shape(&self, shape: &[usize]) -> Option<[usize; 2]> {
        let (rows, width) = if self.is_transposed { (shape[2], shape[1]) } else { (shape[1], shape[2]) };
        rows.is_multiple_of(self.modules.len()).then(|| [rows / self.modules.len(), width])
    }

    /// The names of the weights of one expert.
    pub fn weights(&self, expert: usize) -> impl Iterator<Item = String> {
        self.modules.iter().map(move |module| names::weight_of(&format!("{}.{expert}.{module}", self.scope)))
    }
}
