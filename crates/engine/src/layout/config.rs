//! The `quantization_config` block that describes a layout.

use ckptforge_store::Config;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Layout, MXFP8};

const MXFP8_FORMAT: &str = "mxfp8-quantized";

/// The block for a model in which every Linear but those in `ignore` has `layout`.
/// `None` for a layout that has no block.
pub(crate) fn render_block(layout: &Layout, ignore: &[String]) -> Option<Value> {
    let weights = json!({
        "num_bits": 8, "type": "float", "strategy": "group", "group_size": 32,
        "symmetric": true, "dynamic": false, "scale_dtype": "torch.uint8",
    });
    let group =
        json!({"targets": ["Linear"], "format": MXFP8_FORMAT, "input_activations": null, "weights": weights});
    (*layout == MXFP8).then(|| {
        json!({
            "quant_method": "compressed-tensors", "format": MXFP8_FORMAT, "quantization_status": "compressed",
            "config_groups": {"group_0": group}, "ignore": ignore,
        })
    })
}

/// Whether `block` says nothing that the tensors do not, so that no fact is lost with it.
pub(crate) fn is_rendered_block(block: &Value) -> bool {
    block["format"] == MXFP8_FORMAT
}

/// The rows and columns that share a scale in a layout with blocks.
pub fn block_size(config: &Config) -> [usize; 2] {
    let block = config.get("quantization_config").unwrap_or(&Value::Null);
    let groups = block["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let stated = [&block["weight_block_size"]]
        .into_iter()
        .chain(groups.map(|group| &group["weights"]["block_structure"]));
    stated
        .filter_map(|size| <[usize; 2]>::deserialize(size).ok())
        .find(|size| !size.contains(&0))
        .unwrap_or([128, 128])
}
