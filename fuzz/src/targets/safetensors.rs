//! Headers, indexes and the names of shards.

use ckptforge_pipeline::inspect;

use crate::bundle::{self, file};
use crate::models::{self, WIDE};
use crate::runs::{self, Outcome};

const FIRST: &str = r#"{"__metadata__":{"format":"pt"},"l.0.weight":{"dtype":"BF16","shape":[2,32],"data_offsets":[0,128]},"e":{"dtype":"F4","shape":[0,4],"data_offsets":[128,128]}}"#;
const SECOND: &str = r#"{"l.1.weight":{"dtype":"F32","shape":[],"data_offsets":[0,4]}}"#;
const INDEX: &str = r#"{"metadata": {}, "weight_map": {"e": "m-1-of-2.safetensors", "l.0.weight": "m-1-of-2.safetensors", "l.1.weight": "m-2-of-2.safetensors"}}"#;

pub fn seeds() -> Vec<Vec<u8>> {
    let shards = [file("src/m-1-of-2.safetensors", FIRST), file("src/m-2-of-2.safetensors", SECOND)].concat();
    let raw = [&SECOND.len().to_le_bytes(), SECOND.as_bytes(), &[0; 4]].concat();
    // A single file has its manifest and its quanto map in its header.
    bundle::unpack(&models::model("wide", WIDE));
    let recipe = runs::recipe("kind = 'quantize'").unwrap();
    ckptforge_pipeline::convert(
        "wide",
        "src/one.safetensors",
        &recipe,
        &runs::options(),
        &Default::default(),
    )
    .unwrap();
    vec![
        [shards.clone(), file("src/m.safetensors.index.json", INDEX), file("src/sub/notes.txt", "text")]
            .concat(),
        shards,
        file("src/model.safetensors", raw),
        bundle::pack("src"),
    ]
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    runs::blaming_input(inspect("src"))?;
    let verified = runs::verify("src", None, None);
    runs::convert("src", &runs::recipe("kind = 'rename'\nadd-prefix = 'p'")?).and(verified)
}
