//! The JSON object by which ComfyUI is told a weight's format.

use serde_json::Value;

use crate::block::is_unset;

/// The keys that change no value.
const HARMLESS_KEYS: [&str; 4] = ["format", "full_precision_matrix_mult", "linear_dtype", "params"];
const ROTATION_KEYS: [&str; 2] = ["convrot", "convrot_groupsize"];
const DEFAULT_ROTATION: usize = 256;

pub(super) struct Marker {
    pub format: String,
    /// How many neighbours in a row were rotated together.
    pub rotation: Option<usize>,
}

impl Marker {
    /// Returns `None` if the marker says something that ckptforge does not understand.
    pub fn of(marker: &Value) -> Option<Marker> {
        // The earliest tables give the format alone.
        let format = marker["format"].as_str().or(marker.as_str())?;
        let settings = [marker, &marker["params"]].into_iter().filter_map(Value::as_object).flatten();
        let is_known = |key: &str| HARMLESS_KEYS.contains(&key) || ROTATION_KEYS.contains(&key);
        if settings.into_iter().any(|(key, value)| !is_known(key) && !is_unset(value)) {
            return None;
        }
        let get = |key: &str| marker.get(key).or(marker["params"].get(key));
        let is_rotated =
            format == "convrot_w4a4" || get("convrot").is_some_and(|value| !is_unset(value) && value != 0);
        let size = get("convrot_groupsize").map_or(Some(DEFAULT_ROTATION as u64), Value::as_u64)?;
        Some(Marker { format: format.into(), rotation: is_rotated.then_some(size as usize) })
    }

    /// Whether it says FP8 times one scale.
    pub fn is_fp8(&self) -> bool {
        ["float8_e4m3fn", "float8_e5m2"].contains(&self.format.as_str()) && self.rotation.is_none()
    }

    /// As Python's `json.dumps` writes it.
    pub fn text(&self) -> String {
        let rotation = self.rotation.map(|size| format!(r#", "convrot": true, "convrot_groupsize": {size}"#));
        format!(r#"{{"format": "{}"{}}}"#, self.format, rotation.unwrap_or_default())
    }
}
