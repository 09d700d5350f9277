//! The list of modules that a config block tells its loader to leave alone.
//!
//! A loader looks a module up under its own name for it, which may not be the file's. The list has both.

use std::collections::BTreeSet;

use ckptforge_engine::names;

use crate::architecture::{self, Architecture, is_unnumbered};
use crate::block::{EXCLUSION_KEYS, Object};
use crate::model::Model;
use crate::modules::{Modules, known_role};
use crate::roles::{self, Role};
use crate::stacks::{self, Stack};

/// How a block's readers match its lists.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Matching {
    /// By whole names, which transformers does not rename. Further spellings can do no harm.
    Whole,
    /// By parts of names too, so a shorter spelling could reach other modules.
    Partial,
}

/// Every module that a loader could take for a Linear, and that is not quantised.
pub(crate) fn modules(model: &Model, matching: Matching) -> Vec<String> {
    let facts = Modules::of(&model.config);
    let split = split_stacks(model);
    let mut modules: Vec<String> = Vec::new();
    for (name, tensor) in model.plain() {
        let shape = &tensor.spec.shape;
        if let (Some(module), 2) = (names::module_of_weight(name), shape.len()) {
            modules.push(module.into());
            modules.extend(other_names(&facts, name, matching));
        } else if split.contains(name) {
            modules.push(name.clone());
        } else if let Some(stack) = stacks::stack(name, shape, &model.config) {
            // Loaders swap the module that holds the stacks as a whole.
            modules.extend(names::parent(name).map(Into::into));
            modules.extend(names_of_stack(&facts, name, &stack, matching));
        }
    }
    // A tied head is in the model though not in the files, and a loader may rename another head to this.
    let is_head = |name: &String| Role::of(names::module_of(name), &model.config) == Role::Head;
    let has_plain_head = model.tied_head().is_some() || !model.quantized().any(|(name, _)| is_head(name));
    if has_plain_head {
        modules.push(roles::head_module().into());
    }
    if let Some(architecture) = &facts.architecture {
        modules.extend(absent(model, architecture, has_plain_head, matching));
    }
    // Another spelling of a plain module must not be, or hold, a quantised one.
    modules.retain(|module| {
        let scope = format!("{module}.");
        let mut within =
            model.weights.range(scope.clone()..).take_while(|(name, _)| name.starts_with(&scope));
        model.tensor(&names::weight_of(module)).is_some()
            || within.all(|(_, weight)| weight.quantized().is_none())
    });
    modules.sort_by(|a, b| names::natural_order(a, b));
    modules.dedup();
    modules
}

/// The names that loaders have for the module of the matrix `weight`, where those may differ from the file's.
pub(crate) fn other_names(facts: &Modules, weight: &str, matching: Matching) -> Vec<String> {
    let mut found: Vec<String> = roles::mtp_head_name(names::module_of(weight)).into_iter().collect();
    let Some(architecture) = &facts.architecture else { return found };
    // Routed experts that transformers stacks have no module there, and vLLM knows them all by one name.
    if architecture.with_experts().is_some() && roles::expert(weight).is_some_and(|expert| expert.number > 0)
    {
        return found;
    }
    let located = architecture.locate(weight);
    if let Some(expert) = roles::expert(weight).filter(|_| located.is_in(|entry| &entry.experts.stacks)) {
        let scopes = located.entry.vllm.names.get(&located.template).into_iter().flatten();
        let scopes = scopes.map(|scope| architecture::numbered_as(scope, expert.scope));
        found.extend(scopes.map(|scope| format!("{scope}.0.{}", names::module_of(expert.rest))));
        found.extend(names::parent(&located.name).map(Into::into));
        return found;
    }
    found.extend(names_in_vllm(facts, weight));
    // Without a class, whether the base model has a prefix would be a guess.
    let is_placed = architecture.is_named || located.is_renamed;
    if matching == Matching::Whole
        && is_placed
        && known_role(&located) != Some(Role::Embedding)
        && !facts.is_mtp(weight)
    {
        for module in located.modules() {
            found.extend(in_every_class(architecture, module));
        }
    }
    found
}

/// The names under which an ignore list reaches the module of `weight` in vLLM, if the file's does not.
pub(crate) fn names_in_vllm(facts: &Modules, weight: &str) -> Vec<String> {
    let Some(located) = facts.locate(weight) else { return Vec::new() };
    let templates = located.entry.vllm.names.get(&located.template).into_iter().flatten();
    templates.map(|template| architecture::numbered_as(template, &located.name)).collect()
}

/// A module's name in the config's class, and in the others that can load the same file, such as `AutoModel`'s.
fn in_every_class(architecture: &Architecture, module: &str) -> Vec<String> {
    if !architecture.is_named {
        return vec![module.into()];
    }
    let mut spellings = vec![module.to_owned(), architecture.in_base(module).into()];
    let is_wrapped_elsewhere = architecture.entry.classes.values().any(|class| class.prefix.is_some());
    if architecture.class.prefix.is_none() && is_wrapped_elsewhere && module != roles::head_module() {
        spellings.push(format!("{}.{module}", architecture.prefix()));
    }
    spellings
}

/// vLLM looks up a stack by its first expert's modules.
pub(crate) fn names_of_stack(facts: &Modules, name: &str, stack: &Stack, matching: Matching) -> Vec<String> {
    let mut scopes = names_in_vllm(facts, name);
    let mut modules = Vec::new();
    match stack {
        Stack::Divisible(division) => {
            scopes.push(division.scope.clone());
            modules = division.modules.clone();
        }
        Stack::Interleaved => scopes.extend(names::parent(name).map(Into::into)),
        Stack::Whole => {}
    }
    if matching == Matching::Partial {
        return scopes;
    }
    if let Stack::Interleaved = stack {
        // vLLM would rename an entry that ends in one of these modules, as it renames the stacks.
        return scopes.iter().map(|scope| format!(r"re:{}\.\d+\..*", fancy_regex::escape(scope))).collect();
    }
    scopes.iter().flat_map(|scope| modules.iter().map(move |module| format!("{scope}.0.{module}"))).collect()
}

/// The Linears that the class has and the file may lack: tied heads, and such as a pooler that was never saved.
fn absent(
    model: &Model,
    architecture: &Architecture,
    has_plain_head: bool,
    matching: Matching,
) -> Vec<String> {
    let mut modules: Vec<String> =
        architecture.class.tied.keys().filter(|_| has_plain_head).cloned().collect();
    if matching == Matching::Partial {
        let in_vllm =
            architecture.entry.vllm.head_names.iter().filter(|name| has_plain_head && !name.is_empty());
        return modules.into_iter().chain(in_vllm.cloned()).collect();
    }
    let singles =
        architecture.entry.linears.iter().filter(|module| module.contains('.') && !module.contains('*'));
    modules.extend(singles.map(|module| architecture.in_class(&module)));
    let quantized = model.quantized().map(|(name, _)| name).filter(|name| is_unnumbered(name));
    let quantized: BTreeSet<String> = quantized.map(|name| architecture.locate(name).name).collect();
    modules.retain(|module| !quantized.contains(&names::weight_of(module)));
    modules.iter().flat_map(|module| in_every_class(architecture, module)).collect()
}

/// The plain stacks of experts whose module holds quantised weights too.
pub(crate) fn split_stacks(model: &Model) -> BTreeSet<&String> {
    let has_quantized_sibling = |name: &str| {
        let (scope, _) = names::split_last(name);
        let siblings =
            model.weights.range(scope.to_owned()..).take_while(|(name, _)| name.starts_with(scope));
        siblings.into_iter().any(|(_, weight)| weight.quantized().is_some())
    };
    let stacks = model
        .plain()
        .filter(|(name, tensor)| stacks::stack(name, &tensor.spec.shape, &model.config).is_some());
    stacks.map(|(name, _)| name).filter(|name| has_quantized_sibling(name)).collect()
}

/// Replaces every such list in `block` by a true one under `key`.
pub(crate) fn relist(mut block: Object, key: &str, model: &Model, matching: Matching) -> Object {
    block.retain(|other, _| other == key || !EXCLUSION_KEYS.contains(&other.as_str()));
    block.shift_remove("modules_to_convert");
    block.insert(key.into(), modules(model, matching).into());
    block
}
