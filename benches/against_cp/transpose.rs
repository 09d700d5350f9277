//! One large matrix, and a key map that transposes it.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::error::Result;
use crate::model::write_weights;

/// Each is 1 GiB in BF16. The square's rows are no whole number of pages, which costs the most.
pub const SQUARE: [usize; 2] = [23_170, 23_170];
pub const TALL: [usize; 2] = [524_288, 1024];
pub const WIDE: [usize; 2] = [1024, 524_288];

/// The job, for a `folder` named `prepared`.
pub const COMMAND: &str = "rename prepared output --map prepared/transpose.json --to new";

pub fn generate(shape: [usize; 2], folder: &Path) -> Result<()> {
    fs::create_dir(folder)?;
    let rule = json!({"old": "old.weight", "new": {"name": "new.weight", "transpose": true}});
    let map = json!({"dialect": {"old": {}, "new": {}}, "group": [{"rules": [rule]}]});
    fs::write(folder.join("transpose.json"), map.to_string())?;
    write_weights(vec![("old.weight".into(), shape.into())], &folder.join("model.safetensors"))
}
