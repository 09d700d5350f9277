//! Which tensors a loader cannot run compressed, and what leaving them plain costs.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use ckptforge_engine::{Checkpoint, Dtype, PlanContext, Spec, names};
use ckptforge_formats::Modules;
use ckptforge_formats::roles::Role;

use crate::group::child_name;
use crate::lowered::Lowered;
use crate::packer::likely_saving;
use crate::tied;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Experts,
    Tied,
    NoGroup,
    NotLinear,
    Small,
    NotBf16,
    Quantized,
}

impl Reason {
    fn text(self) -> &'static str {
        match self {
            Reason::Experts => "experts, which loaders stack",
            Reason::Tied => "embedding or head that may be tied",
            Reason::NoGroup => "in no group",
            Reason::NotLinear => "not a Linear's weight",
            Reason::Small => "too small to gain",
            Reason::NotBf16 => "not BF16",
            Reason::Quantized => "quantised",
        }
    }
}

/// Classifies the tensors of one checkpoint by their names and shapes.
pub struct Classifier<'a> {
    checkpoint: &'a Checkpoint,
    is_untied: bool,
    modules: Modules<'a>,
}

impl Classifier<'_> {
    pub fn new(checkpoint: &Checkpoint) -> Classifier<'_> {
        Classifier {
            checkpoint,
            is_untied: tied::is_untied(checkpoint),
            modules: Modules::of(&checkpoint.config),
        }
    }

    /// Why the loader cannot take this tensor compressed, if it cannot.
    pub fn objection(&self, name: &str, spec: &Spec) -> Option<Reason> {
        let Checkpoint { config, tensors, .. } = self.checkpoint;
        if spec.dtype != Dtype::BF16 {
            return Some(Reason::NotBf16);
        }
        // transformers stacks experts that the files hold one by one. A model's own code does not.
        let is_expert = name.split('.').any(|segment| segment == "experts");
        let is_stack = spec.shape.len() == 3 && (is_expert || name.contains("moe"));
        if is_stack || (is_expert && config.get("auto_map").is_none()) {
            return Some(Reason::Experts);
        }
        let (Some(module), &[rows, columns]) = (names::module_of_weight(name), &spec.shape[..]) else {
            return Some(Reason::NotLinear);
        };
        if self.modules.is_read_directly(name) && self.is_untied {
            return Some(Reason::NotLinear);
        }
        if tied::is_end(module) {
            return (!self.is_untied).then_some(Reason::Tied);
        }
        let is_transposed =
            tensors.get(&child_name(module, "bias")).is_some_and(|bias| bias.spec.shape != [rows]);
        // torch's MultiheadAttention and T5's feed-forward read these without calling their modules.
        let is_read_directly = self.modules.is_read_directly(name)
            || module.ends_with("DenseReluDense.wo")
            || names::parent(module)
                .is_some_and(|parent| tensors.contains_key(&child_name(parent, "in_proj_weight")));
        let is_linear = rows > 0
            && columns > 0
            && !is_transposed
            && !is_read_directly
            && Role::of(module, config) == Role::Linear
            && self.modules.role(name, &spec.shape) == Role::Linear;
        (!is_linear).then_some(Reason::NotLinear)
    }
}

/// Whether the loader is certain to fail on this member. It reshapes every member as a Linear's weight,
/// and accepts an Embedding only as a group of its own.
pub fn breaks_loader(weight: &str, is_alone: bool, checkpoint: &Checkpoint) -> bool {
    let role = Role::of(names::module_of(weight), &checkpoint.config);
    checkpoint.tensors[weight].spec.shape.len() != 2
        || role == Role::Conv1d
        || (role == Role::Embedding && !is_alone)
}

/// The tensors that stay plain for one reason.
#[derive(Default)]
struct LeftPlain<'a> {
    names: Vec<&'a String>,
    bytes: u64,
}

/// Tallies the tensors that are in no group by their reasons, each with its size and cost.
pub fn report(lowered: &Lowered, reason: impl Fn(&str, &Spec) -> Reason, context: &mut PlanContext) {
    let mut left: BTreeMap<Reason, LeftPlain> = BTreeMap::new();
    let plain = lowered.lone_tensors().into_iter();
    let plain = plain.map(|(name, tensor)| (reason(name, &tensor.spec), name, tensor.spec.bytes()));
    let quantized = lowered.weights.iter().map(|weight| {
        let bytes = weight.tensors.iter().map(|name| lowered.checkpoint.tensors[name].spec.bytes()).sum();
        (Reason::Quantized, &weight.name, bytes)
    });
    for (reason, name, bytes) in plain.chain(quantized) {
        let entry = left.entry(reason).or_default();
        entry.names.push(name);
        entry.bytes += bytes;
    }
    let size = |bytes: u64| ByteSize(bytes).display().si();
    for (reason, LeftPlain { names, bytes }) in &left {
        let mut why = format!("{}; {}", reason.text(), size(*bytes));
        if ![Reason::Small, Reason::NotBf16, Reason::Quantized].contains(reason) {
            why += &format!(", about {} more than in DF11", size(likely_saving(bytes / 2)));
        }
        for name in names {
            context.left_alone(&why, *name);
        }
    }
}
