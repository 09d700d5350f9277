//! Finds the quantisation blocks, wherever loaders look for them.

use serde_json::{Map, Value};

use crate::block::{Block, Scope};
use crate::findings::{Fault, Findings, clipped};
use crate::subject::{CONFIG_FILE, GPTQ_FILE, MODELOPT_FILE, PARAMS_FILE, Subject};

const USUAL_KEY: &str = "quantization_config";
const KEYS: [&str; 3] = [USUAL_KEY, "compression_config", "quantization"];
const TEXT_CONFIGS: [&str; 4] = ["text_config", "llm_config", "language_config", "thinker_config"];

pub(crate) fn blocks(subject: &Subject, findings: &mut Findings) -> Vec<Block> {
    let mut blocks = Vec::new();
    if let Some(config) = subject.config {
        search(config, CONFIG_FILE, "", Scope::Whole, &mut blocks);
    }
    for file in [PARAMS_FILE, MODELOPT_FILE, GPTQ_FILE] {
        match (file, subject.side_files.get(file)) {
            (_, None) => {}
            // Other programs keep unrelated files under this name, so only Mistral's form is read.
            (PARAMS_FILE, Some(Ok(Value::Object(params)))) => {
                search(params, file, "", Scope::Whole, &mut blocks)
            }
            (PARAMS_FILE, Some(_)) => {}
            (_, Some(Err(error))) => findings.fault(file, Fault::malformed(error)),
            (MODELOPT_FILE, Some(Ok(value))) => {
                let inner = block(file.into(), value.get("quantization").unwrap_or(value), Scope::Whole);
                blocks.push(Block { method: Some("modelopt".into()), is_modelopt_export: true, ..inner });
            }
            (_, Some(Ok(value))) => {
                let mut found = block(file.into(), value, Scope::Whole);
                found.method.get_or_insert("gptq".into());
                blocks.push(found);
            }
        }
    }
    for key in KEYS {
        // A header may hold free text under these keys, such as `fp8`.
        let value = subject.metadata.get(key).and_then(|text| serde_json::from_str(text).ok());
        if let Some(value @ Value::Object(_)) = &value {
            blocks.push(block(format!("the header's `{key}`"), value, Scope::Whole));
        }
    }
    blocks
}

/// Collects the blocks of `config`, and of the configs nested in it. `path` ends in a dot, or is empty.
fn search(config: &Map<String, Value>, file: &str, path: &str, scope: Scope, blocks: &mut Vec<Block>) {
    for (key, value) in config {
        let is_block = KEYS.contains(&key.as_str());
        if is_block && (value.is_object() || (key == USUAL_KEY && !value.is_null())) {
            let is_usual_place = path.is_empty() && key == USUAL_KEY;
            let place = if is_usual_place { file.into() } else { format!("`{path}{key}` in {file}") };
            blocks.push(block(place, value, scope));
        } else if let Some(nested) = value.as_object().filter(|_| key.ends_with("_config")) {
            let is_text = scope != Scope::OtherPart && TEXT_CONFIGS.contains(&key.as_str());
            let scope = if is_text { Scope::Text } else { Scope::OtherPart };
            search(nested, file, &format!("{path}{}.", clipped(key)), scope, blocks);
        }
    }
}

fn block(place: String, outer: &Value, scope: Scope) -> Block {
    // ModelOpt nests its keys under `quantization`, and early compressed-tensors under the usual key.
    let mut value = outer.clone();
    for key in ["quantization", USUAL_KEY] {
        if let (Some(fields), Some(nested)) = (value.as_object_mut(), outer[key].as_object()) {
            fields.remove(key);
            fields.extend(nested.clone());
        }
    }
    let is_modelopt_export = value["producer"]["name"] == "modelopt";
    let method = if value["load_in_8bit"] == true || value["load_in_4bit"] == true {
        Some("bitsandbytes")
    } else {
        value["quant_method"].as_str().or(is_modelopt_export.then_some("modelopt"))
    };
    Block { place, method: method.map(str::to_owned), scope, is_modelopt_export, value }
}
