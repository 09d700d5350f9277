//! optimum-quanto, whose loaders take a map of the quantised modules in place of a config block.

pub mod in_diffusers;
mod qtype;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ckptforge_codec::Float;
use ckptforge_engine::Dtype::{F8_E4M3, F8_E4M3FNUZ, F8_E5M2, I8, U8};
use ckptforge_engine::{
    Input, Origin, Result, Shape, SideFile, Spec, Tensor, document, dtype_of, is_file, names,
    release_freed_memory,
};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

pub(crate) use self::qtype::qtype;
pub use self::qtype::{NAME, NONE};
use crate::block::{Block, Object};
use crate::convention::{Convention, Made, Reading};
use crate::diffusion;
use crate::error::Unknown;
use crate::layout::Spelling::{Sibling, Suffix};
use crate::layout::{FLOAT, Layout, Purpose, ScaleUse, Slot};
use crate::loaders::Loader;
use crate::model::{Model, ModuleTable};
use crate::scheme::{Element, Granularity, Scheme};
use crate::unquantized::{self, Matching};
use crate::weight::{Quantized, Weight};

const OUTPUT_SCALE: Slot = Slot::optional(Purpose::OutputScale, Sibling("output_scale"));

/// One byte for each value.
pub static BYTES: Layout = Layout {
    name: "quanto",
    convention: NAME,
    scheme: Scheme::new(Element::Byte, Granularity::Row),
    scale_use: ScaleUse::Multiply,
    slots: &[
        Slot::codes("._data", &[F8_E4M3, F8_E5M2, F8_E4M3FNUZ, I8]),
        Slot::scales("._scale", FLOAT),
        Slot::INPUT_SCALE,
        OUTPUT_SCALE,
    ],
};

/// `qint4` and `qint2`.
pub static PACKED: Layout = Layout {
    name: "quanto-packed",
    scheme: Scheme::new(Element::Unsigned { bits: 4 }, Granularity::Any),
    slots: &[
        Slot::codes("._data._data", &[U8]),
        Slot::scales("._scale", FLOAT),
        Slot::required(Purpose::Shifts, Suffix("._shift"), &[]),
        Slot::INPUT_SCALE,
        OUTPUT_SCALE,
    ],
    ..BYTES
};

static LAYOUTS: [&Layout; 2] = [&BYTES, &PACKED];

/// The map's name in a folder, and the name that quanto's README gives it.
const FILE: &str = "quanto_qmap.json";
const README_FILE: &str = "quantization_map.json";
/// Where mmgp looks first, in a single file's metadata.
const HEADER_KEY: &str = "quantization_map_base64";
const FORMAT_KEY: &str = "quantization_format";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry<Text = String> {
    pub weights: Text,
    pub activations: Text,
}

/// Entries by module name.
pub type QuantoMap = BTreeMap<String, Entry>;

/// The map's name beside the single file `stem.safetensors`.
pub fn map_beside(stem: &str) -> String {
    format!("{stem}_map.json")
}

pub(crate) struct Quanto;

impl Convention for Quanto {
    fn name(&self) -> &'static str {
        NAME
    }

    fn layouts(&self) -> &'static [&'static Layout] {
        &LAYOUTS
    }

    /// The module table holds the source's map, with the shapes that its manifest records.
    fn lift(&self, tensors: &mut BTreeMap<String, Tensor>, model: &mut Model, origin: &Origin) -> Result<()> {
        // Beside plain weights, a map is some user's plan, and stays an ordinary side file.
        if !tensors.keys().any(|name| name.ends_with("._data")) {
            return Ok(());
        }
        let mut table = ModuleTable::new();
        for (module, Entry { weights, activations }) in take_map(model, &origin.path)? {
            if weights == NONE {
                let scales = ["input_scale", "output_scale"]
                    .map(|scale| tensors.remove_entry(&format!("{module}.{scale}")));
                model.weights.extend(
                    scales.into_iter().flatten().map(|(name, scale)| (name, Weight::Auxiliary(scale))),
                );
            }
            let shape = origin.manifest.as_ref().and_then(|manifest| manifest.shapes.get(&module));
            table.insert(module, json!({"weights": weights, "activations": activations, "shape": shape}));
        }
        model.declarations.tables.insert(NAME, table);
        Ok(())
    }

    fn refine(&self, model: &mut Model) {
        let table = model.declarations.tables.get(NAME);
        for (name, weight) in &mut model.weights {
            let Weight::Quantized(
                weight @ Quantized { scheme: Scheme { element: Element::Unsigned { .. }, .. }, .. },
            ) = weight
            else {
                continue;
            };
            let entry = table.and_then(|table| table.get(names::module_of(name))).unwrap_or(&Value::Null);
            let code_rows = weight.codes().spec.shape.first().copied();
            // Each row of scales has a row of codes, and those are packed along axis 0. One row of
            // codes holds one or two of scales either way, so then only the map can tell.
            let fits_four = weight.scales().spec.shape.first().map(|rows| rows.div_ceil(2)) == code_rows;
            if !fits_four || (code_rows == Some(1) && entry["weights"] == "qint2") {
                weight.scheme.element = Element::Unsigned { bits: 2 };
            }
            if let Ok(shape) = Vec::<usize>::deserialize(&entry["shape"]) {
                weight.unpacked_shape = Some(Shape::new(shape));
            }
        }
    }

    fn read_block(&self, block: &Block) -> Option<Reading> {
        if block.method() != Some(NAME) {
            return None;
        }
        let mut reading = Reading::default();
        reading.allow_keys(&block.object, "weights weights_dtype activations");
        Some(reading)
    }

    fn unknowns(&self, model: &Model) -> Result<Vec<Unknown>> {
        let mut by_qtype: BTreeMap<&str, Vec<&String>> = BTreeMap::new();
        for (module, entry) in model.declarations.tables.get(NAME).into_iter().flatten() {
            let weight = model.weights.get(&names::weight_of(module)).and_then(Weight::quantized);
            let Some(stored) = weight.filter(|weight| weight.layout.convention == NAME).map(qtype) else {
                continue;
            };
            if entry["weights"] != stored && (entry["weights"] != "qfloat8" || stored != "qfloat8_e4m3fn") {
                by_qtype.entry(stored).or_default().push(module);
            }
        }
        let contradiction = |(layout, modules)| Unknown::Contradiction {
            home: "the quanto map".into(),
            layout,
            weights: names::fold(modules),
        };
        Ok(by_qtype.into_iter().map(contradiction).collect())
    }

    /// quanto keeps a scale of 1 for the activations that it does not quantise.
    fn complete(&self, weight: &mut Quantized, Made { float, .. }: Made) {
        static ONES: LazyLock<Vec<Tensor>> = LazyLock::new(|| {
            Float::ALL.map(|float| Tensor::inline(Spec::new(dtype_of(float), []), float.store(&[1.0]))).into()
        });
        let one = ONES.iter().find(|one| one.spec.dtype == dtype_of(float)).expect("one of each float");
        weight.pieces.reserve_exact(2);
        weight.push(Purpose::InputScale, one.clone());
        weight.push(Purpose::OutputScale, one.clone());
    }

    /// Only diffusers reads a block, and every other loader the map.
    fn describe(&self, model: &Model, _: Option<&Object>) -> Option<Object> {
        let is_for_diffusers = model.loader.is_none_or(|loader| loader == Loader::Diffusers);
        in_diffusers::describe(model)
            .filter(|_| is_for_diffusers && diffusion::class_name(&model.config).is_some())
    }

    fn update(&self, model: &Model, block: Object) -> Option<Object> {
        if block.contains_key(in_diffusers::DTYPE_KEY) {
            return in_diffusers::describe(model);
        }
        Some(unquantized::relist(block, "modules_to_not_convert", model, Matching::Partial))
    }

    fn tidy(&self, model: &mut Model) {
        if model.quantized().any(|(_, weight)| weight.layout.convention == NAME) {
            model.side_files.remove(README_FILE);
            return;
        }
        for module in model.declarations.tables.remove(NAME).unwrap_or_default().keys() {
            for name in ["input_scale", "output_scale"].map(|scale| format!("{module}.{scale}")) {
                if let Some(Weight::Auxiliary(_)) = model.weights.get(&name) {
                    model.weights.remove(&name);
                }
            }
        }
        model.metadata.retain(|key, value| key != FORMAT_KEY || value != NAME);
    }

    fn lower(&self, model: &mut Model, stem: Option<&str>, beside: &mut BTreeMap<String, String>) {
        let map = render_map(model);
        if map.0.is_empty() {
            return;
        }
        release_freed_memory();
        let text = map.pretty();
        match stem {
            Some(stem) => {
                beside.insert(map_beside(stem), text);
                let compact = serde_json::to_vec(&map).expect("only string keys");
                model.metadata.insert(HEADER_KEY.into(), BASE64_STANDARD.encode(compact));
            }
            None => {
                model.side_files.insert(FILE.into(), SideFile::Text(text));
            }
        }
    }
}

/// Reads the map of the source at `path`, and removes it from `model`, since it is written anew.
fn take_map(model: &mut Model, path: &Path) -> Result<QuantoMap> {
    let embedded = model.metadata.remove(HEADER_KEY);
    let embedded = embedded.and_then(|text| serde_json::from_slice(&BASE64_STANDARD.decode(text).ok()?).ok());
    let [usual, readme] = [FILE, README_FILE].map(|name| model.side_files.remove(name));
    if let Some(map) = embedded {
        return Ok(map);
    }
    let beside = || {
        let path = path.with_file_name(map_beside(path.file_stem()?.to_str()?));
        is_file(&path).then_some(SideFile::Copied(path))
    };
    let (input, contents) = match usual.or(readme).or_else(beside) {
        Some(SideFile::Copied(path)) => (Input::named(&path), document::read_generated(&path)?.value),
        Some(text) => (Input::named(FILE), text.read_object(FILE)?.values.into()),
        None => return Ok(QuantoMap::new()),
    };
    input.parse(&contents, "a quanto map")
}

/// The entries of a map that is to be written, in their order.
struct Rendered<'a>(Vec<(&'a str, Entry<&'a str>)>);

impl Rendered<'_> {
    fn pretty(&self) -> String {
        /// More than an entry takes besides its module's name. A text that grew would leave its shorter copies behind.
        const ENTRY_BYTES: usize = 80;
        let mut text = Vec::with_capacity(self.0.iter().map(|(module, _)| module.len() + ENTRY_BYTES).sum());
        serde_json::to_writer_pretty(&mut text, self).expect("only string keys");
        text.push(b'\n');
        text.shrink_to_fit();
        String::from_utf8(text).expect("JSON is UTF-8")
    }
}

impl Serialize for Rendered<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(module, entry)| (module, entry)))
    }
}

/// An entry for each quanto weight, and for each module that has only its activations quantised.
fn render_map(model: &Model) -> Rendered<'_> {
    static EMPTY: ModuleTable = ModuleTable::new();
    let table = model.declarations.tables.get(NAME).unwrap_or(&EMPTY);
    let mut entries = Vec::with_capacity(model.declarations.described.quantized);
    for (name, weight) in &model.weights {
        let module = names::module_of(name);
        let is_quanto = match weight {
            Weight::Quantized(weight) => weight.layout.convention == NAME,
            Weight::Opaque(_) => table.contains_key(module),
            _ => false,
        };
        if is_quanto {
            let stated = |key: &str| table.get(module)?[key].as_str();
            let weights = stated("weights").or(weight.quantized().map(qtype));
            let activations = stated("activations").unwrap_or(NONE);
            entries.push((module, Entry { weights: weights.unwrap_or(NONE), activations }));
        }
    }
    for (module, entry) in table {
        if entry["weights"] == NONE && model.weights.contains_key(&format!("{module}.input_scale")) {
            let activations = entry["activations"].as_str().unwrap_or(NONE);
            entries.push((module, Entry { weights: NONE, activations }));
        }
    }
    entries.sort_by(|a, b| names::natural_order(a.0, b.0));
    // Of two entries for one module, the later counts.
    entries.dedup_by(|later, earlier| {
        let is_same = later.0 == earlier.0;
        if is_same {
            std::mem::swap(later, earlier);
        }
        is_same
    });
    Rendered(entries)
}
