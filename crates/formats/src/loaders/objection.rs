//! Whether a loader can take one weight in one layout.

use ckptforge_engine::names;

use super::profile::{Builds, Loader, Profile, Takes};
use crate::architecture::entry::{Entry, Method};
use crate::architecture::renames::Operation;
use crate::architecture::{Architecture, Located};
use crate::conventions;
use crate::conventions::compressed_tensors::integers;
use crate::diffusion::Diffusion;
use crate::layout::{Layout, Purpose};
use crate::model::Model;
use crate::modules::{Modules, known_role};
use crate::roles::{self, Role};
use crate::scheme::{Element, Scheme};

/// One loader, before one model.
pub struct Judge<'a> {
    pub loader: Loader,
    pub(super) profile: &'static Profile,
    pub(super) model: &'a Model,
    pub(super) modules: &'a Modules<'a>,
    pub(super) diffusion: Diffusion,
}

/// A weight as it is, or would be, quantised.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub layout: &'static Layout,
    pub scheme: Scheme,
}

/// Why a loader cannot take a weight.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Objection {
    /// What the loader does, in words that follow its name.
    pub text: &'static str,
    /// Whether no other format would do either.
    pub in_every_format: bool,
}

pub(super) fn always(text: &'static str) -> Option<Objection> {
    Some(Objection { text, in_every_format: true })
}

fn here(text: &'static str) -> Option<Objection> {
    Some(Objection { text, in_every_format: false })
}

pub(super) const KEEPS_PLAIN: &str = "keeps some modules plain";

impl Candidate<'_> {
    fn has_ragged_side(&self) -> bool {
        let Some(block) = self.scheme.granularity.block() else { return false };
        self.shape.iter().rev().zip(block.iter().rev()).any(|(size, block)| size > block && size % block != 0)
    }

    fn has_ragged_rows(&self) -> bool {
        self.scheme.granularity.block().is_some_and(|block| !self.shape[0].is_multiple_of(block[0]))
    }

    fn has_packed_zero_points(&self) -> bool {
        *self.layout == integers::PACKED
            && matches!(self.scheme.element, Element::Integer { is_symmetric: false, .. })
    }

    pub fn is_expert(&self) -> bool {
        self.shape.len() == 3 || roles::expert(self.name).is_some()
    }
}

impl<'a> Judge<'a> {
    pub fn new(loader: Loader, model: &'a Model, modules: &'a Modules<'a>) -> Judge<'a> {
        Judge { loader, profile: loader.profile(), model, modules, diffusion: Diffusion::of(model) }
    }

    pub(super) fn architecture(&self) -> Option<&Architecture> {
        self.modules.architecture.as_deref()
    }

    /// What the loader asks of the layout with this key, if it takes that layout for this model.
    pub fn takes(&self, key: &str) -> Option<&'static Takes> {
        let takes = self.profile.layouts.get(key)?;
        let in_vllm = self.architecture().filter(|_| self.profile.builds == Builds::Vllm);
        let listed = in_vllm.map_or(&[][..], |architecture| &architecture.entry.vllm.layouts);
        let is_taken =
            if listed.is_empty() { !takes.where_listed } else { listed.iter().any(|own| own == key) };
        is_taken.then_some(takes)
    }

    /// Whether the loader turns the weight back into plain values as it loads it.
    pub(super) fn decodes(&self, name: &str, layout: &Layout) -> bool {
        self.takes(layout.key()).is_some_and(|takes| takes.decodes.iter().any(|part| name.contains(part)))
    }

    pub(super) fn objection(&self, weight: Candidate) -> Option<Objection> {
        let takes = self.takes(weight.layout.key())?;
        let builds = self.profile.builds;
        let is_skipped = builds != Builds::Vllm && self.modules.is_mtp(weight.name);
        if is_skipped || self.decodes(weight.name, weight.layout) {
            return None;
        }
        let is_within = |parts: &[String]| parts.iter().any(|part| weight.name.contains(part));
        if is_within(&self.profile.plain_within) {
            return always(KEEPS_PLAIN);
        }
        if is_within(&takes.plain_within) {
            return here("keeps some modules plain in this layout");
        }
        if let Some(objection) = self.objection_in_family(weight, takes) {
            return Some(objection);
        }
        if *weight.layout == conventions::gpt_oss::MXFP4 {
            return None;
        }

        let located = self.modules.locate(weight.name);
        let located = located.as_ref();
        let role = self.modules.role_at(located, weight.name, weight.shape);
        let is_known = located.is_some_and(|located| known_role(located).is_some());
        let by_role = match role {
            _ if weight.shape.len() > 2 => None,
            Role::Embedding | Role::Conv1d => always("quantises only Linear layers"),
            Role::Router | Role::Kept
                if builds == Builds::Vllm || (is_known && self.profile.builds_models()) =>
            {
                always(KEEPS_PLAIN)
            }
            Role::Head if takes.no_head => here("cannot have a quantised head in this layout"),
            Role::Head => self.objection_to_head(weight),
            _ => None,
        };
        by_role.or_else(|| match builds {
            Builds::Pretrained => self.in_transformers(weight, takes, located),
            Builds::Bare => self.in_bare_class(weight, takes, located?),
            Builds::Vllm => self.in_vllm(weight, takes, located),
            Builds::Other => None,
        })
    }

    fn objection_to_head(&self, weight: Candidate) -> Option<Objection> {
        if !self.profile.builds_models() || !self.model.can_be_tied(weight.name) {
            None
        } else if self.architecture().is_some_and(|architecture| architecture.class.ties_more) {
            always("ties other tensors by the same switch as the head, so the head cannot be untied")
        } else if self.model.ties_its_head() {
            always("replaces a tied head by the embedding")
        } else {
            None
        }
    }

    /// Whether transformers, under this `quant_method`, holds each expert in Linears of its own.
    pub fn unstacks_for(&self, method: &str) -> bool {
        let entry = self.architecture().and_then(Architecture::with_experts);
        entry.is_some_and(|entry| entry.transformers.unstacks_for.iter().any(|own| own == method))
    }

    fn in_transformers(
        &self,
        weight: Candidate,
        takes: &Takes,
        located: Option<&Located>,
    ) -> Option<Objection> {
        let has = |modules: fn(&Entry) -> &_| located.is_some_and(|located| located.is_in(modules));
        let operation = located.and_then(Located::operation);
        let stacks = self.architecture().and_then(Architecture::with_experts);
        let is_stacked_at_load =
            weight.is_expert() && (located.is_none() || operation == Some(Operation::Stack));
        if self.architecture().is_some_and(Architecture::has_rule_that_cuts) {
            return always(
                "raises on any quantised model of this architecture, since one of its rules cuts a weight",
            );
        }
        if weight.layout.convention == conventions::compressed_tensors::NAME {
            match self.architecture().and_then(|architecture| architecture.class.fails_compressed) {
                Some(Method::Generate) => {
                    return here("raises in this class's `generate` under compressed-tensors");
                }
                Some(Method::Forward) => {
                    return here("raises in this class's `forward` under compressed-tensors");
                }
                None => {}
            }
        }
        if weight.shape.len() > 2 {
            return always(
                "drops the scales of stacked experts when it dequantises at load, as it does on a CPU",
            );
        } else if is_stacked_at_load && takes.no_experts {
            return here("cannot read routed experts in this layout");
        } else if is_stacked_at_load && weight.has_packed_zero_points() {
            return here("cannot read routed experts with zero points");
        } else if let Some(entry) = stacks.filter(|_| weight.is_expert() && !is_stacked_at_load) {
            if entry.transformers.unstacks_for.is_empty() {
                return always("holds this architecture's experts in stacks, and reads no quantised ones");
            } else if !self.unstacks_for(weight.layout.convention) {
                return here("cannot read this architecture's experts in this layout");
            }
        } else if operation.is_some() && !is_stacked_at_load {
            return always("cuts or joins some weights as it loads them, and their scales do not follow");
        }

        if has(|entry| &entry.transformers.in_fp32) {
            always("keeps some modules in F32")
        } else if takes.packed && has(|entry| &entry.transformers.unpacked) {
            here("needs a tensor called `weight` in each Linear as it initialises the model")
        } else if weight.has_packed_zero_points() && weight.shape[0] <= 8 {
            here("raises on the zero points of a matrix of eight rows or fewer")
        } else if takes.exact_class && has(|entry| &entry.transformers.subclassed) {
            here("does not take this architecture's own Linear class for one on a GPU")
        } else if takes.whole_blocks && weight.has_ragged_side() {
            here("misreads or rejects blocks that are cut short at a matrix's edge")
        } else {
            None
        }
    }

    fn in_bare_class(&self, weight: Candidate, takes: &Takes, located: &Located) -> Option<Objection> {
        if weight.is_expert() && self.architecture()?.with_experts().is_some() {
            always("cannot quantise experts, which transformers holds in stacks")
        } else if located.conversion.is_some() {
            always("needs some weights cut or joined, which their scales cannot follow")
        } else if located.is_in(|entry| &entry.transformers.own_forward) {
            always("would replace modules that compute something else by Linear layers")
        } else if takes.contiguous_inputs && located.is_in(|entry| &entry.transformers.strided) {
            here("has a kernel for this layout that rejects the strided inputs of some layers")
        } else {
            None
        }
    }

    fn in_vllm(&self, weight: Candidate, takes: &Takes, located: Option<&Located>) -> Option<Objection> {
        if weight.shape.len() > 2 {
            return always("reads quantised experts only one by one");
        }
        if located.is_some_and(|located| located.is_in(|entry| &entry.vllm.plain)) {
            return always(KEEPS_PLAIN);
        }
        let head_names =
            self.architecture().map_or(&[][..], |architecture| &architecture.entry.vllm.head_names);
        if takes.head_is_linear && head_names.iter().any(String::is_empty) {
            return here("cannot be told to leave this class's head plain in this layout");
        }
        if !takes.head_is_linear && !head_names.is_empty() && self.model.can_be_tied(weight.name) {
            return here("has another name for this class's head, and so takes it for plain");
        }
        let is_in_stack = self.architecture().and_then(Architecture::with_experts);
        if weight.is_expert()
            && self.modules.is_probed_in_vllm()
            && is_in_stack.is_some_and(|entry| entry.vllm.expert_names.is_empty())
        {
            return always("reads this architecture's experts only in stacks");
        }
        let has_shared_scales = weight.scheme.granularity.block().is_some()
            || weight.has_packed_zero_points()
            || weight.layout.slot(Purpose::GlobalScale).is_some();
        if has_shared_scales && located.is_some_and(|located| located.is_in(|entry| &entry.vllm.reordered)) {
            return here(
                "reorders the rows of some weights as it loads them, which scales for several rows cannot follow",
            );
        }
        if weight.has_ragged_rows() && self.modules.fused(weight.name).is_some_and(|fused| !fused.is_last) {
            return here(
                "lays one grid of blocks over the modules that it fuses, so only the last may end inside a block",
            );
        }
        None
    }
}

/// The module that an objection is reported for.
pub(super) fn shown(name: &str) -> String {
    match roles::expert(name) {
        Some(expert) => format!("{}.experts", expert.scope),
        None => names::module_of(name).into(),
    }
}
