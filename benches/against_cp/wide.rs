//! A whole Llama for the GGUF rows, with a config and a tokenizer. Its widths are multiples of 256, since the K
//! types fit no others.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::error::Result;
use crate::model::{Shapes, write_weights};

const WIDTH: usize = 1024;
const KEY_WIDTH: usize = 256;
const MLP_WIDTH: usize = 3584;
const LAYERS: usize = 24;

/// The head then holds 5% of the weights, and 6.5% in Llama 3 8B. Under Q4_0 it is Q6_K, which takes longer.
const VOCABULARY: usize = 16384;

pub fn generate(folder: &Path) -> Result<()> {
    fs::create_dir(folder)?;
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCABULARY,
        "hidden_size": WIDTH, "intermediate_size": MLP_WIDTH, "num_hidden_layers": LAYERS,
        "num_attention_heads": WIDTH / 64, "num_key_value_heads": KEY_WIDTH / 64, "tie_word_embeddings": false,
    });
    fs::write(folder.join("config.json"), config.to_string())?;
    fs::write(folder.join("tokenizer.json"), tokenizer().to_string())?;
    write_weights(shapes(), &folder.join("model.safetensors"))
}

fn shapes() -> Shapes {
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), vec![VOCABULARY, WIDTH]),
        ("lm_head.weight".to_owned(), vec![VOCABULARY, WIDTH]),
        ("model.norm.weight".to_owned(), vec![WIDTH]),
    ];
    let modules = [
        ("self_attn.q_proj", vec![WIDTH, WIDTH]),
        ("self_attn.k_proj", vec![KEY_WIDTH, WIDTH]),
        ("self_attn.v_proj", vec![KEY_WIDTH, WIDTH]),
        ("self_attn.o_proj", vec![WIDTH, WIDTH]),
        ("mlp.gate_proj", vec![MLP_WIDTH, WIDTH]),
        ("mlp.up_proj", vec![MLP_WIDTH, WIDTH]),
        ("mlp.down_proj", vec![WIDTH, MLP_WIDTH]),
        ("input_layernorm", vec![WIDTH]),
        ("post_attention_layernorm", vec![WIDTH]),
    ];
    for layer in 0..LAYERS {
        shapes.extend(
            modules.clone().map(|(name, shape)| (format!("model.layers.{layer}.{name}.weight"), shape)),
        );
    }
    shapes
}

/// A byte-level BPE of the 256 bytes, and of as many pairs of them as fill the vocabulary.
fn tokenizer() -> Value {
    // These are the characters that stand for bytes: the printable ones, and 68 more for the rest.
    let bytes: Vec<char> = ('!'..='~').chain('¡'..='¬').chain('®'..='\u{143}').collect();
    let pairs = bytes.iter().flat_map(|first| bytes.iter().map(move |second| (first, second)));
    let pairs = pairs.take(VOCABULARY - bytes.len());
    let merges: Vec<String> = pairs.map(|(first, second)| format!("{first} {second}")).collect();
    let tokens = bytes.iter().map(char::to_string).chain(merges.iter().map(|merge| merge.replace(' ', "")));
    let vocabulary: Map<String, Value> = tokens.zip((0..).map(|id: u32| id.into())).collect();
    let byte_level =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    })
}
