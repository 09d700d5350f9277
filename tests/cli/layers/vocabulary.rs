//! The engine moves tensors. What they mean is the business of the crates above it.

use super::sources::{self, Sources};

/// Number formats, conventions, loaders, models, and the keys and tensor names that belong to them.
/// Containers and their dtypes, such as safetensors and `F8_E4M3`, are the engine's to know.
const FORBIDDEN: &str = "
    quanto qint qfloat compressed_tensors modelopt comfy fine_grained fp8_block fp8_channel
    df11 dfloat nvfp mxfp nf3 nf4 gptq awq bitsandbytes torchao hybrid tier
    transformers diffusers vllm sglang mmgp
    deepseek dsv4 llama granite qwen mistral mixtral gemma glm gpt smollm
    quantization_config quant_method hf_quant_config text_config tie_word_embeddings
    lm_head embed_tokens self_attn weight_scale scale_inv
";

/// Whether a word starts at byte `at`. `tier` starts a word in `max_tier` and `MaxTier`, but not in
/// `frontier`.
fn starts_word(line: &[u8], at: usize) -> bool {
    let Some(before) = line[..at].last() else { return true };
    !before.is_ascii_alphabetic() || before.is_ascii_lowercase() && line[at].is_ascii_uppercase()
}

/// Each forbidden word in code, comments and strings, as `path:line: word`.
fn forbidden_words(sources: &Sources) -> Vec<String> {
    let mut found = Vec::new();
    for (path, text) in sources {
        for (number, line) in (1..).zip(text.lines()) {
            let folded = line.to_ascii_lowercase().replace('-', "_");
            for word in FORBIDDEN.split_whitespace() {
                let spellings = [word.to_owned(), word.replace('_', "")];
                let mut matches =
                    spellings.iter().flat_map(|spelling| folded.match_indices(spelling.as_str()));
                if matches.any(|(at, _)| starts_word(line.as_bytes(), at)) {
                    found.push(format!("{path}:{number}: {word}"));
                }
            }
        }
    }
    found
}

#[test]
fn the_engine_names_no_format_loader_or_model() {
    let engine = sources::read(&sources::crates()["engine"]);
    assert!(engine.contains_key("Cargo.toml") && engine.contains_key("src/lib.rs"));
    let found = forbidden_words(&engine);
    assert!(found.is_empty(), "crates/engine names a format, loader or model:\n{}", found.join("\n"));
}

#[test]
fn a_forbidden_word_is_found_in_any_spelling_but_not_inside_another_word() {
    let code = "// As vLLM does.\n\
                struct PackedDf11(CompressedTensors);\n\
                const HEAD: &str = \"model.lm_head\";\n\
                // A prettier frontier of safetensors transforms.";
    let example = sources::inline(&[("Cargo.toml", "# compressed-tensors"), ("lib.rs", code)]);
    let expected = [
        "Cargo.toml:1: compressed_tensors",
        "lib.rs:1: vllm",
        "lib.rs:2: compressed_tensors",
        "lib.rs:2: df11",
        "lib.rs:3: lm_head",
    ];
    assert_eq!(forbidden_words(&example), expected);
}
