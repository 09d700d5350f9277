//! ComfyUI's declarations: a `comfy_quant` tensor in each module, a table in the header, or the legacy marker.

use std::collections::BTreeSet;

use safetensors::Dtype;
use serde_json::Value;

use crate::block::skip_unknown_keys;
use crate::findings::{Fault, Findings, Reason, clipped};
use crate::model::Model;
use crate::weight::{Layout, Weight};

const HEADER_KEY: &str = "_quantization_metadata";
const HEADER: &str = "the header's `_quantization_metadata`";
const MARKER_SUFFIX: &str = ".comfy_quant";
const MARKER: &str = "the `comfy_quant` marker";
const LEGACY_MARKER: &str = "scaled_fp8";
const KEYS: [&str; 5] =
    ["format", "full_precision_matrix_mult", "orig_dtype", "convrot", "convrot_groupsize"];

/// ComfyUI may strip these from the tensors' names before it reads the header's table.
const PREFIXES: [&str; 3] = ["", "model.diffusion_model.", "net."];

/// Returns the quantised modules that are meant for ComfyUI, which need no block in a config.
pub(super) fn check<'a>(model: &Model<'a>, findings: &mut Findings) -> BTreeSet<&'a str> {
    let mut marked = BTreeSet::new();
    check_markers(model, &mut marked, findings);
    let has_table = model.subject.metadata.contains_key(HEADER_KEY);
    if let Err(fault) = check_table(model, &mut marked, findings) {
        findings.fault(HEADER, fault);
    }
    if has_table || !marked.is_empty() {
        // ComfyUI casts an unmarked FP8 weight, and ignores its scale.
        let is_unmarked = |weight: &&Weight| is_scaled_fp8(weight) && !marked.contains(weight.module);
        for weight in model.weights().filter(is_unmarked) {
            let fault = Fault::LeftOut(weight.layout.name());
            findings.fault_in(if has_table { HEADER } else { MARKER }, fault, weight.module);
        }
    }
    check_legacy(model, has_table, &mut marked, findings);
    marked
}

fn check_markers<'a>(model: &Model<'a>, marked: &mut BTreeSet<&'a str>, findings: &mut Findings) {
    for name in model.subject.tensors.keys() {
        let Some(module) = name.strip_suffix(MARKER_SUFFIX) else { continue };
        marked.insert(module);
        let bytes = model.subject.bytes(name).unwrap_or_default();
        match serde_json::from_slice(&bytes) {
            Ok(entry) => check_entry(MARKER, module, &entry, model, findings),
            Err(error) => findings.fault_in(MARKER, Fault::malformed(error), module),
        }
    }
}

fn check_table<'a>(
    model: &Model<'a>,
    marked: &mut BTreeSet<&'a str>,
    findings: &mut Findings,
) -> Result<(), Fault> {
    let Some(text) = model.subject.metadata.get(HEADER_KEY) else { return Ok(()) };
    let table: Value = serde_json::from_str(text).map_err(Fault::malformed)?;
    skip_unknown_keys(&table, &["format_version", "layers"], HEADER, findings);
    for (name, entry) in table["layers"].as_object().ok_or(Fault::MissingKey("layers"))? {
        let module = PREFIXES.iter().find_map(|prefix| model.module(&format!("{prefix}{name}")));
        check_entry(HEADER, module.map_or(name, |module| module.name), entry, model, findings);
        marked.extend(module.map(|module| module.name));
    }
    Ok(())
}

fn check_entry(place: &str, module: &str, entry: &Value, model: &Model, findings: &mut Findings) {
    findings.note_compared(place);
    skip_unknown_keys(entry, &KEYS, place, findings);
    let codes = model.subject.tensor(module, ".weight");
    // The earliest tables give the format alone, in place of an object.
    let format = entry["format"].as_str().or(entry.as_str());
    let fault = match (format, model.weight(module), codes) {
        (None, ..) => Fault::MissingKey("format"),
        (_, None, None) => Fault::NoSuchModule,
        (_, None, Some(codes)) if codes.is_wide_float() => Fault::NotQuantized,
        (Some(format), weight, _) => {
            match weight.and_then(|weight| Some((weight, has_format(weight, format)?))) {
                Some((weight, true)) if weight.layout == Layout::Int8 => {
                    findings.skip_name(
                        "whether ComfyUI's integers are rotated as marked",
                        Reason::InTheValues,
                        module,
                    );
                    match check_rotation(format, entry, weight) {
                        Ok(()) => return,
                        Err(fault) => fault,
                    }
                }
                Some((_, true)) => return,
                Some((weight, false)) => weight.mismatch("format", format),
                None => {
                    let what = format!("ComfyUI's format `{}`", clipped(format));
                    return findings.skip_name(&what, Reason::UnknownMethod, module);
                }
            }
        }
    };
    findings.fault_in(place, fault, &clipped(module));
}

/// ComfyUI builds a rotation only for a power of four that divides a row.
fn check_rotation(format: &str, entry: &Value, weight: &Weight) -> Result<(), Fault> {
    let get = |key: &str| entry.get(key).unwrap_or(&entry["params"][key]);
    let is_packed = format == "convrot_w4a4";
    if !is_packed && get("convrot") != true {
        return Ok(());
    }
    let size = get("convrot_groupsize").as_u64().unwrap_or(256);
    let columns = (weight.columns() as u64) << u32::from(is_packed);
    let is_power_of_four = size >= 4 && size.is_power_of_two() && size.ilog2().is_multiple_of(2);
    weight.require(is_power_of_four && columns.is_multiple_of(size), "convrot_groupsize", size)
}

/// `None` if the format is unknown, and the weight is not in the one layout that needs no other name.
fn has_format(weight: &Weight, format: &str) -> Option<bool> {
    match format {
        "float8_e4m3fn" => Some(is_scaled_fp8(weight) && weight.codes.dtype == Dtype::F8_E4M3),
        "float8_e5m2" => Some(is_scaled_fp8(weight) && weight.codes.dtype == Dtype::F8_E5M2),
        "mxfp8" => Some(weight.layout == Layout::Mxfp8),
        "nvfp4" => Some(weight.layout == Layout::ModelOptNvfp4),
        "int8_tensorwise" | "convrot_w4a4" => Some(weight.layout == Layout::Int8),
        _ => is_scaled_fp8(weight).then_some(false),
    }
}

fn is_scaled_fp8(weight: &Weight) -> bool {
    weight.layout == Layout::Fp8 && weight.scales.values() == 1 && weight.scales.shape.len() < 2
}

fn check_legacy<'a>(
    model: &Model<'a>,
    has_table: bool,
    marked: &mut BTreeSet<&'a str>,
    findings: &mut Findings,
) {
    // Other tools use the name `scale_weight` for scales by row or by group, and need no marker.
    let is_legacy = |weight: &&Weight| weight.layout == Layout::ComfyLegacy && weight.scales.values() == 1;
    // A marker speaks for the tensors that start as it does. In a file with text encoders, each is read under its own
    // prefix, so a marker with none speaks for nothing.
    let is_all_in_one = model.subject.names_from("text_encoders.").next().is_some();
    let scopes = model.subject.tensors.keys().filter_map(|name| name.strip_suffix(LEGACY_MARKER));
    let scopes: Vec<&str> = scopes.filter(|scope| !(is_all_in_one && scope.is_empty())).collect();
    for weight in model.weights().filter(is_legacy) {
        marked.insert(weight.module);
        if has_table {
            findings.fault_in(HEADER, Fault::DisablesLegacyMarker, weight.module);
        } else if scopes.iter().any(|scope| weight.module.starts_with(scope)) {
            findings.note_compared(LEGACY_MARKER);
        } else {
            findings.fault_in("the checkpoint", Fault::Undeclared(LEGACY_MARKER), weight.module);
        }
    }
}
