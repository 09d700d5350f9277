//! Quantised weights that no block describes.

use std::collections::{BTreeMap, BTreeSet};

use crate::findings::{Fault, Findings, Reason};
use crate::model::Model;
use crate::roles::Expert;
use crate::subject::CONFIG_FILE;
use crate::weight::{Layout, Weight};

/// The layouts that one block can describe together, by method.
const METHODS: [&[Layout]; 6] = [
    &[Layout::Fp8, Layout::Mxfp8, Layout::Int8, Layout::PackedInt, Layout::Nvfp4, Layout::Mxfp4],
    &[Layout::FineGrainedFp8, Layout::FineGrainedFp4],
    &[Layout::Mxfp8, Layout::ModelOptNvfp4, Layout::ModelOptMxfp4],
    &[Layout::GptqOrAwq],
    &[Layout::Bitsandbytes],
    &[Layout::GptOss],
];

/// The block is missing if one could describe the weights. Otherwise they count as not checked.
pub(super) fn check(model: &Model, marked_for_comfy: &BTreeSet<&str>, findings: &mut Findings) {
    let needs_block =
        |weight: &&Weight| !weight.layout.is_quanto() && !marked_for_comfy.contains(weight.module);
    // A config with no block is true of a model whose weights are all plain.
    if model.subject.config.is_some() && model.weights().next().is_none() {
        findings.note_compared(CONFIG_FILE);
    }
    let are_all_in = |layouts: &&[Layout]| model.weights().all(|weight| layouts.contains(&weight.layout));
    let is_describable = marked_for_comfy.is_empty() && (METHODS.iter().any(are_all_in) || is_hybrid(model));
    for weight in model.weights().filter(needs_block) {
        match model.subject.config {
            Some(_) if is_describable => {
                findings.fault_in(CONFIG_FILE, Fault::LeftOut(weight.layout.name()), weight.module)
            }
            Some(_) => findings.skip_name("quantised modules", Reason::NoBlockFits, weight.module),
            None => findings.skip_name("quantised modules", Reason::NoConfig, weight.module),
        }
    }
}

/// Whether the weights are a hybrid's: each routed expert in one format, a kept one in every layer,
/// and nothing but MXFP8 elsewhere.
fn is_hybrid(model: &Model) -> bool {
    let mut layers: BTreeMap<Option<&str>, BTreeMap<usize, Layout>> = BTreeMap::new();
    for module in &model.modules {
        let layout = module.weight.as_ref().map(|weight| weight.layout);
        match (Expert::of(module.name), layout) {
            (None, None | Some(Layout::Mxfp8)) => {}
            (Some(expert), Some(layout @ (Layout::Nf3 | Layout::ModelOptNvfp4 | Layout::ModelOptMxfp4))) => {
                if *layers.entry(expert.layer).or_default().entry(expert.number).or_insert(layout) != layout {
                    return false;
                }
            }
            _ => return false,
        }
    }
    layers.values().all(|experts| experts.values().any(|layout| *layout != Layout::Nf3))
}
