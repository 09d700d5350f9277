//! Methods whose blocks the audit does not read. They are named, and not judged.

use crate::block::Block;
use crate::findings::{Fault, Findings, Reason, clipped};
use crate::model::Model;
use crate::weight::Layout;

/// The one layout that the loader of each of these methods reads.
const LAYOUTS: [(&str, Layout); 4] = [
    ("gptq", Layout::GptqOrAwq),
    ("awq", Layout::GptqOrAwq),
    ("bitsandbytes", Layout::Bitsandbytes),
    ("mxfp4", Layout::GptOss),
];

/// Real methods whose blocks have the keys of a method that the audit reads.
const KIN: [&str; 8] = [
    "compressed_tensors",
    "sparseml",
    "mxfp8",
    "w4afp8",
    "deepseek_v4_fp8",
    "modelopt_fp4",
    "modelopt_fp8",
    "modelopt_mxfp8",
];

pub(super) fn borrows_keys(block: &Block) -> bool {
    block.method.as_deref().is_some_and(|method| KIN.contains(&method))
}

pub(super) fn check(block: &Block, model: &Model) -> Result<Findings, Fault> {
    let mut findings = Findings::default();
    let Some(method) = &block.method else {
        // MLX and Mistral name no method, but their tensors are in no layout that needs one.
        let needs_method = |layout: Layout| !layout.is_quanto() && layout != Layout::ComfyLegacy;
        if model.weights().any(|weight| needs_method(weight.layout)) {
            return Err(Fault::MissingKey("quant_method"));
        }
        findings.skip(&format!("{}, whose block has no quant_method", block.place), Reason::UnknownMethod);
        return Ok(findings);
    };
    findings.skip(&format!("quant_method `{}` in {}", clipped(method), block.place), Reason::UnknownMethod);
    if let Some((_, layout)) = LAYOUTS.iter().find(|(known, _)| known == method) {
        for weight in model.weights().filter(|weight| weight.layout != *layout) {
            findings.fault_in(&block.place, weight.mismatch("quant_method", method), weight.module);
        }
    }
    Ok(findings)
}
