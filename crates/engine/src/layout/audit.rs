//! Whether the config and the quanto map tell the truth about the tensors.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

use super::config::{self, BLOCK_KEY, COMPRESSED_TENSORS, FINE_GRAINED, MODELOPT};
use super::{Family, Quantised, Tile};
use crate::checkpoint::Checkpoint;
use crate::pattern::{Pattern, RegexBudget};
use crate::quanto_map::NONE;
use crate::roles::Role;
use crate::{layout, names, some_of};

/// Module names and patterns from a config.
struct ModuleList<'a> {
    exact: HashSet<&'a str>,
    patterns: Vec<Pattern>,
}

impl<'a> ModuleList<'a> {
    /// In compressed-tensors an entry is a whole name or a regex; elsewhere it may be a part of a name.
    fn new(
        list: &'a Value,
        takes_parts: bool,
        modules: &BTreeMap<&str, Option<&Quantised>>,
        budget: &mut RegexBudget,
    ) -> ModuleList<'a> {
        let exact: HashSet<&str> = list.as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let loose = exact
            .iter()
            .filter(|entry| entry.starts_with("re:") || (takes_parts && !modules.contains_key(**entry)));
        ModuleList {
            patterns: loose.filter_map(|entry| Pattern::from_config(entry, budget).ok()).collect(),
            exact,
        }
    }

    fn has(&self, module: &str) -> bool {
        self.exact.contains(module)
            || self.patterns.iter().any(|pattern| pattern.matches(module).unwrap_or(false))
    }
}

/// The modules about which something is untrue, by what it is.
#[derive(Default)]
struct Untruths<'a>(BTreeMap<String, Vec<&'a str>>);

impl<'a> Untruths<'a> {
    /// `fits` is `None` if the description has the module plain, and else whether it has its layout right.
    fn judge(&mut self, source: &str, module: &'a str, weight: Option<&Quantised>, fits: Option<bool>) {
        let untruth = match (weight, fits) {
            (Some(weight), None) => {
                format!("{source} leaves out modules that are stored as {}", weight.layout.name)
            }
            (Some(weight), Some(false)) => {
                format!("{source} gives another format for modules that are stored as {}", weight.layout.name)
            }
            (None, Some(_)) => format!("{source} calls modules quantised that are not"),
            _ => return,
        };
        self.0.entry(untruth).or_default().push(module);
    }
}

/// One message for each way in which a loader would be misled. A lone file has no config to be wrong.
pub fn audit(checkpoint: &Checkpoint, weights: &[Quantised], is_folder: bool) -> Vec<String> {
    let is_linear =
        |module: &&str| [Role::Linear, Role::Head].contains(&Role::of(module, &checkpoint.config));
    let matrices = layout::plain(&checkpoint.tensors, weights)
        .into_iter()
        .filter(|(_, tensor)| tensor.spec.shape.len() == 2);
    let plain = matrices
        .filter_map(|(name, _)| names::module_of_weight(name))
        .filter(is_linear)
        .map(|module| (module, None));
    let modules: BTreeMap<&str, Option<&Quantised>> =
        plain.chain(weights.iter().map(|weight| (weight.module(), Some(weight)))).collect();

    let mut untruths = Untruths::default();
    match checkpoint.config.get(BLOCK_KEY) {
        Some(block) => audit_block(block, &modules, &mut untruths),
        None if checkpoint.config.get("model_type").is_some()
            && config::render_block(checkpoint, weights, &[]).is_some() =>
        {
            modules.iter().for_each(|(module, weight)| untruths.judge("config.json", module, *weight, None));
        }
        None => {}
    }
    let is_described_by_config =
        checkpoint.config.get(BLOCK_KEY).is_some_and(|block| block["quant_method"] == "quanto");
    if !checkpoint.quanto_map.is_empty() || (is_folder && !is_described_by_config) {
        audit_quanto_map(checkpoint, weights, &mut untruths);
    }
    untruths
        .0
        .into_iter()
        .map(|(untruth, modules)| format!("{untruth}: {}", some_of(&names::fold(modules))))
        .collect()
}

fn audit_quanto_map<'a>(checkpoint: &'a Checkpoint, weights: &'a [Quantised], untruths: &mut Untruths<'a>) {
    let listed = checkpoint.quanto_map.iter().filter(|(_, entry)| entry.weights != NONE);
    let mut modules: BTreeMap<&str, Option<&Quantised>> =
        listed.map(|(module, _)| (module.as_str(), None)).collect();
    modules.extend(
        weights
            .iter()
            .filter(|weight| weight.layout.family == Family::Quanto)
            .map(|weight| (weight.module(), Some(weight))),
    );
    for (module, weight) in modules {
        let stated = checkpoint
            .quanto_map
            .get(module)
            .map(|entry| if entry.weights == "qfloat8" { "qfloat8_e4m3fn" } else { &entry.weights });
        let fits = stated
            .map(|stated| weight.is_some_and(|weight| layout::quanto_qtype(weight, checkpoint) == stated));
        untruths.judge("the quanto map", module, weight, fits);
    }
}

fn audit_block<'a>(
    block: &Value,
    modules: &BTreeMap<&'a str, Option<&Quantised>>,
    untruths: &mut Untruths<'a>,
) {
    let method = block["quant_method"].as_str().unwrap_or_default();
    let skipped = ["ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules"]
        .iter()
        .map(|key| &block[key])
        .find(|list| list.is_array());
    let budget = &mut RegexBudget::default();
    let ignore =
        ModuleList::new(skipped.unwrap_or(&Value::Null), method != COMPRESSED_TENSORS, modules, budget);
    let groups = block["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let groups: Vec<_> = groups
        .map(|group| (ModuleList::new(&group["targets"], false, modules, budget), &group["weights"]))
        .collect();
    let has_any = modules.values().any(Option::is_some);

    for (module, weight) in modules {
        let is = |fits: &dyn Fn(&layout::Layout) -> bool| {
            weight.is_some_and(|weight| weight.layout.family == Family::Foreign || fits(weight.layout))
        };
        let fits = match method {
            COMPRESSED_TENSORS => {
                let group = groups
                    .iter()
                    .find(|(targets, _)| targets.has(module))
                    .or_else(|| groups.iter().find(|(targets, _)| targets.has("Linear")));
                group.map(|(_, stated)| stated).filter(|stated| !stated.is_null()).map(|stated| {
                    is(&|layout| {
                        let (_, real, _) = config::scheme(layout, config::DEFAULT_BLOCK);
                        layout.family == Family::CompressedTensors
                            && ["num_bits", "type", "strategy"].iter().all(|key| stated[key] == real[key])
                    })
                })
            }
            // DeepSeek's own configs have no list, and leave it to the loader to know.
            FINE_GRAINED if weight.is_none() && skipped.is_none() && has_any => None,
            FINE_GRAINED => Some(is(&|layout| layout.family == Family::FineGrained)),
            MODELOPT if block["hybrid_bit_map"].is_object() => {
                // The tier is in `ignore`, and is told by its dtypes alone.
                let is_tier = weight.is_some_and(|weight| weight.layout.code == layout::Code::Byte);
                let fits =
                    (!ignore.has(module)).then(|| is(&|layout| Some(layout) == hybrid_layout(block, module)));
                untruths.judge("config.json", module, *weight, fits.or(is_tier.then_some(true)));
                continue;
            }
            MODELOPT => {
                let algorithm = if block["quant_algo"] == "MIXED_PRECISION" {
                    &block["quantized_layers"][module]
                } else {
                    block
                };
                let stated = algorithm["quant_algo"].as_str().map(|name| name.trim_start_matches("W4A16_"));
                stated.map(|stated| {
                    is(&|layout| match layout.tile {
                        Tile::Group(_) => {
                            stated.contains(config::algorithm(layout).0.trim_start_matches("W4A16_"))
                        }
                        _ => stated.starts_with("FP8"),
                    })
                })
            }
            _ => continue,
        };
        untruths.judge("config.json", module, *weight, fits.filter(|_| !ignore.has(module)));
    }
}

/// What a hybrid's loaders take a routed expert's module for.
fn hybrid_layout(block: &Value, module: &str) -> Option<&'static layout::Layout> {
    let expert = crate::roles::expert(module)?;
    match expert
        .layer
        .and_then(|layer| block["hybrid_bit_map"].get(layer.to_string()))
        .map(|bits| bits[expert.number as usize].as_u64())
    {
        Some(Some(3)) => Some(&layout::NF3),
        Some(Some(4)) if block["kept_format"] == "mxfp4_e8m0k32" => Some(&layout::MXFP4_MODELOPT),
        Some(Some(4)) | None => Some(&layout::NVFP4_MODELOPT),
        Some(_) => None,
    }
}
