//! `quant_method: modelopt` and hf_quant_config.json, as vLLM reads them.

use std::collections::HashMap;

use serde::Deserialize;

use crate::block::{Block, Declared, SkipList, parse, skip_unknown_keys};
use crate::findings::{Fault, Findings, Reason, clipped};
use crate::granularity::Granularity;
use crate::matcher::Rule;
use crate::model::{Model, Module};
use crate::roles;
use crate::weight::{Layout, Weight};

pub(super) const KEYS: [&str; 9] = [
    "quant_method",
    "quant_algo",
    "group_size",
    "ignore",
    "exclude_modules",
    "quantized_layers",
    "producer",
    "hybrid_bit_map",
    "kept_format",
];

const MIXED: &str = "MIXED_PRECISION";

/// What a `quant_algo` makes the loader expect.
struct Algorithm {
    name: &'static str,
    layout: Layout,
    granularity: Granularity,
    has_input_scale: bool,
}

const fn algorithm(name: &'static str, layout: Layout, granularity: Granularity) -> Algorithm {
    Algorithm { name, layout, granularity, has_input_scale: false }
}

const ALGORITHMS: [Algorithm; 9] = [
    Algorithm { has_input_scale: true, ..algorithm("NVFP4", Layout::ModelOptNvfp4, Granularity::Group(16)) },
    algorithm("W4A16_NVFP4", Layout::ModelOptNvfp4, Granularity::Group(16)),
    algorithm("MXFP8", Layout::Mxfp8, Granularity::Group(32)),
    algorithm("MXFP4", Layout::ModelOptMxfp4, Granularity::Group(32)),
    Algorithm { has_input_scale: true, ..algorithm("FP8", Layout::Fp8, Granularity::Tensor) },
    algorithm("FP8_PER_CHANNEL_PER_TOKEN", Layout::Fp8, Granularity::Channel),
    algorithm("W8A16", Layout::Int8, Granularity::Channel),
    Algorithm {
        has_input_scale: true,
        ..algorithm("W8A8_SQ_PER_CHANNEL", Layout::Int8, Granularity::Channel)
    },
    algorithm("FP8_PB_WO", Layout::Fp8, Granularity::Block { rows: 128, columns: 128 }),
];

/// The algorithm of the whole model, or of one entry of `quantized_layers`.
#[derive(Clone, Copy, Deserialize)]
pub(super) struct Scheme<'a> {
    pub quant_algo: Option<&'a str>,
    pub group_size: Option<usize>,
}

#[derive(Deserialize)]
struct Lists<'a> {
    #[serde(borrow)]
    ignore: Option<Vec<&'a str>>,
    #[serde(borrow)]
    exclude_modules: Option<Vec<&'a str>>,
    #[serde(borrow)]
    quantized_layers: Option<HashMap<&'a str, Scheme<'a>>>,
}

/// The modules that stay plain. vLLM matches an entry as a substring, or as a wildcard for the whole name.
pub(super) fn skip_list(block: &Block) -> Result<SkipList<'_>, Fault> {
    let lists: Lists = parse(&block.value)?;
    let rules_of = |entry: &str| {
        vec![if entry.contains(['*', '?', '[']) { Rule::fnmatch(entry) } else { Rule::substring(entry) }]
    };
    Ok(SkipList::new(&lists.ignore.or(lists.exclude_modules).unwrap_or_default(), rules_of))
}

pub(super) fn check(block: &Block, model: &Model) -> Result<Findings, Fault> {
    let whole: Scheme = parse(&block.value)?;
    let is_mixed = whole.quant_algo == Some(MIXED);
    let layers = parse::<Lists>(&block.value)?.quantized_layers.unwrap_or_default();
    let mut findings = Findings::default();
    skip_unknown_keys(&block.value, &KEYS, &block.place, &mut findings);

    let schemes = if is_mixed { layers.values().copied().collect() } else { vec![whole] };
    for name in schemes.iter().filter_map(|scheme| scheme.quant_algo).filter(|name| find(name).is_none()) {
        // ModelOpt has more algorithms than vLLM reads, and gains new ones.
        if block.is_modelopt_export || name.ends_with("_AWQ") || name.starts_with("INT") {
            findings
                .skip(&format!("quant_algo `{}` in {}", clipped(name), block.place), Reason::UnknownMethod);
            return Ok(findings);
        }
        findings.fault(&block.place, Fault::wrong_value("quant_algo", name, "an algorithm of ModelOpt"));
    }

    let skipped = skip_list(block)?;
    let declared = |module: &Module| {
        if let Some(declared) = skipped.declared(module, model) {
            return declared;
        }
        if is_mixed {
            return declared_by_layers(module, &layers);
        }
        // vLLM leaves these towers plain whatever the list says.
        let is_exempt =
            module.weight.is_none() && roles::has_segment(module.name, &["vision_tower", "vision_model"]);
        if whole.quant_algo.is_none() || is_exempt { Declared::Plain } else { Declared::IfLinear(whole) }
    };
    let compared = block.compare(model, declared, |scheme, weight| fits(scheme, weight, block, model));
    findings.merge(block.unless_given_up(skipped.has_given_up(), compared));
    Ok(findings)
}

fn find(name: &str) -> Option<&'static Algorithm> {
    ALGORITHMS.iter().find(|algorithm| algorithm.name.eq_ignore_ascii_case(name))
}

/// An entry of `quantized_layers` names a module, or all the experts of a layer.
fn declared_by_layers<'a>(module: &Module, layers: &HashMap<&str, Scheme<'a>>) -> Declared<Scheme<'a>> {
    let mut names = module.spellings();
    if let Some((scope, _)) = module.name.split_once(".experts.") {
        names.push(format!("{scope}.experts"));
    }
    match names.iter().find_map(|name| layers.get(name.as_str())) {
        Some(scheme) if scheme.quant_algo.is_some() => Declared::ByName(*scheme),
        _ => Declared::Plain,
    }
}

fn fits(scheme: Scheme, weight: &Weight, block: &Block, model: &Model) -> Result<(), Fault> {
    let name = scheme.quant_algo.unwrap_or_default();
    // An unknown algorithm has already been reported.
    let Some(algorithm) = find(name) else { return Ok(()) };
    weight.require(
        weight.layout == algorithm.layout && algorithm.granularity.fits(weight),
        "quant_algo",
        name,
    )?;
    if let (Granularity::Group(size), Some(stated)) = (algorithm.granularity, scheme.group_size) {
        weight.require(stated == size, "group_size", stated)?;
    }
    // ModelOpt's own exports may use these names for weights that were never calibrated.
    if algorithm.has_input_scale && !block.is_modelopt_export && !weight.has("input_scale", model.subject) {
        return Err(Fault::MissingTensor("input_scale"));
    }
    Ok(())
}
