//! The tables and streams of DF11 groups, with our records and without.

use crate::bundle;
use crate::models::{DENSE, converted};
use crate::runs::{self, Outcome};

pub fn seeds() -> Vec<Vec<u8>> {
    let one_group = "model.layers.0.mlp.up_proj.weight BF16 4,32\nmodel.layers.0.mlp.up_proj.bias BF16 4
model.layers.0.mlp.down_proj.weight BF16 32,4\nmodel.layers.0.mlp.down_proj.bias BF16 32";
    // This tensor is long enough for the decoder to interleave its blocks.
    let many_blocks = "w BF16 70000";
    vec![
        converted("src", one_group, "kind = 'compress'", true),
        converted("src", one_group, "kind = 'compress'", false),
        converted("src", DENSE, "kind = 'compress'", false),
        converted("src", "w BF16 17000", "kind = 'compress'\nfor = 'storage'", true),
        converted("src", many_blocks, "kind = 'compress'\nfor = 'storage'", true),
    ]
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    let verified = runs::verify("src", None, None);
    let decompressed = runs::convert("src", &runs::recipe("kind = 'decompress'")?);
    if let (Ok(()), Err(error)) = (&verified, &decompressed) {
        assert!(
            !error.to_string().contains("disagrees with gaps"),
            "verify passed a stream that cannot be decoded: {error}"
        );
    }
    verified.and(decompressed)
}
