//! Which tensors a loader cannot run compressed, and what leaving them plain costs.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use ckptforge_engine::roles::Role;
use ckptforge_engine::{Checkpoint, Dtype, PlanContext, Spec, layout, names};

use crate::group::part_name;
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
    Quantised,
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
            Reason::Quantised => "quantised",
        }
    }
}

/// Judges the tensors of one checkpoint by their names and shapes.
pub struct Judge<'a> {
    checkpoint: &'a Checkpoint,
    is_untied: bool,
}

impl Judge<'_> {
    pub fn new(checkpoint: &Checkpoint) -> Judge<'_> {
        Judge { checkpoint, is_untied: tied::is_untied(checkpoint) }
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
        if tied::is_end(module) {
            return (!self.is_untied).then_some(Reason::Tied);
        }
        let is_transposed =
            tensors.get(&part_name(module, "bias")).is_some_and(|bias| bias.spec.shape != [rows]);
        // torch's MultiheadAttention and T5's feed-forward read these without calling their modules.
        let is_read_directly = module.ends_with("DenseReluDense.wo")
            || names::parent(module)
                .is_some_and(|parent| tensors.contains_key(&part_name(parent, "in_proj_weight")));
        let is_linear = rows > 0
            && columns > 0
            && !is_transposed
            && !is_read_directly
            && Role::of(module, config) == Role::Linear;
        (!is_linear).then_some(Reason::NotLinear)
    }
}

/// Whether the loader would surely fail on this member: it reshapes each as a Linear, and only a
/// group of one may be an Embedding.
pub fn breaks_loader(weight: &str, is_alone: bool, checkpoint: &Checkpoint) -> bool {
    let role = Role::of(names::module_of(weight), &checkpoint.config);
    checkpoint.tensors[weight].spec.shape.len() != 2
        || role == Role::Conv1d
        || (role == Role::Embedding && !is_alone)
}

/// Tallies the tensors that are left in `checkpoint` by their reasons, each with its size and cost.
pub fn report(checkpoint: &Checkpoint, reason: impl Fn(&str, &Spec) -> Reason, context: &mut PlanContext) {
    let weights = layout::recognise(&checkpoint.tensors);
    let mut left: BTreeMap<Reason, (Vec<&String>, u64)> = BTreeMap::new();
    let plain = layout::plain(&checkpoint.tensors, &weights).into_iter();
    let plain = plain.map(|(name, tensor)| (reason(name, &tensor.spec), name, tensor.spec.bytes()));
    let quantised = weights.iter().map(|weight| {
        let bytes = weight.bytes(checkpoint);
        (Reason::Quantised, &weight.name, bytes)
    });
    for (reason, name, bytes) in plain.chain(quantised) {
        let (names, total) = left.entry(reason).or_default();
        names.push(name);
        *total += bytes;
    }
    let size = |bytes: u64| ByteSize(bytes).display().si();
    for (reason, (names, bytes)) in &left {
        let mut why = format!("{}; {}", reason.text(), size(*bytes));
        if ![Reason::Small, Reason::NotBf16, Reason::Quantised].contains(reason) {
            why += &format!(", about {} more than in DF11", size(likely_saving(bytes / 2)));
        }
        names.iter().for_each(|name| context.left_alone(&why, *name));
    }
}
