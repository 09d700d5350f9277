//! What kind of module a name stands for. A header cannot tell an Embedding from a Linear.

/// What a loader takes a module for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Linear,
    /// The output head, which loaders call `lm_head` whatever the file calls it.
    Head,
    /// All experts of a layer in one tensor.
    Stack,
    Embedding,
    /// A norm or GPT-2's Conv1D, which no loader quantises.
    Other,
    /// A Linear in some models or loaders only: a router, or a part of the multi-token predictor.
    Uncertain,
}

pub(crate) const HEAD: &str = "lm_head";

const HEADS: [&str; 4] = [HEAD, "head", "embed_out", "output"];
const EMBEDDINGS: [&str; 6] = ["wte", "wpe", "shared", "emb", "relative_attention_bias", "codebook"];
/// The model types whose layers are Conv1D, one on each line. The audit keeps its own list, apart from the writer's facts.
const CONV1D_MODELS: &str = include_str!("../conv1d.txt");
const CONV1D: [&str; 4] = ["c_attn", "q_attn", "c_proj", "c_fc"];
const TOWERS: [&str; 8] = [
    "visual",
    "vision_tower",
    "vision_model",
    "vision_encoder",
    "audio_tower",
    "multi_modal_projector",
    "mm_projector",
    "vision_language_adapter",
];

impl Role {
    /// The role of a module that holds one matrix.
    pub fn of_matrix(module: &str, model_type: &str) -> Role {
        let last = last_segment(module);
        let last_word = module.rsplit('.').find(|segment| segment.parse::<u32>().is_err()).unwrap_or(last);
        let is_router =
            ["gate", "shared_expert_gate", "wg"].contains(&last) || has_segment(module, &["router"]);
        let is_conv1d = CONV1D.contains(&last) && CONV1D_MODELS.lines().any(|known| known == model_type);
        let is_embedding =
            last.contains("embed") || last.ends_with("_emb") || last_word.ends_with("embeddings");
        if is_router || has_segment(module, &["mtp", "eh_proj", "shared_head"]) {
            Role::Uncertain
        } else if HEADS.contains(&last) && layer_free(module) {
            Role::Head
        } else if is_embedding || EMBEDDINGS.contains(&last) {
            Role::Embedding
        } else if is_conv1d || last.to_ascii_lowercase().contains("norm") {
            Role::Other
        } else {
            Role::Linear
        }
    }
}

fn layer_free(module: &str) -> bool {
    module.split('.').all(|segment| segment.parse::<u32>().is_err())
}

pub(crate) fn last_segment(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

pub(crate) fn has_segment(name: &str, segments: &[&str]) -> bool {
    name.split('.').any(|segment| segments.contains(&segment))
}

/// Whether `module` belongs to the image or audio encoder of a multimodal model.
pub(crate) fn is_in_tower(module: &str) -> bool {
    has_segment(module, &TOWERS)
}

/// A routed expert's place in its model.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expert<'a> {
    /// The layer's number as the name spells it. An expert under `mtp` has none.
    pub layer: Option<&'a str>,
    pub number: usize,
}

impl Expert<'_> {
    /// The expert that a module such as `model.layers.3.mlp.experts.7.up_proj` belongs to.
    pub fn of(module: &str) -> Option<Expert<'_>> {
        let (scope, rest) = module.split_once(".experts.")?;
        let number = rest.split_once('.')?.0.parse().ok()?;
        let outside_mtp = scope.split('.').take_while(|segment| *segment != "mtp");
        let layer = outside_mtp.skip_while(|segment| *segment != "layers").nth(1);
        Some(Expert { layer, number })
    }
}
