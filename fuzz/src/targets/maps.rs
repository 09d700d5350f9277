//! Every kind of map, and patterns and substitutions, applied to fixed models.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::bundle::{self, file};
use crate::runs::{self, Outcome};

/// A file's name, the model that it is for, the stage that takes it, and a seed.
const FILES: [(&str, &str, &str, &str); 10] = [
    ("keys.toml", "dense", "kind = 'rename'\nto = 'b'\nmap", KEYS),
    ("experts.toml", "stacked", "kind = 'rename'\nto = 'b'\nmap", EXPERTS),
    (
        "literal.json",
        "wide",
        "kind = 'rename'\nunmapped = 'keep'\nmap",
        r#"{"a.weight": "b.weight", "scalar": "s"}"#,
    ),
    (
        "quanto.json",
        "wide",
        "kind = 'quantize'\nmap",
        r#"{"a": {"weights": "qint4", "activations": "none"}}"#,
    ),
    (
        "tier.json",
        "stacked",
        "kind = 'quantize'\nformat = 'mxfp8'\ntier",
        r#"{"module_prefixes": ["layers.0.self_attn", "down_proj"]}"#,
    ),
    (
        "bits.json",
        "stacked",
        "kind = 'hybrid'\nbit-map",
        r#"{"quantization_config": {"hybrid_bit_map": {"0": [4, 3]}}}"#,
    ),
    ("scores.json", "stacked", "kind = 'hybrid'\nkeep-experts = 1\nscores", r#"{"scores": {"0": [0.5, 2]}}"#),
    ("groups.json", "dense", "kind = 'compress'\npatterns", GROUPS),
    ("members.json", "foreign", "kind = 'decompress'\npatterns", GROUPS),
    ("shapes.json", "foreign", "kind = 'decompress'\nshapes", r#"{"lm_head.weight": [2, 64]}"#),
];

const GROUPS: &str = r#"{"threads_per_block": [512], "pattern_dict": {"lm_head|model\\.embed_tokens": [],
"model\\.layers\\.\\d+": ["mlp.down_proj", "self_attn.k_proj", "self_attn.q_proj"]}}"#;

const KEYS: &str = r#"carry = ["{rest}"]
placeholders = { rest = "**", part = ["down", "up"], any = "*" }
params = { heads = ["num_attention_heads"], size = ["hidden_size / hidden_size", "num_experts"] }
dialect = { a = { optional-prefixes = ["model."] }, b = { file = "new", scale = "scale" } }
config = [{ dialect = "b", rows = { v = "lm_head.weight" }, keys = { h = ["dim"] } }]
[[group]]
prefix = { a = "layers.{n}.", b = "h.{n}." }
rules = [
{ a = ["self_attn.q_proj.weight", "self_attn.k_proj.weight"], b = { name = "qk.weight", rope = 4, heads = "heads" }, sizes = ["size", 1] },
{ a = { name = "mlp.{part}_proj.{any}", aliases = ["{part}.{any}"] }, b = { name = "{part}.{any}.t", transpose = true, swap-halves = true } },
]
"#;

const EXPERTS: &str = r#"carry = ["{rest}"]
placeholders = { rest = "**" }
dialect = { a = {}, b = {}, c = { like = "b", input-only = true } }
[[group]]
prefix = { a = "model.layers.{n}.mlp.experts." }
rules = [
{ stack = "e", axis = 1, a = "gate_up_proj", b = ["{n}.{e}.gate.weight", "{n}.{e}.up.weight"] },
{ stack = "e", count = 2, a = "down_proj", b = { name = "{n}.down", flat = true } },
]
"#;

/// A pattern, a regex and a template, on a line each.
const RULES: [&str; 2] = [
    "layers.{0..3,7}.**.[!a]_pro?\n(\\w+)\\.(\\d)\n\\g<2>.\\1",
    "re:(?!lm_)(?i)[a-z.]{1,19}_tokens\n(?<=\\.)(q|k)_\n${1}x",
];

pub fn seeds() -> Vec<Vec<u8>> {
    let files = FILES.iter().map(|(name, .., seed)| file(name, seed));
    files.chain(RULES.map(|rules| file("rules", rules))).collect()
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    if let Some((name, model, keys, _)) = FILES.iter().find(|(name, ..)| Path::new(name).is_file()) {
        return runs::convert(&format!("/fixed/{model}"), &runs::recipe(&format!("{keys} = '{name}'"))?);
    }
    let rules = fs::read_to_string("rules").map_err(|error| error.to_string())?;
    let mut lines = rules.lines().map(Value::from);
    let [pattern, regex, template] = [(); 3].map(|()| lines.next().unwrap_or("".into()));
    let keys = format!("kind = 'rename'\ndrop = {pattern}\nsub = [{regex}, {template}]");
    runs::convert("/fixed/dense", &runs::recipe(&keys)?)
}
