//! optimum-quanto's map, in a file or in the header, and the block that diffusers uses in its place.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use crate::block::{Block, parse, skip_unknown_keys};
use crate::findings::{Fault, Findings, Reason, clipped};
use crate::model::Model;
use crate::roles::last_segment;
use crate::subject::{QUANTO_FILE, QUANTO_HEADER_KEY, QUANTO_README_FILE, Subject};
use crate::weight::{Layout, Weight};

const NONE: &str = "none";
const LIST_KEY: &str = "modules_to_not_convert";
const ACTIVATIONS: [&str; 6] =
    [NONE, "qint8", "qfloat8", "qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2"];

#[derive(Deserialize)]
struct Entry<'a> {
    weights: &'a str,
    activations: &'a str,
}

/// Checks every map that the checkpoint has, since each loader reads another.
pub(super) fn check_maps(model: &Model, has_block: bool, findings: &mut Findings) {
    let subject = model.subject;
    let has_weights = model.weights().any(|weight| weight.layout.is_quanto());
    // The other names are only a habit, so such a file counts only if there are weights that need it.
    let needs_other_file = has_weights && !subject.side_files.contains_key(QUANTO_FILE);
    let is_map = |name: &str| {
        let is_other_file =
            name == QUANTO_README_FILE || (subject.is_lone_file && name.ends_with("_map.json"));
        name == QUANTO_FILE || (needs_other_file && is_other_file)
    };
    let mut has_map = false;
    for (name, contents) in subject.side_files.iter().filter(|(name, _)| is_map(name)) {
        has_map = true;
        check_map(name, contents.as_ref().map_err(Fault::malformed), model, findings);
    }
    if let Some(text) = subject.metadata.get(QUANTO_HEADER_KEY) {
        has_map = true;
        check_map(
            "the quanto map in the header",
            decode(text).as_ref().map_err(Fault::clone),
            model,
            findings,
        );
    }
    if has_map || has_block {
        return;
    }
    for weight in model.weights().filter(|weight| weight.layout.is_quanto()) {
        if subject.is_lone_file {
            findings.skip_name("quantised modules", Reason::NoQuantoMap, weight.module);
        } else {
            findings.fault_in("the folder", Fault::Undeclared(QUANTO_FILE), weight.module);
        }
    }
}

fn decode(text: &str) -> Result<Value, Fault> {
    let bytes = BASE64_STANDARD.decode(text).map_err(Fault::malformed)?;
    serde_json::from_slice(&bytes).map_err(Fault::malformed)
}

fn check_map(place: &str, contents: Result<&Value, Fault>, model: &Model, findings: &mut Findings) {
    let parsed = contents.and_then(|value| Ok((value, parse::<BTreeMap<&str, Entry>>(value)?)));
    let (value, map) = match parsed {
        Ok(parsed) => parsed,
        Err(fault) => return findings.fault(place, fault),
    };
    findings.note_compared(place);
    for (module, entry) in &map {
        skip_unknown_keys(&value[module], &["weights", "activations"], place, findings);
        if let Err(fault) = check_entry(module, entry, model) {
            findings.fault_in(place, fault, &clipped(module));
        }
    }
    for weight in
        model.weights().filter(|weight| weight.layout.is_quanto() && !map.contains_key(weight.module))
    {
        findings.fault_in(place, Fault::LeftOut(weight.layout.name()), weight.module);
    }
}

fn check_entry(module: &str, entry: &Entry, model: &Model) -> Result<(), Fault> {
    let subject = model.subject;
    match model.weight(module) {
        Some(weight) => weight.require(has_qtype(weight, entry.weights), "weights", entry.weights)?,
        // A LayerNorm is in the map for the sake of its activations.
        None if entry.weights == NONE => {}
        None if subject.tensor(module, ".weight").is_some() => return Err(Fault::NotQuantized),
        None => return Err(Fault::NoSuchModule),
    }
    if !ACTIVATIONS.contains(&entry.activations) {
        return Err(Fault::wrong_value("activations", entry.activations, "none or a qtype of 8 bits"));
    }
    if entry.activations != NONE && !is_calibrated(module, subject) {
        return Err(Fault::Uncalibrated);
    }
    Ok(())
}

fn has_qtype(weight: &Weight, qtype: &str) -> bool {
    // Each row of scales has a row of codes, and those are packed along axis 0, 2 or 4 in a byte.
    let packs = |per_byte: usize| {
        let rows = weight.scales.shape.first().copied().unwrap_or(1);
        weight.codes.shape.first() == Some(&rows.div_ceil(per_byte))
    };
    match (weight.layout, qtype) {
        (Layout::Quanto, "qfloat8" | "qfloat8_e4m3fn") => weight.codes.dtype == Dtype::F8_E4M3,
        (Layout::Quanto, "qfloat8_e4m3fnuz") => weight.codes.dtype == Dtype::F8_E4M3FNUZ,
        (Layout::Quanto, "qfloat8_e5m2") => weight.codes.dtype == Dtype::F8_E5M2,
        (Layout::Quanto, "qint8") => weight.codes.dtype == Dtype::I8,
        (Layout::QuantoPacked, "qint4") => packs(2),
        (Layout::QuantoPacked, "qint2") => packs(4),
        _ => false,
    }
}

/// quanto leaves both activation scales at 1 until it has seen data.
fn is_calibrated(module: &str, subject: &Subject) -> bool {
    let has_moved = |leaf: &str| {
        let name = format!("{module}.{leaf}");
        let one: &[u8] = match subject.tensors.get(name.as_str()).map(|scale| scale.dtype) {
            Some(Dtype::BF16) => &[0x80, 0x3f],
            Some(Dtype::F16) => &[0x00, 0x3c],
            Some(_) => &[0, 0, 0x80, 0x3f],
            None => return false,
        };
        subject.bytes(&name).is_none_or(|bytes| bytes != one)
    };
    has_moved("input_scale") || has_moved("output_scale")
}

/// diffusers calls the key `weights_dtype`, and transformers `weights`. Both default to int8.
pub(super) fn check_block(block: &Block, model: &Model) -> Result<Findings, Fault> {
    let stated = block.value["weights_dtype"].as_str().or(block.value["weights"].as_str()).unwrap_or("int8");
    let qtype = format!("q{stated}");
    let mut findings = Findings::default();
    findings.note_compared(&block.place);
    let mut known = vec!["quant_method", "weights_dtype", "weights"];
    if block.value.get("weights_dtype").is_some() {
        known.push(LIST_KEY);
        check_list_of_diffusers(block, model, &mut findings)?;
    }
    skip_unknown_keys(&block.value, &known, &block.place, &mut findings);
    for weight in model.weights().filter(|weight| !has_qtype(weight, &qtype)) {
        let fault = if weight.layout.is_quanto() {
            weight.mismatch("weights_dtype", stated)
        } else {
            weight.mismatch("quant_method", "quanto")
        };
        findings.fault_in(&block.place, fault, weight.module);
    }
    Ok(findings)
}

/// diffusers replaces every Linear whose name within its parent is not in the list, so a dotted entry matches nothing.
fn check_list_of_diffusers(block: &Block, model: &Model, findings: &mut Findings) -> Result<(), Fault> {
    let listed: BTreeSet<&str> = match &block.value[LIST_KEY] {
        Value::Null => BTreeSet::new(),
        Value::String(one) => BTreeSet::from([one.as_str()]),
        list => parse(list)?,
    };
    // A matrix is surely a Linear's if its like in another block is quantised. Blocks differ in their first number.
    let in_any_block = |module: &str| {
        let mut segments: Vec<&str> = module.split('.').collect();
        if let Some(number) = segments.iter_mut().find(|segment| segment.parse::<u32>().is_ok()) {
            *number = "";
        }
        segments.join(".")
    };
    let quantized: BTreeSet<String> = model.weights().map(|weight| in_any_block(weight.module)).collect();
    for module in &model.modules {
        match (&module.weight, listed.contains(last_segment(module.name))) {
            (Some(weight), true) => {
                findings.fault_in(&block.place, Fault::LeftOut(weight.layout.name()), module.name)
            }
            (None, false) if quantized.contains(&in_any_block(module.name)) => {
                findings.fault_in(&block.place, Fault::NotQuantized, module.name)
            }
            (None, false) => findings.skip_name(
                "plain matrices that no list names",
                Reason::DependsOnModelCode,
                module.name,
            ),
            _ => {}
        }
    }
    Ok(())
}
