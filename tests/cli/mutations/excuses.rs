//! The changes that `verify` may pass, each with its reason.

/// One changed field that `verify` passed, in words.
pub struct Mutation {
    /// The commands that made the output.
    pub output: String,
    /// The document's name and the path to the field, joined by `/`.
    pub field: String,
    /// The field's value before the change, as JSON.
    pub old: String,
    pub change: String,
    /// What `verify` then listed as not checked.
    pub not_checked: String,
}

/// Patterns for the fields of a [`Mutation`]. `*` stands for any text, and `|` separates choices.
struct Excuse {
    output: &'static str,
    field: &'static str,
    old: &'static str,
    change: &'static str,
    not_checked: &'static str,
}

const fn excuse(field: &'static str, change: &'static str) -> Excuse {
    Excuse { output: "*", field, old: "*", change, not_checked: "*" }
}

/// No loader would notice these changes, or every loader would still compute the right values.
const HARMLESS: &[Excuse] = &[
    // These lists are sets, and the name of a group is only a label.
    excuse("*/ignore|*/modules_to_not_convert|*/targets|*/module_prefixes", "reordered"),
    excuse("*/config_groups/group_0|*/config_groups/group_1", "renamed"),
    // The added module is already a target: of this group, or of a later one, which wins.
    excuse("*/targets", "extended by *"),
    // No loader takes an Embedding for a Linear.
    Excuse { old: "*embed_tokens\"", ..excuse("*/ignore/*|*/modules_to_not_convert/*", "*") },
    // The block of a mix names each quantised module, so all others are plain without a list.
    Excuse { output: "*; *", ..excuse("*/ignore|*/ignore/*", "removed|set to *") },
    // The loader's default is the value that was removed.
    Excuse { old: "null", ..excuse("*", "removed") },
    Excuse { old: "8", ..excuse("*/num_bits", "removed") },
    Excuse { old: "\"int\"", ..excuse("*/type", "removed") },
    excuse("*/symmetric|*/weights/dynamic|*/fmt", "removed"),
    Excuse { old: "false", ..excuse("config.json/tie_word_embeddings", "removed") },
    // compressed-tensors infers these from the group's other keys, and only MXFP8 needs `scale_dtype`.
    excuse("*/config_groups/*/format", "removed"),
    Excuse { old: "\"group\"", ..excuse("*/strategy", "removed") },
    Excuse { output: "*fp4*", ..excuse("*/scale_dtype", "removed") },
    // ModelOpt's algorithm implies its group size.
    excuse("*/quantization_config/group_size|*/quantized_layers/*/group_size", "removed"),
    // The same weights run with plain activations, or with one dynamic scale for all tokens.
    excuse("*/input_activations", "removed"),
    excuse("*/input_activations/strategy", "removed|set to \"tensor\""),
    // INT8 runs as well with a zero point for each token.
    Excuse { output: "*int8*", ..excuse("*/input_activations/symmetric", "set to false") },
    // No loader reads these.
    excuse("*dfloat11_config/version|*.index.json/metadata/total_size", "*"),
    excuse("*.index.json/metadata", "set to {}"),
    excuse("ckptforge.groups/*/crc32", "*"),
    excuse("ckptforge.groups/*/shape", "reordered"),
];

/// The tensors cannot tell whether these changes matter, so `verify` must say that it did not check them.
const UNDECIDABLE: &[Excuse] = &[
    // The key may be one that a later release of the library reads.
    Excuse { not_checked: "*xinput_activations*", ..excuse("*/input_activations", "renamed") },
    // An I8 may hold fewer bits, rotated values, or a format of a later ComfyUI.
    Excuse { not_checked: "*fit their num_bits*", ..excuse("*/weights/num_bits", "set to *") },
    Excuse { not_checked: "*rotated as marked*", ..excuse("comfy_quant/convrot", "removed|set to false") },
    Excuse {
        output: "*convrot*",
        not_checked: "*ComfyUI's format*",
        ..excuse("comfy_quant/format", "set to *")
    },
    // Most model classes keep these modules plain whatever the list says.
    Excuse { old: "*eh_proj\"", not_checked: "*eh_proj*", ..excuse("*/ignore/*", "*") },
    Excuse { old: "*mlp.gate\"", not_checked: "*mlp.gate*", ..excuse("*/ignore/*", "*") },
    // Any set of plain modules can be quantised at load.
    Excuse {
        output: "*--dense bf16",
        not_checked: "*the tier should list*",
        ..excuse("mxfp8_tier.json/module_prefixes*", "removed|set to []")
    },
    // The group then looks like one that dfloat11 wrote.
    Excuse { not_checked: "*the order of the members*", ..excuse("ckptforge.groups/*", "removed|renamed") },
];

impl Mutation {
    pub fn is_excused(&self) -> bool {
        HARMLESS.iter().chain(UNDECIDABLE).any(|excuse| {
            matches(excuse.output, &self.output)
                && matches(excuse.field, &self.field)
                && matches(excuse.old, &self.old)
                && matches(excuse.change, &self.change)
                && matches(excuse.not_checked, &self.not_checked)
        })
    }
}

fn matches(choices: &str, text: &str) -> bool {
    choices.split('|').any(|pattern| matches_one(pattern, text))
}

fn matches_one(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let Some(text) = text.strip_prefix(start) else { return false };
    (0..=text.len()).any(|skipped| text.get(skipped..).is_some_and(|tail| matches_one(rest, tail)))
}
