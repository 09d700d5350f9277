//! Imatrix files, in GGUF and in the older format.

use crate::bundle::{self, file};
use crate::models::{self, STACKED};
use crate::runs::{self, Outcome};

const NAME: &str = "blk.0.ffn_down_exps.weight";

pub fn seeds() -> Vec<Vec<u8>> {
    let long = |number: usize| (number as u64).to_le_bytes().to_vec();
    let short = |number: usize| (number as u32).to_le_bytes().to_vec();
    let text = |text: &str| [long(text.len()), text.into()].concat();
    let sums: Vec<u8> = (1..=64u8).flat_map(|sum| f32::from(sum).to_le_bytes()).collect();
    let tensor = |suffix: &str, width, offset| {
        [text(&format!("{NAME}.{suffix}")), short(2), long(width), long(2), short(0), long(offset)].concat()
    };
    let mut gguf = [
        [b"GGUF".to_vec(), short(3), long(2), long(3)].concat(),
        [text("general.type"), short(8), text("imatrix")].concat(),
        [text("general.alignment"), short(4), short(8)].concat(),
        [text("imatrix.datasets"), short(9), short(8), long(1), text("a")].concat(),
        tensor("in_sum2", 32, 0),
        tensor("counts", 1, sums.len()),
    ]
    .concat();
    gguf.resize(gguf.len().next_multiple_of(8), 0);
    gguf.extend(&sums);
    gguf.extend([3f32, 5.0].map(f32::to_le_bytes).concat());
    let older = [short(1), short(NAME.len()), NAME.into(), short(1), short(64), sums].concat();
    [gguf, older].map(|imatrix| [models::model("src", STACKED), file("imatrix", imatrix)].concat()).into()
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    runs::convert("src", &runs::recipe("kind = 'quantize'\nformat = 'nvfp4'\nimportance = 'imatrix'")?)
}
