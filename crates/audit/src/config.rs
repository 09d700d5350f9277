//! What config.json says outside its quantisation blocks.

use serde_json::{Map, Value};

use crate::findings::{Fault, Findings, Reason, clipped};
use crate::model::Model;
use crate::roles::Role;
use crate::subject::CONFIG_FILE;

const TIED: &str = "tie_word_embeddings";

/// The top-level keys that the conventions judge.
const DECLARATIONS: [&str; 5] =
    ["quantization_config", "compression_config", "quantization", "dfloat11_config", "expert_dtype"];

pub(crate) fn check(model: &Model, findings: &mut Findings) {
    let Some(config) = model.subject.config else { return };
    check_tied_head(model, findings);
    // A manifest answers for the keys that were only copied from the source, and for a source that had none.
    if !model.subject.has_manifest {
        check_copied_keys(config, findings);
        if model.subject.tensors.is_empty() {
            findings.fault(CONFIG_FILE, Fault::NoTensors);
        }
    }
}

/// A loader replaces a tied head by the embedding, so it would discard a quantised one.
fn check_tied_head(model: &Model, findings: &mut Findings) {
    let is_tied = model.subject.config_value(TIED).is_some_and(|tied| tied == true);
    let mut embeddings = model.modules.iter().filter(|module| module.role == Role::Embedding);
    if !is_tied || !embeddings.any(|embedding| embedding.weight.is_none()) {
        return;
    }
    for head in model.modules.iter().filter(|module| module.role == Role::Head && module.weight.is_some()) {
        let fault = Fault::wrong_value(TIED, true, "false for a quantised head");
        findings.fault_in(CONFIG_FILE, fault, head.name);
    }
}

fn check_copied_keys(config: &Map<String, Value>, findings: &mut Findings) {
    if config.is_empty() {
        findings.fault(CONFIG_FILE, Fault::Empty);
    }
    for key in config.keys().filter(|key| !DECLARATIONS.contains(&key.as_str())) {
        findings.skip_name("the other keys of config.json", Reason::Architecture, &clipped(key));
    }
}
