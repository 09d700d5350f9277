//! The checkpoint under audit, as plain data.

use std::collections::BTreeMap;
use std::ops::Bound;

use safetensors::Dtype;
use serde_json::{Map, Value};

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const PARAMS_FILE: &str = "params.json";
pub(crate) const MODELOPT_FILE: &str = "hf_quant_config.json";
pub(crate) const GPTQ_FILE: &str = "quantize_config.json";
pub(crate) const TIER_FILE: &str = "mxfp8_tier.json";
pub(crate) const QUANTO_FILE: &str = "quanto_qmap.json";
pub(crate) const QUANTO_README_FILE: &str = "quantization_map.json";

/// The key in a header's metadata for the quanto map. mmgp looks there first.
pub(crate) const QUANTO_HEADER_KEY: &str = "quantization_map_base64";
/// The key in a header's metadata for ckptforge's records of DF11 groups.
pub const DF11_RECORDS_KEY: &str = "ckptforge.groups";

/// The side files of a folder that the audit reads.
pub const SIDE_FILES: [&str; 6] =
    [PARAMS_FILE, MODELOPT_FILE, GPTQ_FILE, TIER_FILE, QUANTO_FILE, QUANTO_README_FILE];

/// The contents of a JSON side file, or why they are not JSON.
pub type SideFile = Result<Value, serde_json::Error>;

/// What a header says of one tensor.
#[derive(Clone, Copy, Debug)]
pub struct TensorInfo<'a> {
    pub dtype: Dtype,
    pub shape: &'a [usize],
}

/// A checkpoint as it is stored.
pub struct Subject<'a> {
    pub tensors: BTreeMap<&'a str, TensorInfo<'a>>,
    /// Returns the bytes of a small tensor, or `None` if reading fails. The caller reports that failure.
    pub read: &'a dyn Fn(&str) -> Option<Vec<u8>>,
    /// The `__metadata__` of the headers. [`DF11_RECORDS_KEY`] holds the records of all shards.
    pub metadata: &'a BTreeMap<String, String>,
    /// `None` if there is no config.json.
    pub config: Option<&'a Map<String, Value>>,
    /// Those of [`SIDE_FILES`] that exist. For a lone file `X.safetensors`, its `X_map.json`.
    pub side_files: BTreeMap<String, SideFile>,
    pub is_lone_file: bool,
    /// Whether ckptforge's manifest is there. The caller then answers for what was only copied.
    pub has_manifest: bool,
}

impl TensorInfo<'_> {
    pub(crate) fn values(&self) -> usize {
        self.shape.iter().fold(1, |product, side| product.saturating_mul(*side))
    }

    /// Whether the dtype is a float of 16 bits or more, which needs no scale.
    pub(crate) fn is_wide_float(&self) -> bool {
        matches!(self.dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32 | Dtype::F64)
    }
}

impl<'a> Subject<'a> {
    /// The tensor whose name is `stem` followed by `suffix`.
    pub(crate) fn tensor(&self, stem: &str, suffix: &str) -> Option<TensorInfo<'a>> {
        self.tensors.get([stem, suffix].concat().as_str()).copied()
    }

    /// The names of the tensors that start with `prefix`.
    pub(crate) fn names_from(&self, prefix: &str) -> impl Iterator<Item = &'a str> {
        let rest = self.tensors.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        rest.map(|(name, _)| *name).take_while(move |name| name.starts_with(prefix))
    }

    /// The bytes of a marker or a scale. A tensor too large to be either is not read.
    pub(crate) fn bytes(&self, name: &str) -> Option<Vec<u8>> {
        const MOST_VALUES: usize = 1 << 21;
        self.tensors.get(name).filter(|tensor| tensor.values() <= MOST_VALUES)?;
        (self.read)(name)
    }

    /// The config's `model_type`, or an empty text.
    pub(crate) fn model_type(&self) -> &'a str {
        self.config_value("model_type").and_then(Value::as_str).unwrap_or_default()
    }

    /// A top-level value of the config, unless it is absent or null.
    pub(crate) fn config_value(&self, key: &str) -> Option<&'a Value> {
        self.config?.get(key).filter(|value| !value.is_null())
    }
}
