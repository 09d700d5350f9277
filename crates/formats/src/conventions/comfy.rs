//! ComfyUI's scaled FP8. A weight's format is named by a marker tensor beside it, or in the header.

use std::collections::BTreeMap;

use ckptforge_codec::Float;
use ckptforge_engine::{Dtype, Origin, Result, Spec, Tensor, clipped, names};
use serde_json::Value;

use crate::block::{is_unset, object};
use crate::companions;
use crate::convention::Convention;
use crate::error::Unknown;
use crate::layout::Spelling::Sibling;
use crate::layout::{FLOAT, FP8, Layout, Purpose, ScaleUse, Slot};
use crate::model::Model;
use crate::scheme::{Element, Granularity, Scheme};
use crate::weight::{Cause, Quantized, Weight};

pub const NAME: &str = "comfy";

pub static FP8_CURRENT: Layout = Layout {
    name: "fp8-comfy",
    convention: NAME,
    scheme: Scheme::new(Element::Byte, Granularity::Tensor),
    scale_use: ScaleUse::RoundFirst,
    slots: &[
        Slot::codes("", FP8),
        Slot::scales("_scale", FLOAT),
        Slot::required(Purpose::Marker, Sibling(MARKER), &[Dtype::U8]),
        Slot::INPUT_SCALE,
    ],
};

pub static FP8_LEGACY: Layout = Layout {
    name: "fp8-comfy/legacy",
    slots: &[
        Slot::codes("", FP8),
        Slot::required(Purpose::Scales, Sibling("scale_weight"), FLOAT),
        Slot::optional(Purpose::InputScale, Sibling("scale_input")),
    ],
    ..FP8_CURRENT
};

static LAYOUTS: [&Layout; 2] = [&FP8_CURRENT, &FP8_LEGACY];

const MARKER: &str = "comfy_quant";
const MARKER_TEXT: &str = r#"{"format": "float8_e4m3fn"}"#;
/// A marker is a small JSON object, so a longer one is not read.
const MAX_MARKER_BYTES: u64 = 4096;

/// The one tensor that announces the legacy layout, after the model's prefix.
const LEGACY_MARKER: &str = "scaled_fp8";
/// What ComfyUI may find before the names of a diffusion model.
const PREFIXES: [&str; 2] = ["model.diffusion_model.", "net."];

/// The header's key for `{"layers": {module: marker}}`, and the key of the module table that holds them.
const HEADER_KEY: &str = "_quantization_metadata";

pub(crate) struct Comfy;

impl Convention for Comfy {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }

    fn lift(&self, tensors: &mut BTreeMap<String, Tensor>, model: &mut Model, _: &Origin) -> Result<()> {
        let markers =
            tensors.extract_if(.., |name, tensor| name.ends_with(LEGACY_MARKER) && tensor.spec.is_fp8());
        model.weights.extend(markers.map(|(name, tensor)| (name, Weight::Auxiliary(tensor))));
        if let Some(mut header) = header(model) {
            model
                .declarations
                .tables
                .insert(HEADER_KEY, object(header["layers"].take()).into_iter().collect());
        }
        Ok(())
    }

    /// ComfyUI's NVFP4 and MXFP8 have ModelOpt's names and shapes in another order, so only the marker tells.
    fn refine(&self, model: &mut Model) {
        for (module, marker) in model.declarations.tables.get(HEADER_KEY).into_iter().flatten() {
            let name = names::weight_of(module);
            if let Some(weight) =
                model.weights.get_mut(&name).filter(|weight| !is_fp8(marker) || !has_one_scale(weight))
            {
                *weight = Weight::Opaque(companions::opaque(&name, weight, Cause::Marker(in_header(marker))));
            }
        }
    }

    fn unknowns(&self, model: &Model) -> Result<Vec<Unknown>> {
        let mut unknown: BTreeMap<String, Vec<&String>> = BTreeMap::new();
        for (name, weight) in model.quantized() {
            let Some(marker) = weight.piece(Purpose::Marker) else { continue };
            let bytes = marker.prepared()?.read(0..marker.spec.bytes().min(MAX_MARKER_BYTES))?;
            if !serde_json::from_slice(&bytes).is_ok_and(|marker| is_fp8(&marker)) {
                let text = clipped(&String::from_utf8_lossy(&bytes));
                unknown.entry(format!("`{MARKER}` = {text}")).or_default().push(name);
            }
        }
        // The header's names may lack a prefix that the tensors have, and then no weight was made opaque.
        for (module, marker) in model.declarations.tables.get(HEADER_KEY).into_iter().flatten() {
            if !is_fp8(marker) && !model.weights.contains_key(&names::weight_of(module)) {
                unknown.entry(in_header(marker)).or_default().push(module);
            }
        }
        let mut unknowns: Vec<Unknown> = unknown
            .into_iter()
            .map(|(marker, weights)| Unknown::Marker { marker, weights: names::fold(weights) })
            .collect();
        if model.metadata.contains_key(HEADER_KEY) && header(model).is_none() {
            unknowns.push(Unknown::Unreadable { home: format!("`{HEADER_KEY}` in the header") });
        }
        Ok(unknowns)
    }

    fn complete(&self, weight: &mut Quantized, _: Float) {
        if *weight.layout == FP8_CURRENT {
            weight.push(
                Purpose::Marker,
                Tensor::inline(Spec::new(Dtype::U8, [MARKER_TEXT.len()]), MARKER_TEXT.as_bytes()),
            );
        }
    }

    fn tidy(&self, model: &mut Model) {
        let is_marker = |name: &str, weight: &Weight| {
            matches!(weight, Weight::Auxiliary(_)) && name.ends_with(LEGACY_MARKER)
        };
        let legacy = || model.quantized().filter(|(_, weight)| *weight.layout == FP8_LEGACY);
        if legacy().next().is_some() {
            let prefix =
                PREFIXES.into_iter().find(|prefix| legacy().any(|(name, _)| name.starts_with(prefix)));
            // With no elements, the marker lets ComfyUI multiply in FP8.
            let marker = Weight::Auxiliary(Tensor::inline(Spec::new(Dtype::F8_E4M3, [0]), []));
            model.weights.entry(format!("{}{LEGACY_MARKER}", prefix.unwrap_or_default())).or_insert(marker);
        } else if !model.quantized().any(|(_, weight)| weight.layout.convention == NAME) {
            model.weights.retain(|name, weight| !is_marker(name, weight));
        }
        if model.quantized().next().is_none() && model.declarations.tables.remove(HEADER_KEY).is_some() {
            model.metadata.remove(HEADER_KEY);
        }
    }

    fn lower(&self, model: &mut Model, _: Option<&str>, _: &mut BTreeMap<String, String>) {
        let (Some(table), Some(mut header)) = (model.declarations.tables.remove(HEADER_KEY), header(model))
        else {
            return;
        };
        let layers = Value::Object(table.into_iter().collect());
        if header["layers"] != layers {
            header["layers"] = layers;
            model.metadata.insert(HEADER_KEY.into(), header.to_string());
        }
    }
}

fn header(model: &Model) -> Option<Value> {
    model.metadata.get(HEADER_KEY)?.parse().ok().filter(|header: &Value| header["layers"].is_object())
}

fn in_header(marker: &Value) -> String {
    format!("{} in ComfyUI's `{HEADER_KEY}`", clipped(&marker.to_string()))
}

/// Whether a marker says FP8 times one scale, and nothing else that changes the values.
fn is_fp8(marker: &Value) -> bool {
    let is_format = |format: &Value| format == "float8_e4m3fn" || format == "float8_e5m2";
    let Some(settings) = marker.as_object() else { return is_format(marker) };
    let is_harmless = |(key, value): (&String, &Value)| {
        ["format", "full_precision_matrix_mult"].contains(&key.as_str()) || is_unset(value)
    };
    is_format(&marker["format"]) && settings.iter().all(is_harmless)
}

/// A plain weight passes too: without a scale, ComfyUI takes 1.
fn has_one_scale(weight: &Weight) -> bool {
    weight
        .quantized()
        .is_none_or(|weight| weight.scheme.element == Element::Byte && weight.scales().spec.values() == 1)
}
