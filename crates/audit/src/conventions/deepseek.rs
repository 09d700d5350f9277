//! The config of DeepSeek's own inference code, which has no block: `dtype` and `expert_dtype` say it all.

use serde_json::Value;

use crate::findings::{Fault, Findings, Reason};
use crate::granularity::Granularity;
use crate::model::Model;
use crate::roles;
use crate::subject::CONFIG_FILE;
use crate::weight::{Layout, Weight};

/// Returns whether config.json is in DeepSeek's own form and declares FP8.
pub(super) fn check(model: &Model, has_block: bool, findings: &mut Findings) -> bool {
    let text = |key: &str| model.subject.config_value(key).and_then(Value::as_str);
    let expert_dtype = text("expert_dtype");
    let has_weights = model.weights().next().is_some();
    if !has_block && !has_weights && expert_dtype == Some("fp4") {
        findings.fault(CONFIG_FILE, Fault::wrong_value("expert_dtype", "fp4", "none for plain experts"));
    }
    if has_block || text("dtype") != Some("fp8") {
        return false;
    }
    findings.note_compared(CONFIG_FILE);
    if !has_weights {
        findings.fault(CONFIG_FILE, Fault::wrong_value("dtype", "fp8", "bf16 for plain weights"));
    }
    for weight in model.weights() {
        if let Err(fault) = fits(weight, expert_dtype) {
            findings.fault_in(CONFIG_FILE, fault, weight.module);
        }
    }
    findings.skip("the modules that stay plain under DeepSeek's own config", Reason::DependsOnModelCode);
    true
}

fn fits(weight: &Weight, expert_dtype: Option<&str>) -> Result<(), Fault> {
    let is_expert = roles::has_segment(weight.module, &["experts"]);
    if is_expert && expert_dtype == Some("fp4") {
        let is_fp4 = weight.layout == Layout::FineGrainedFp4 && Granularity::Group(32).fits(weight);
        return weight.require(is_fp4, "expert_dtype", "fp4");
    }
    weight.require(
        weight.layout != Layout::FineGrainedFp4,
        "expert_dtype",
        expert_dtype.unwrap_or("null"),
    )?;
    let has_blocks = Granularity::Block { rows: 128, columns: 128 }.fits(weight);
    weight.require(weight.layout == Layout::FineGrainedFp8 && has_blocks, "dtype", "fp8")
}
