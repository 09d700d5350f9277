//! optimum-quanto's map of quantised modules, and where its loaders look for it.

use std::collections::BTreeMap;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ckptforge_store::{document, is_file};
use serde::{Deserialize, Serialize, Serializer};

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::input::Input;
use crate::layout::{self, Family, Quantised};
use crate::names;

/// The map's name in a folder, and the name in quanto's README.
pub(crate) const FILE: &str = "quanto_qmap.json";
const README_FILE: &str = "quantization_map.json";

/// Where mmgp looks first, in a single file's metadata.
pub(crate) const KEY: &str = "quantization_map_base64";

/// The qtype of what is not quantised.
pub const NONE: &str = "none";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub weights: String,
    pub activations: String,
    /// Of a packed weight, whose tensors do not tell it. The manifest keeps it.
    #[serde(skip)]
    pub shape: Option<Vec<usize>>,
}

/// Entries by module name.
pub type QuantoMap = BTreeMap<String, Entry>;

/// The map's name beside the single file `stem.safetensors`.
pub(crate) fn file_beside(stem: &str) -> String {
    format!("{stem}_map.json")
}

/// Finds the map of a source with quanto weights, and removes it, since it is written anew.
pub(crate) fn take_from_source(checkpoint: &mut Checkpoint, source: &Path) -> Result<QuantoMap> {
    if !checkpoint.tensors.keys().any(|name| name.ends_with("._data")) {
        return Ok(QuantoMap::new());
    }
    let embedded = checkpoint
        .metadata
        .remove(KEY)
        .and_then(|text| serde_json::from_slice(&BASE64_STANDARD.decode(text).ok()?).ok());
    let [usual, readme] = [FILE, README_FILE].map(|name| checkpoint.side_files.remove(name));
    let beside = || {
        Some(source.with_file_name(file_beside(source.file_stem()?.to_str()?))).filter(|path| is_file(path))
    };
    match (embedded, usual.or(readme).or_else(beside)) {
        (None, Some(path)) => Input::named(&path).parse(&document::read(&path)?.value, "a quanto map"),
        (embedded, _) => Ok(embedded.unwrap_or_default()),
    }
}

/// The map as it is written: each module, with the qtypes of its weights and its activations.
pub(crate) struct Listing<'a>(Vec<(&'a str, [&'a str; 2])>);

impl<'a> Listing<'a> {
    /// `None` if `checkpoint` has no quanto modules.
    pub fn of(checkpoint: &'a Checkpoint, weights: &'a [Quantised]) -> Option<Listing<'a>> {
        let Checkpoint { quanto_map, tensors, .. } = checkpoint;
        let quantised =
            weights.iter().filter(|weight| weight.layout.family == Family::Quanto).map(|weight| {
                let activations = quanto_map.get(weight.module()).map_or(NONE, |entry| &entry.activations);
                (weight.module(), [layout::quanto_qtype(weight, checkpoint), activations])
            });
        let calibrated = quanto_map
            .iter()
            .filter(|(module, entry)| {
                entry.weights == NONE && tensors.contains_key(&format!("{module}.input_scale"))
            })
            .map(|(module, entry)| (module.as_str(), [NONE, &entry.activations]));
        let mut entries: Vec<_> = quantised.chain(calibrated).collect();
        entries.sort_by(|a, b| names::natural_order(a.0, b.0));
        entries.dedup_by_key(|(module, _)| *module);
        (!entries.is_empty()).then_some(Listing(entries))
    }

    pub fn to_text(&self) -> String {
        serde_json::to_string_pretty(self).expect("only string keys") + "\n"
    }

    pub fn to_base64(&self) -> String {
        BASE64_STANDARD.encode(serde_json::to_vec(self).expect("only string keys"))
    }
}

impl Serialize for Listing<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(module, [weights, activations])| {
            (module, Entry { weights: (*weights).into(), activations: (*activations).into(), shape: None })
        }))
    }
}

/// The shapes of the packed weights, by module, as far as they are known.
pub(crate) fn shapes(checkpoint: &Checkpoint, weights: &[Quantised]) -> BTreeMap<String, Vec<usize>> {
    let shape = |weight: &Quantised| {
        Some((weight.module().into(), checkpoint.quanto_map.get(weight.module())?.shape.clone()?))
    };
    weights.iter().filter_map(shape).collect()
}
