//! Every kind of map, and patterns and substitutions, applied to fixed models.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::bundle::{self, file};
use crate::runs::{self, Outcome};

/// A kind of map, and how to apply it.
struct MapFile {
    name: &'static str,
    /// The fixed model that the map is applied to.
    model: &'static str,
    /// The stage's keys in TOML. The last key has no value yet, and gets the file's name.
    keys: &'static str,
    seed: &'static str,
}

const FILES: [MapFile; 11] = [
    MapFile { name: "keys.toml", model: "dense", keys: "kind = 'rename'\nto = 'b'\nmap", seed: KEYS },
    MapFile { name: "experts.toml", model: "stacked", keys: "kind = 'rename'\nto = 'b'\nmap", seed: EXPERTS },
    MapFile { name: "ranks.toml", model: "dense", keys: "kind = 'rename'\nranks = 2\nmap", seed: RANKS },
    MapFile {
        name: "literal.json",
        model: "wide",
        keys: "kind = 'rename'\nunmapped = 'keep'\nmap",
        seed: r#"{"a.weight": "b.weight", "scalar": "s"}"#,
    },
    MapFile {
        name: "quanto.json",
        model: "wide",
        keys: "kind = 'quantize'\nmap",
        seed: r#"{"a": {"weights": "qint4", "activations": "none"}}"#,
    },
    MapFile {
        name: "tier.json",
        model: "stacked",
        keys: "kind = 'quantize'\nformat = 'mxfp8'\ntier",
        seed: r#"{"module_prefixes": ["layers.0.self_attn", "down_proj"]}"#,
    },
    MapFile {
        name: "bits.json",
        model: "stacked",
        keys: "kind = 'hybrid'\nbit-map",
        seed: r#"{"quantization_config": {"hybrid_bit_map": {"0": [4, 3]}}}"#,
    },
    MapFile {
        name: "scores.json",
        model: "stacked",
        keys: "kind = 'hybrid'\nkeep-experts = 1\nscores",
        seed: r#"{"scores": {"0": [0.5, 2]}}"#,
    },
    MapFile { name: "groups.json", model: "dense", keys: "kind = 'compress'\npatterns", seed: GROUPS },
    MapFile { name: "members.json", model: "foreign", keys: "kind = 'decompress'\npatterns", seed: GROUPS },
    MapFile {
        name: "shapes.json",
        model: "foreign",
        keys: "kind = 'decompress'\nshapes",
        seed: r#"{"lm_head.weight": [2, 64]}"#,
    },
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

const RANKS: &str = r#"carry = ["{rest}"]
placeholders = { rest = "**" }
dialect = { a = {}, b = {} }
ranks = { dialect = "b", divides = ["hidden_size"], split = [{ axis = 1, names = ["h.{n}.qk"] }], plain = ["{rest}"] }
own-config = { dialect = "b", file = "own/config.json", pairs = [{ own = "dim", hf = "hidden_size", own-default = 4 }] }
[[group]]
prefix = { a = "model.layers.{n}.", b = "h.{2*n+1}." }
rules = [
{ a = ["self_attn.q_proj.weight", "self_attn.k_proj.weight"], b = { name = "qk", interleave = 2 } },
{ a = "mlp.down_proj.weight", b = { name = "down", reshape = { from = [0, -1], to = [0, 2, -1] } } },
]
"#;

/// A pattern, a regex and a template, on a line each.
const RULES: [&str; 2] = [
    "layers.{0..3,7}.**.[!a]_pro?\n(\\w+)\\.(\\d)\n\\g<2>.\\1",
    "re:(?!lm_)(?i)[a-z.]{1,19}_tokens\n(?<=\\.)(q|k)_\n${1}x",
];

pub fn seeds() -> Vec<Vec<u8>> {
    let files = FILES.iter().map(|map| file(map.name, map.seed));
    files.chain(RULES.map(|rules| file("rules", rules))).collect()
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    if let Some(MapFile { name, model, keys, .. }) = FILES.iter().find(|map| Path::new(map.name).is_file()) {
        return runs::convert(&format!("/fixed/{model}"), &runs::recipe(&format!("{keys} = '{name}'"))?);
    }
    let rules = fs::read_to_string("rules")?;
    let mut lines = rules.lines().map(Value::from);
    let mut next_line = || lines.next().unwrap_or("".into());
    let pattern = next_line();
    let regex = next_line();
    let template = next_line();
    let keys = format!("kind = 'rename'\ndrop = {pattern}\nsub = [{regex}, {template}]");
    runs::convert("/fixed/dense", &runs::recipe(&keys)?)
}
