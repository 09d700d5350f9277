//! Model cards, as a conversion rewrites them. The target `tokenizer` has them as they become a GGUF's keys.

use std::fs;

use crate::bundle;
use crate::models::model;
use crate::runs::{self, Outcome};

const CARDS: [&str; 4] = [
    "---\n# Mine.\nlicense: mit\nbase_model:\n- org/parent\ntags: [chat, 1]\nwidget:\n- text: |\n    a\n---\n# Title\n",
    "\u{feff}\r\n---\r\n{license: mit, 'tags': nvfp4, ? [a]: !!str b}\r\n--- \r\nWords.",
    "---\nbase_model: org/a\nbase_model_relation: finetune\n---\n<!-- ckptforge: start -->\nOld.\n<!-- ckptforge: end -->\n",
    "---\na: &a [1]\nb: *a\n---\n",
];

pub fn seeds() -> Vec<Vec<u8>> {
    CARDS.map(Vec::from).into()
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(&model("src", "a.weight BF16 1,32"));
    fs::write("src/README.md", input).unwrap();
    let recipe = runs::recipe("kind = 'cast'\ndtype = 'f16'")?;
    runs::convert("src", &recipe).expect("a bad card only warns");
    Ok(())
}
