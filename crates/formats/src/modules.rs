//! What each of a model's modules is: by its architecture's facts where those know it, else by the general rules.

use std::borrow::Cow;
use std::sync::Arc;

use ckptforge_engine::{Config, names};

use crate::architecture::entry::{Class, Entry, InVllm};
use crate::architecture::{self, Architecture, Located};
use crate::config;
use crate::roles::{self, Role};

pub struct Modules<'a> {
    config: &'a Config,
    pub(crate) architecture: Option<Arc<Architecture>>,
    /// The class that the config names, if vLLM has it.
    pub(crate) in_vllm: Option<Class>,
}

/// A module's place among those that a server makes one matrix of.
pub(crate) struct Fused {
    /// The same for all of them.
    pub group: String,
    pub is_last: bool,
}

/// Experts are all alike, so the first stands for the others. That keeps the work per expert small.
pub fn representative(name: &str) -> Cow<'_, str> {
    match roles::expert(name) {
        Some(expert) if expert.number > 0 => [expert.scope, ".experts.0.", expert.rest].concat().into(),
        _ => name.into(),
    }
}

pub fn is_representative(name: &str) -> bool {
    roles::expert(name).is_none_or(|expert| expert.number == 0)
}

/// The role that an entry gives a module.
pub(crate) fn known_role(located: &Located) -> Option<Role> {
    let Entry { kept, routers, heads, embeddings, conv1d, linears, experts, .. } = located.entry;
    let lists = [
        (kept, Role::Kept),
        (routers, Role::Router),
        (heads, Role::Head),
        (embeddings, Role::Embedding),
        (conv1d, Role::Conv1d),
        (linears, Role::Linear),
        (&experts.stacks, Role::Linear),
    ];
    lists.into_iter().find(|(modules, _)| modules.contains(&located.template)).map(|(_, role)| role)
}

impl<'a> Modules<'a> {
    pub fn of(config: &'a Config) -> Modules<'a> {
        let architecture = Architecture::of(config);
        let class = architecture::class_name(config).and_then(|name| {
            let own = architecture.as_ref().and_then(|architecture| architecture.entry.classes.get(name));
            own.cloned().or_else(|| Entry::read(name)?.classes.remove(name))
        });
        Modules { config, architecture, in_vllm: class.filter(|class| class.vllm.is_some()) }
    }

    /// Whether there are facts about the model, and not only the general rules.
    pub fn has_facts(&self) -> bool {
        self.architecture.is_some()
    }

    /// Whether the config also names a class that those facts have.
    pub fn has_class(&self) -> bool {
        self.architecture.as_ref().is_some_and(|architecture| architecture.is_named)
    }

    pub(crate) fn locate(&self, tensor: &str) -> Option<Located<'_>> {
        Some(self.architecture.as_ref()?.locate(tensor))
    }

    /// What the module of the matrix `weight` is. A tower's Linears are Linears.
    pub fn role(&self, weight: &str, shape: &[usize]) -> Role {
        self.role_at(self.locate(weight).as_ref(), weight, shape)
    }

    pub(crate) fn role_at(&self, located: Option<&Located>, weight: &str, shape: &[usize]) -> Role {
        located
            .and_then(known_role)
            .unwrap_or_else(|| Role::guessed(names::module_of(weight), shape, self.config))
    }

    /// Why makers' releases do not quantise the matrix `weight`, if they do not.
    pub fn reason_to_keep(&self, weight: &str, shape: &[usize]) -> Option<&'static str> {
        let module = names::module_of(weight);
        if roles::expert(module).is_some() {
            return None;
        }
        let located = self.locate(weight);
        // A Linear that is named like an embedding or a head is at one of the model's ends, and is left too.
        let role = match (located.as_ref().and_then(known_role), Role::guessed(module, shape, self.config)) {
            (Some(Role::Linear), Role::Router) => Role::Linear,
            (Some(Role::Linear) | None, guessed) => guessed,
            (Some(known), _) => known,
        };
        (role != Role::Linear).then(|| role.name())
    }

    /// Whether the weight belongs to the image or audio encoder of a multimodal model, or to its projector.
    pub fn is_in_tower(&self, weight: &str) -> bool {
        let by_name = || roles::is_in_tower(weight);
        let Some(architecture) = self.architecture.as_ref().filter(|_| roles::expert(weight).is_none())
        else {
            return by_name();
        };
        let located = architecture.locate(weight);
        architecture.is_in_tower(&located) || (known_role(&located).is_none() && by_name())
    }

    /// Whether other code reads the weight without calling its module.
    pub fn is_read_directly(&self, weight: &str) -> bool {
        self.locate(weight).is_some_and(|located| located.is_in(|entry| &entry.transformers.read_directly))
    }

    /// Whether the tensor belongs to the layers that predict further tokens, which transformers skips.
    pub(crate) fn is_mtp(&self, tensor: &str) -> bool {
        let depth = config::stated(self.config, "num_hidden_layers").and_then(|depth| depth.as_u64());
        let has_extra_layers =
            config::stated(self.config, "num_nextn_predict_layers").is_some_and(|count| count != 0);
        let is_beyond = |layer: u32| has_extra_layers && depth.is_some_and(|depth| u64::from(layer) >= depth);
        tensor.split('.').any(|segment| segment == "mtp")
            || roles::layer_of(tensor).is_some_and(is_beyond)
            || self.architecture.as_ref().is_some_and(|architecture| architecture.is_mtp(tensor))
    }

    pub(crate) fn is_probed_in_vllm(&self) -> bool {
        self.in_vllm.as_ref().is_some_and(|class| class.vllm == Some(InVllm::Probed))
    }

    /// The matrix that vLLM makes of `weight` and others, if it does.
    pub(crate) fn fused(&self, weight: &str) -> Option<Fused> {
        let module = names::module_of(weight);
        let located = roles::expert(module).is_none().then(|| self.locate(weight)).flatten();
        if let Some(located) = &located {
            if let Some(parts) =
                located.entry.vllm.fused.iter().find(|parts| parts.contains(&located.template))
            {
                let group = architecture::numbered_as(&parts[0], &located.name);
                return Some(Fused { group, is_last: parts.last() == Some(&located.template) });
            }
            if self.is_probed_in_vllm() && known_role(located).is_some() && !self.is_unread_by_vllm(weight) {
                return None;
            }
        }
        let (scope, last) = names::split_last(module);
        let packed = self.in_vllm.iter().flat_map(|class| &class.packed);
        let mut spellings = packed.chain(roles::fused_modules().values().flatten());
        let parts = spellings.find(|parts| parts.iter().any(|part| part == last))?;
        Some(Fused {
            group: format!("{scope}{}", parts[0]),
            is_last: parts.last().is_some_and(|part| part == last),
        })
    }

    /// Whether vLLM knows the weight under another name than this.
    pub(crate) fn is_unread_by_vllm(&self, weight: &str) -> bool {
        let Some(architecture) = &self.architecture else { return false };
        let unread = &architecture.entry.vllm.unread;
        !unread.is_empty() && unread.contains(&architecture::template(names::module_of(weight)))
    }

    /// The same for all weights that must share a global scale, since some server fuses them.
    pub(crate) fn scale_group(&self, weight: &str) -> String {
        self.fused(weight)
            .map_or_else(|| roles::siblings(names::module_of(weight)).remove(0), |fused| fused.group)
    }
}
