//! A safetensors header's metadata as a GGUF's keys, and back.

use ckptforge_engine::{Metadata, PlanContext};
use ckptforge_store::gguf::Keys;

/// Keys that start so describe one file, and would be untrue of another.
const OF_THE_FILE: [&str; 5] = ["general.", "split.", "quantize.", "comfy.gguf.", "ckptforge"];

/// The framework that saved a safetensors file.
const FORMAT: &str = "format";

/// ComfyUI takes settings of LTX and Wan from this key.
const CONFIG: &str = "config";

fn is_of_the_model(key: &str) -> bool {
    !key.is_empty() && key != FORMAT && !OF_THE_FILE.iter().any(|start| key.starts_with(start))
}

pub(super) fn export(metadata: &Metadata, keys: &mut Keys, context: &mut PlanContext) {
    for (key, text) in metadata.iter().filter(|(key, _)| is_of_the_model(key)) {
        keys.insert(key.clone(), text.as_str().into());
    }
    if keys.contains_key(CONFIG) {
        context.warn(
            "the source's header has a `config`, from which ComfyUI takes settings. The GGUF keeps it, but ComfyUI-GGUF \
             of 2025 does not pass it on",
        );
    }
}

pub(super) fn import(keys: &Keys) -> Metadata {
    let own = keys.iter().filter(|(key, _)| is_of_the_model(key));
    let texts = own.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned())));
    texts.chain([(FORMAT.into(), "pt".into())]).collect()
}
