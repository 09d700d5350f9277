//! One file for each loader's way of declaring quantised weights.

mod comfy;
mod compressed_tensors;
mod deepseek;
mod df11;
mod fine_grained;
mod foreign;
mod hybrid;
mod modelopt;
mod quanto;
mod tier;
mod undeclared;

use crate::block::{Block, Scope};
use crate::findings::{Fault, Findings, Reason, clipped};
use crate::locate;
use crate::model::Model;

/// A kind of block that the audit can judge.
struct Convention {
    method: &'static str,
    /// A key that only blocks of this kind have.
    signature: &'static str,
    /// The error is a fault that keeps the loader from reading the block at all.
    check: fn(&Block, &Model) -> Result<Findings, Fault>,
}

const CONVENTIONS: [Convention; 4] = [
    Convention { method: "compressed-tensors", signature: "config_groups", check: compressed_tensors::check },
    Convention { method: "fp8", signature: "activation_scheme", check: fine_grained::check },
    Convention { method: "modelopt", signature: "quant_algo", check: check_modelopt },
    Convention { method: "quanto", signature: "weights_dtype", check: quanto::check_block },
];

pub(crate) fn check(model: &Model, findings: &mut Findings) {
    let blocks = locate::blocks(model.subject, findings);
    for block in &blocks {
        match check_block(block, model) {
            Ok(found) => findings.merge(found),
            Err(fault) => findings.fault(&block.place, fault),
        }
    }
    let marked_for_comfy = comfy::check(model, findings);
    let has_native_config = deepseek::check(model, !blocks.is_empty(), findings);
    if blocks.is_empty() && !has_native_config {
        undeclared::check(model, &marked_for_comfy, findings);
    }
    let has_quanto_block = blocks.iter().any(|block| block.method.as_deref() == Some("quanto"));
    quanto::check_maps(model, has_quanto_block, findings);
    tier::check(model, blocks.iter().any(hybrid::is_hybrid), findings);
    df11::check(model.subject, findings);
}

fn check_block(block: &Block, model: &Model) -> Result<Findings, Fault> {
    if block.scope == Scope::OtherPart && model.weights().next().is_some() {
        let mut findings = Findings::default();
        findings.skip(&block.place, Reason::DependsOnModelCode);
        return Ok(findings);
    }
    let method = block.method.as_deref();
    if let Some(convention) = CONVENTIONS.iter().find(|convention| method == Some(convention.method)) {
        return (convention.check)(block, model);
    }
    // A block that would be sound under a known method, and has that method's keys, is misnamed.
    let would_be_sound = |convention: &&Convention| {
        block.value.get(convention.signature).is_some()
            && (convention.check)(block, model).is_ok_and(|found| found.problems().next().is_none())
    };
    let may_be_misnamed = model.weights().next().is_some() && !foreign::borrows_keys(block);
    match (method, CONVENTIONS.iter().filter(|_| may_be_misnamed).find(would_be_sound)) {
        (Some(method), Some(meant)) => Err(Fault::wrong_value("quant_method", clipped(method), meant.method)),
        _ => foreign::check(block, model),
    }
}

fn check_modelopt(block: &Block, model: &Model) -> Result<Findings, Fault> {
    if hybrid::is_hybrid(block) { hybrid::check(block, model) } else { modelopt::check(block, model) }
}
