//! GGUF files, whole and in splits.

use ckptforge_pipeline::{Progress, Recipe, convert, inspect};

use crate::bundle::{self, file};
use crate::runs::{self, Outcome};

const CONFIG: &str = r#"{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 3, "hidden_size": 32,
"intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": true}"#;
const TOKENIZER: &str = r#"{"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
"added_tokens": [], "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}}"#;

fn write(source: &str, destination: &str, recipe: &str) -> Outcome {
    let recipe = Recipe::from_toml(recipe)?;
    runs::blaming_input(convert(source, destination, &recipe, &runs::options(), &Progress::default()))
        .map(drop)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let matrices = ["q", "k", "v", "o"].map(|part| format!("self_attn.{part}")).into_iter();
    let matrices = matrices.chain(["gate", "up", "down"].map(|part| format!("mlp.{part}")));
    let mut lines =
        Vec::from_iter(matrices.map(|name| format!("model.layers.0.{name}_proj.weight BF16 32,32")));
    lines.extend(
        ["input", "post_attention"].map(|name| format!("model.layers.0.{name}_layernorm.weight BF16 32")),
    );
    lines.extend(["model.norm.weight BF16 32", "model.embed_tokens.weight BF16 3,32"].map(String::from));
    let model = [
        file("hf/model.tensors", lines.join("\n")),
        file("hf/config.json", CONFIG),
        file("hf/tokenizer.json", TOKENIZER),
    ];
    let seed = |(settings, format)| {
        bundle::unpack(&model.concat());
        write("hf", "src/m.gguf", &format!("{settings}\n[[stage]]\nkind = 'quantize'\nformat = '{format}'"))
            .unwrap();
        bundle::pack("src")
    };
    [("", "q4_0"), ("max-shard-size = '4kB'", "iq4_nl")].map(seed).into()
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    runs::blaming_input(inspect("src/m.gguf"))?;
    let verified = runs::verify("src/m.gguf", None, None);
    runs::clear_output();
    let dequantize = "[[stage]]\nkind = 'dequantize'\n";
    let again = write(
        "src/m.gguf",
        "out/m.gguf",
        &format!("{dequantize}[[stage]]\nkind = 'quantize'\nformat = 'q5_k_m'"),
    );
    if again.is_ok() {
        inspect("out/m.gguf").expect("our own output opens");
    }
    runs::clear_output();
    let recipe = Recipe::from_toml(dequantize)?;
    let back = convert("src/m.gguf", "out", &recipe, &runs::options(), &Progress::default());
    runs::check_output(back).and(again).and(verified)
}
