//! mxfp8_tier.json: the modules that a hybrid's loader serves as MXFP8.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;

use crate::block::{parse, skip_unknown_keys};
use crate::findings::{Fault, Findings, Reason, clipped};
use crate::model::{Model, Module};
use crate::subject::TIER_FILE;
use crate::weight::Layout;

/// The names that a server gives to fused modules, each with one spelling of its parts.
const FUSED: [(&str, &[&str]); 4] = [
    ("gate_up_proj", &["gate_proj", "up_proj"]),
    ("gate_up_proj", &["w1", "w3"]),
    ("qkv_proj", &["q_proj", "k_proj", "v_proj"]),
    ("fused_qkv_a_proj", &["q_a_proj", "kv_a_proj_with_mqa"]),
];

#[derive(Deserialize)]
struct Tier<'a> {
    #[serde(borrow)]
    module_prefixes: Vec<&'a str>,
}

/// The modules under each name that the loader looks up.
type ByKey<'a> = HashMap<&'a str, Vec<&'a Module<'a>>>;

pub(super) fn check(model: &Model, is_hybrid: bool, findings: &mut Findings) {
    let has_mxfp8 = model.modules.iter().any(is_mxfp8);
    let outcome = match model.subject.side_files.get(TIER_FILE) {
        None if is_hybrid => return findings.skip("the MXFP8 tier", Reason::NoTier),
        None => return,
        Some(_) if !is_hybrid && !has_mxfp8 => return findings.skip(TIER_FILE, Reason::TierWithoutHybrid),
        Some(Err(error)) => Err(Fault::malformed(error)),
        Some(Ok(value)) => {
            skip_unknown_keys(value, &["module_prefixes"], TIER_FILE, findings);
            parse(value)
        }
    };
    match outcome {
        Ok(tier) => compare(&tier, model, is_hybrid, findings),
        Err(fault) => findings.fault(TIER_FILE, fault),
    }
}

fn compare(tier: &Tier, model: &Model, is_hybrid: bool, findings: &mut Findings) {
    findings.note_compared(TIER_FILE);
    let mut by_key = ByKey::new();
    for module in &model.modules {
        by_key.entry(key_of(module.name)).or_default().push(module);
    }
    // A dense tier that is stored plain becomes MXFP8 at load, so any plain module may be listed.
    let is_stored_plain = !model.modules.iter().any(is_mxfp8);
    if is_stored_plain {
        findings.skip("which plain modules the tier should list", Reason::NotRecorded);
    }
    // Beside another block, a tier may stem from one of several conversions. A manifest then answers for it.
    let must_be_exact = is_hybrid || !model.subject.has_manifest;
    let mut listed = HashSet::new();
    for entry in &tier.module_prefixes {
        let Some(keys) = resolve(entry, &by_key) else {
            findings.fault_in(TIER_FILE, Fault::NoSuchModule, &clipped(entry));
            continue;
        };
        for key in keys {
            let modules = &by_key[key];
            if !listed.insert(key) || modules.iter().any(|module| is_mxfp8(module)) {
                continue;
            }
            let module = modules[0];
            match &module.weight {
                None if is_stored_plain => {}
                // A later `quantize` may have stored only some of such a tier as MXFP8.
                None if is_hybrid && model.subject.has_manifest => findings.skip_name(
                    "which plain modules the tier should list",
                    Reason::NotRecorded,
                    module.name,
                ),
                _ if !must_be_exact => findings.skip_name(TIER_FILE, Reason::TierWithoutHybrid, module.name),
                None => findings.fault_in(TIER_FILE, Fault::NotQuantized, module.name),
                Some(weight) if weight.layout == Layout::EarlyHybrid => {}
                Some(weight) => findings.fault_in(TIER_FILE, weight.mismatch("tier", "mxfp8"), module.name),
            }
        }
    }
    for module in
        model.modules.iter().filter(|module| is_mxfp8(module) && !listed.contains(key_of(module.name)))
    {
        if must_be_exact {
            findings.fault_in(TIER_FILE, Fault::LeftOut(Layout::Mxfp8.name()), module.name);
        } else {
            findings.skip_name(TIER_FILE, Reason::TierWithoutHybrid, module.name);
        }
    }
}

fn is_mxfp8(module: &Module) -> bool {
    module.weight.as_ref().is_some_and(|weight| weight.layout == Layout::Mxfp8)
}

/// The loader drops everything before the segment `layers`, and looks the rest up exactly.
fn key_of(module: &str) -> &str {
    match module.find(".layers.") {
        Some(dot) if !module.starts_with("layers.") => &module[dot + 1..],
        _ => module,
    }
}

/// The keys that an entry stands for: its own, or those of all the parts of a fused module.
fn resolve<'a>(entry: &str, by_key: &ByKey<'a>) -> Option<Vec<&'a str>> {
    let find = |key: &str| by_key.get_key_value(key).map(|(key, _)| *key);
    if let Some(key) = find(entry) {
        return Some(vec![key]);
    }
    FUSED.iter().find_map(|(fused, parts)| {
        let scope = entry.strip_suffix(fused)?;
        parts.iter().map(|part| find(&format!("{scope}{part}"))).collect()
    })
}
