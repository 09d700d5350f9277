//! The modules that a loader would find weights for.

use safetensors::Dtype;

use crate::findings::{Findings, Reason};
use crate::roles::{self, HEAD, Role};
use crate::subject::{Subject, TensorInfo};
use crate::weight::Weight;

/// The tensors that a known layout may keep in a module.
const KNOWN_LEAVES: [&str; 33] = [
    "weight",
    "bias",
    "weight_packed",
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
    "weight_scale_fp8",
    "weight_global_scale",
    "weight_shape",
    "weight_zero_point",
    "weight_format",
    "weight._data",
    "weight._data._data",
    "weight._scale",
    "weight._shift",
    "weight.absmax",
    "weight.quant_map",
    "weight.nested_absmax",
    "weight.nested_quant_map",
    "scale",
    "scale_weight",
    "scale_input",
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "output_scale",
    "activation_scale",
    "comfy_quant",
    "qweight",
    "qzeros",
    "scales",
    "g_idx",
    "SCB",
];

/// A module with a matrix, or a stack of them.
#[derive(Debug)]
pub(crate) struct Module<'a> {
    pub name: &'a str,
    pub role: Role,
    /// `None` if the weight is plain.
    pub weight: Option<Weight<'a>>,
}

pub(crate) struct Model<'a> {
    pub subject: &'a Subject<'a>,
    /// Sorted by name.
    pub modules: Vec<Module<'a>>,
}

impl<'a> Model<'a> {
    /// Finds the modules. Tensors that look quantised, but fit no known layout, are listed as not checked.
    /// `compressed` has the modules whose weights are in DF11 groups.
    pub fn read(subject: &'a Subject<'a>, compressed: &'a [String], findings: &mut Findings) -> Model<'a> {
        let model_type = subject.model_type();
        let mut modules = Vec::new();
        for (&name, &tensor) in &subject.tensors {
            let weight =
                if tensor.is_wide_float() { None } else { Weight::with_codes(name, tensor, subject) };
            let module = match &weight {
                Some(weight) => weight.module,
                None if is_stack(name, tensor) => name.strip_suffix(".weight").unwrap_or(name),
                None if tensor.shape.len() == 2 && name.ends_with(".weight") => {
                    &name[..name.len() - ".weight".len()]
                }
                None => {
                    if looks_like_codes(name, tensor) {
                        findings.skip_name("tensors", Reason::UnknownTensors, name);
                    }
                    continue;
                }
            };
            if !tensor.is_wide_float() {
                let unknown = unknown_companions(module, subject);
                for companion in &unknown {
                    findings.skip_name("tensors", Reason::UnknownTensors, companion);
                }
                // An unknown companion may be the scale, so the weight cannot be called plain.
                if weight.is_none() && !unknown.is_empty() {
                    continue;
                }
            }
            let role = if is_stack(name, tensor) { Role::Stack } else { Role::of_matrix(module, model_type) };
            modules.push(Module { name: module, role, weight });
        }
        for name in compressed {
            modules.push(Module { name, role: Role::of_matrix(name, model_type), weight: None });
        }
        // A tied head is a Linear of the model, though the files hold no weight for it.
        let is_tied = subject.config_value("tie_word_embeddings").is_some_and(|tied| tied == true);
        let has = |role: Role| modules.iter().any(|module| module.role == role);
        if is_tied && has(Role::Embedding) && !has(Role::Head) {
            modules.push(Module { name: HEAD, role: Role::Head, weight: None });
        }
        modules.sort_by_key(|module| module.name);
        Model { subject, modules }
    }

    pub fn module(&self, name: &str) -> Option<&Module<'a>> {
        let index = self.modules.binary_search_by_key(&name, |module| module.name).ok()?;
        Some(&self.modules[index])
    }

    pub fn weight(&self, module: &str) -> Option<&Weight<'a>> {
        self.module(module)?.weight.as_ref()
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weight<'a>> {
        self.modules.iter().filter_map(|module| module.weight.as_ref())
    }
}

impl Module<'_> {
    /// The names that a config may know this module by: the file's, then those that loaders give it.
    pub fn spellings(&self) -> Vec<String> {
        let mut names = vec![self.name.to_owned()];
        if self.role == Role::Head && self.name != HEAD && self.weight.is_none() {
            names.push(HEAD.into());
        }
        // transformers replaces the module that holds a stack, and vLLM looks up the first expert.
        if let (Role::Stack, Some((parent, _))) = (self.role, self.name.rsplit_once('.')) {
            names.push(parent.into());
            names.push(format!("{parent}.0.gate_proj"));
        }
        // transformers moves the parts of a multimodal model under `model.` as it loads them.
        if let Some(rest) = self.name.strip_prefix("language_model.model.") {
            names.push(format!("model.language_model.{rest}"));
        } else if roles::is_in_tower(self.name) && !self.name.starts_with("model.") {
            names.push(format!("model.{}", self.name));
        }
        names
    }
}

fn is_stack(name: &str, tensor: TensorInfo) -> bool {
    const ENDINGS: [&str; 4] =
        ["experts.gate_up_proj", "experts.down_proj", "input_linear.weight", "output_linear.weight"];
    let name = name.strip_suffix("_packed").unwrap_or(name);
    tensor.shape.len() == 3 && ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Whether a tensor is a matrix of narrow numbers that is no scale, zero point or DF11 table.
fn looks_like_codes(name: &str, tensor: TensorInfo) -> bool {
    let is_narrow = tensor.dtype.bitsize() <= 8 || matches!(tensor.dtype, Dtype::I32 | Dtype::U32);
    let leaf = roles::last_segment(name);
    let is_companion = leaf.contains("scale") || leaf.contains("zero") || ["luts", "_shift"].contains(&leaf);
    is_narrow && tensor.dtype != Dtype::BOOL && tensor.shape.len() >= 2 && !is_companion
}

/// The tensors of `module` itself, not of its children, that no known layout has.
fn unknown_companions<'a>(module: &str, subject: &Subject<'a>) -> Vec<&'a str> {
    let prefix = format!("{module}.");
    let is_unknown = |name: &&str| {
        let leaf = &name[prefix.len()..];
        let is_own = !leaf.contains('.') || leaf.starts_with("weight.");
        is_own && !KNOWN_LEAVES.contains(&leaf) && !leaf.starts_with("weight.quant_state.")
    };
    subject.names_from(&prefix).filter(is_unknown).collect()
}
