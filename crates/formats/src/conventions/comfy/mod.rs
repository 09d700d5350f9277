//! ComfyUI's formats. A weight's format is named by a marker tensor beside it, or in the header.

mod layouts;
mod marker;

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{Dtype, Origin, Result, Spec, Tensor, clipped, names};
use serde_json::Value;

use self::layouts::MARKER;
pub(crate) use self::layouts::is_tiled;
pub use self::layouts::{FP8_CURRENT, FP8_LEGACY, INT8_CONVROT, MXFP8, NAME, NVFP4};
use self::marker::Marker;
use crate::clues::{Clues, Fit};
use crate::companions;
use crate::convention::{Convention, Made};
use crate::decode::View;
use crate::error::Unknown;
use crate::layout::{Layout, Purpose};
use crate::model::{Model, ModuleTable};
use crate::scheme::{Element, Granularity};
use crate::weight::{Cause, Quantized, Weight};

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
        &layouts::ALL
    }

    fn lift(&self, tensors: &mut BTreeMap<String, Tensor>, model: &mut Model, _: &Origin) -> Result<()> {
        let markers =
            tensors.extract_if(.., |name, tensor| name.ends_with(LEGACY_MARKER) && tensor.spec.is_fp8());
        model.weights.extend(markers.map(|(name, tensor)| (name, Weight::Auxiliary(tensor))));
        if let Some(header) = header(model) {
            let table = table(&header, |weight| tensors.contains_key(weight));
            model.declarations.tables.insert(HEADER_KEY, table);
        }
        Ok(())
    }

    fn recognise(&self, name: &str, weight: &mut Quantized, clues: &Clues) -> Result<Fit> {
        if *weight.layout == FP8_CURRENT {
            return Ok(clues.fit_plain_rows(weight));
        }
        if *weight.layout == FP8_LEGACY {
            return Ok(Fit::when(layouts::fit_legacy(weight).is_some()));
        }
        // The header's marker replaces the weight's own.
        let in_header = clues
            .model
            .declarations
            .tables
            .get(HEADER_KEY)
            .and_then(|table| table.get(names::module_of(name)));
        let marker = match in_header {
            Some(marker) => Marker::of(marker),
            None => weight
                .read_small(Purpose::Marker)?
                .and_then(|text| Marker::of(&serde_json::from_slice(&text).ok()?)),
        };
        Ok(Fit::when(marker.and_then(|marker| layouts::fit_marked(name, weight, &marker, clues)).is_some()))
    }

    /// A weight that the header marks may have been taken for another convention's, if it does not fit its marker.
    fn refine(&self, model: &mut Model) {
        for (module, marker) in model.declarations.tables.get(HEADER_KEY).into_iter().flatten() {
            let name = names::weight_of(module);
            if let Some(weight) = model.weights.get_mut(&name).filter(|weight| !is_as_marked(weight, marker))
            {
                *weight = Weight::Opaque(companions::opaque(&name, weight, Cause::Marker(in_header(marker))));
            }
        }
    }

    fn unknowns(&self, model: &Model) -> Result<Vec<Unknown>> {
        let mut unknown: BTreeMap<String, Vec<&String>> = BTreeMap::new();
        for (name, weight) in model.quantized() {
            if *weight.layout != FP8_CURRENT {
                continue;
            }
            let bytes = weight.read_small(Purpose::Marker)?.unwrap_or_default();
            if !serde_json::from_slice(&bytes).is_ok_and(|marker| is_fp8(&marker)) {
                let text = clipped(&String::from_utf8_lossy(&bytes));
                unknown.entry(format!("`{MARKER}` = {text}")).or_default().push(name);
            }
        }
        // The header's names may lack an unusual prefix that the tensors have, and then no weight was made opaque.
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

    fn pack(&self, weight: &mut Quantized) {
        if is_tiled(weight.layout) {
            layouts::tile(weight);
        }
    }

    fn complete(&self, weight: &mut Quantized, made: Made) {
        let mut marker = Marker { format: layouts::format_of(weight.layout).into(), rotation: None };
        if let View::Rotated(size) = made.view {
            marker.rotation = Some(size);
            layouts::unrotate_by(weight, size);
        }
        if is_tiled(weight.layout) {
            weight.unpack_by(layouts::untile);
        }
        if *weight.layout != FP8_LEGACY {
            weight.push(Purpose::Marker, layouts::marker_tensor(marker.text()));
        }
    }

    fn tidy(&self, model: &mut Model) {
        let is_marker = |name: &str, weight: &Weight| {
            matches!(weight, Weight::Auxiliary(_)) && name.ends_with(LEGACY_MARKER)
        };
        let markers: BTreeSet<String> = legacy_markers(model).map(|(_, marker)| marker).collect();
        if !model.quantized().any(|(_, weight)| *weight.layout == FP8_LEGACY) {
            model.weights.retain(|name, weight| !is_marker(name, weight));
        }
        for name in markers {
            // With no elements, the marker lets ComfyUI multiply in FP8.
            let marker = Weight::Auxiliary(Tensor::inline(Spec::new(Dtype::F8_E4M3, [0]), []));
            model.weights.entry(name).or_insert(marker);
        }
        // Even an empty table in the header turns the legacy marker off.
        let is_idle = |table: &ModuleTable| table.is_empty() || model.quantized().next().is_none();
        if model.declarations.tables.get(HEADER_KEY).is_some_and(is_idle) {
            model.declarations.tables.remove(HEADER_KEY);
            model.metadata.remove(HEADER_KEY);
        }
    }

    fn lower(&self, model: &mut Model, _: Option<&str>, _: &mut BTreeMap<String, String>) {
        let (Some(table), Some(mut header)) = (model.declarations.tables.remove(HEADER_KEY), header(model))
        else {
            return;
        };
        if self::table(&header, |weight| model.weights.contains_key(weight)) != table {
            header["layers"] = Value::Object(table.into_iter().collect());
            model.metadata.insert(HEADER_KEY.into(), header.to_string());
        }
    }
}

/// Each weight in the legacy layout, with the name of the marker that ComfyUI needs for it. In an all-in-one file,
/// each component has its own.
fn legacy_markers(model: &Model) -> impl Iterator<Item = (&String, String)> {
    let mut roots: Vec<String> =
        model.prefixed_components().into_iter().map(|component| component.root).collect();
    roots.extend(PREFIXES.map(String::from));
    let legacy = model.quantized().filter(|(_, weight)| {
        *weight.layout == FP8_LEGACY && weight.scheme.granularity == Granularity::Tensor
    });
    legacy.map(move |(name, _)| {
        let root = roots.iter().find(|root| name.starts_with(*root)).map_or("", String::as_str);
        (name, format!("{root}{LEGACY_MARKER}"))
    })
}

/// The weights in the legacy layout whose scales ComfyUI ignores: their marker is missing, or the header's table turns
/// it off.
pub(crate) fn unannounced(model: &Model) -> Vec<&String> {
    let is_heeded =
        |marker: &String| model.weights.contains_key(marker) && !model.metadata.contains_key(HEADER_KEY);
    legacy_markers(model).filter(|(_, marker)| !is_heeded(marker)).map(|(name, _)| name).collect()
}

/// The layout in which loaders find `weight`. FP8 that only the header marks has the tensors of another convention's.
pub(crate) fn as_marked(model: &Model, name: &str, weight: &Quantized) -> &'static Layout {
    let marker =
        model.declarations.tables.get(HEADER_KEY).and_then(|table| table.get(names::module_of(name)));
    let has_its_tensors = weight.layout.key() == "fp8-tensor";
    if marker.is_some_and(is_fp8) && has_its_tensors { &FP8_CURRENT } else { weight.layout }
}

/// Whether the header marks some weights, so that no other can be in the legacy layout.
pub fn has_table_in_header(model: &Model) -> bool {
    model.metadata.contains_key(HEADER_KEY)
        && model.declarations.tables.get(HEADER_KEY).is_none_or(|table| !table.is_empty())
}

fn header(model: &Model) -> Option<Value> {
    model.metadata.get(HEADER_KEY)?.parse().ok().filter(|header: &Value| header["layers"].is_object())
}

fn in_header(marker: &Value) -> String {
    format!("{} in ComfyUI's `{HEADER_KEY}`", clipped(&marker.to_string()))
}

/// The header's markers, by the modules' whole names. `has` tells which weights there are.
fn table(header: &Value, has: impl Fn(&str) -> bool) -> ModuleTable {
    let entry = |(module, marker): (&String, &Value)| {
        let mut spellings = [""].into_iter().chain(PREFIXES).map(|prefix| format!("{prefix}{module}"));
        (spellings.find(|module| has(&names::weight_of(module))).unwrap_or(module.clone()), marker.clone())
    };
    header["layers"].as_object().into_iter().flatten().map(entry).collect()
}

fn is_fp8(marker: &Value) -> bool {
    Marker::of(marker).is_some_and(|marker| marker.is_fp8())
}

fn is_as_marked(weight: &Weight, marker: &Value) -> bool {
    match weight.quantized() {
        // These layouts are recognised by their markers.
        Some(weight)
            if weight.layout.convention == NAME && ![&FP8_CURRENT, &FP8_LEGACY].contains(&weight.layout) =>
        {
            true
        }
        Some(weight) => {
            is_fp8(marker) && weight.scheme.element == Element::Byte && weight.scales().spec.values() == 1
        }
        // Without a scale, ComfyUI takes 1.
        None => is_fp8(marker),
    }
}
