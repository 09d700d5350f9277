//! A lowered model with all its tensors in one map, since patterns and group names must take all into account.

use std::collections::HashSet;
use std::mem::take;

use ckptforge_engine::{Checkpoint, Contents, Tensor};

pub struct Lowered {
    pub checkpoint: Checkpoint,
    pub weights: Vec<WeightNames>,
}

/// A quantised weight whose tensors are in [`Lowered::checkpoint`].
pub struct WeightNames {
    pub name: String,
    layout: &'static str,
    pub tensors: Vec<String>,
}

impl Lowered {
    pub fn take_from(contents: &mut Contents) -> Lowered {
        let mut checkpoint = take(&mut contents.checkpoint);
        let mut weights = Vec::new();
        for weight in take(&mut contents.weights).into_vec() {
            let tensors = weight.tensors().map(|(name, _)| name.to_string()).collect();
            checkpoint
                .tensors
                .extend(weight.tensors().map(|(name, tensor)| (name.to_string(), tensor.clone())));
            weights.push(WeightNames { layout: weight.layout(), name: weight.name.to_string(), tensors });
        }
        Lowered { checkpoint, weights }
    }

    pub fn give_back(mut self, contents: &mut Contents) {
        for WeightNames { name, layout, tensors } in self.weights {
            let tensors =
                tensors.iter().filter_map(|name| self.checkpoint.tensors.remove_entry(name)).collect();
            contents.weights.push(name, layout, tensors);
        }
        contents.checkpoint = self.checkpoint;
    }

    /// The tensors that belong to no quantised weight.
    pub fn lone_tensors(&self) -> Vec<(&String, &Tensor)> {
        let taken: HashSet<&String> = self.weights.iter().flat_map(|weight| &weight.tensors).collect();
        self.checkpoint.tensors.iter().filter(|(name, _)| !taken.contains(name)).collect()
    }
}
