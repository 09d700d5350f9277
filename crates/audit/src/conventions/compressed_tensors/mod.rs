//! `quant_method: compressed-tensors`, as that library, transformers and vLLM read it.

mod args;
mod scheme;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use self::scheme::Scheme;
use crate::block::{Block, Declared, parse, skip_unknown_keys};
use crate::findings::{Fault, Findings, Reason};
use crate::matcher::{Matcher, Rule};
use crate::model::{Model, Module};
use crate::roles::Role;
use crate::weight::Layout;

const KEYS: [&str; 7] = [
    "quant_method",
    "format",
    "quantization_status",
    "config_groups",
    "ignore",
    "version",
    "global_compression_ratio",
];

/// Endings of the class names that models and servers give to their own Linear layers and experts.
const CUSTOM_CLASSES: [&str; 5] = ["ParallelLinear", "ReplicatedLinear", "Experts", "MoE", "LMHead"];

#[derive(Deserialize)]
struct Config<'a> {
    format: Option<&'a str>,
    quantization_status: Option<&'a str>,
    config_groups: Option<Map<String, Value>>,
    #[serde(borrow)]
    ignore: Option<Vec<&'a str>>,
}

pub(super) fn check(block: &Block, model: &Model) -> Result<Findings, Fault> {
    let config: Config = parse(&block.value)?;
    let mut findings = Findings::default();
    skip_unknown_keys(&block.value, &KEYS, &block.place, &mut findings);
    let mut schemes = Vec::new();
    for (name, group) in config.config_groups.iter().flatten() {
        if group.is_array() {
            findings.skip_name(&format!("preset schemes in {}", block.place), Reason::UnknownKeys, name);
            return Ok(findings);
        }
        skip_unknown_keys(group, &scheme::KEYS, &block.place, &mut findings);
        for key in ["weights", "input_activations"] {
            skip_unknown_keys(&group[key], &args::KEYS, &block.place, &mut findings);
        }
        let scheme: Scheme = parse(group)?;
        scheme.validate()?;
        schemes.push(scheme);
    }

    let is_narrow =
        |scheme: &Scheme| scheme.weights.as_ref().is_some_and(|args| !args.is_float() && args.num_bits < 8);
    if schemes.iter().any(is_narrow) && model.weights().any(|weight| weight.layout == Layout::Int8) {
        findings.skip("whether integers that are stored as I8 fit their num_bits", Reason::InTheValues);
    }
    let has_weights = model.weights().next().is_some();
    if config.quantization_status != Some("compressed") {
        // Releases from before groups had a `format` said `frozen` of compressed weights too.
        let is_early = config.quantization_status == Some("frozen")
            && schemes.iter().all(|scheme| scheme.format.is_none());
        if has_weights && !is_early {
            return Err(Fault::wrong_value(
                "quantization_status",
                json!(config.quantization_status),
                "compressed",
            ));
        }
        findings.skip_name(&format!("keys in {}", block.place), Reason::UnknownKeys, "quantization_status");
        if !has_weights {
            return Ok(findings);
        }
    }
    let format = match config.format {
        None if has_weights => return Err(Fault::MissingKey("format")),
        format => format.unwrap_or_default(),
    };

    let targets = Targets::new(&schemes, model.subject.model_type())?;
    let ignored = config.ignore.unwrap_or_default();
    let ignore =
        Matcher::new(ignored.iter().map(|entry| Ok((rule(entry)?, ()))).collect::<Result<_, Fault>>()?);
    let ignores_linear = ignored.contains(&"Linear");
    let declared = |module: &Module| {
        let names = module.spellings();
        let is_ignored_class = ignores_linear && module.role != Role::Embedding;
        if is_ignored_class || names.iter().any(|name| !ignore.matches(name).is_empty()) {
            return Declared::Plain;
        }
        targets.declared(module, &names)
    };
    let compared =
        block.compare(model, declared, |scheme, weight| scheme.fits(weight, format, model.subject));
    findings.merge(block.unless_given_up(ignore.has_given_up() || targets.by_name.has_given_up(), compared));
    Ok(findings)
}

/// An entry is a module's whole name, or `re:` and a regex for its start.
fn rule(entry: &str) -> Result<Rule, Fault> {
    match entry.strip_prefix("re:") {
        Some(regex) => Rule::regex_at_start(regex),
        None => Ok(Rule::exact(entry)),
    }
}

/// Whether `target` is a class that only the model's code defines, such as `FalconLinear` in a `falcon`.
fn is_custom_class(target: &str, model_type: &str) -> bool {
    let owner = target.strip_suffix("Linear").unwrap_or_default().to_ascii_lowercase();
    let is_own_linear = owner.len() > 1 && model_type.replace(['_', '-'], "").starts_with(&owner);
    let has_known_ending = CUSTOM_CLASSES.iter().any(|ending| target.ends_with(ending));
    is_own_linear || (has_known_ending && !target.contains(['.', ':']))
}

/// The `targets` of all groups.
struct Targets<'a> {
    by_name: Matcher<(&'a str, &'a Scheme)>,
    linear: Option<&'a Scheme>,
    embedding: Option<&'a Scheme>,
    has_custom_class: bool,
}

impl<'a> Targets<'a> {
    fn new(schemes: &'a [Scheme], model_type: &str) -> Result<Targets<'a>, Fault> {
        // If two groups have the same target, the library takes the later group.
        let entries = || {
            let of = |scheme: &'a Scheme| scheme.targets.iter().map(move |target| (target.as_str(), scheme));
            schemes.iter().rev().flat_map(of)
        };
        let of_class = |class: &str| entries().find(|(target, _)| *target == class).map(|(_, scheme)| scheme);
        let rules = entries().map(|entry| Ok((rule(entry.0)?, entry))).collect::<Result<_, Fault>>()?;
        Ok(Targets {
            by_name: Matcher::new(rules),
            linear: of_class("Linear"),
            embedding: of_class("Embedding"),
            has_custom_class: entries().any(|(target, _)| is_custom_class(target, model_type)),
        })
    }

    /// The library prefers a whole name to a regex, and either to a class.
    fn declared(&self, module: &Module, names: &[String]) -> Declared<&'a Scheme> {
        let named = names.iter().flat_map(|name| self.by_name.matches(name));
        let best = named.min_by_key(|(target, _)| (target.starts_with("re:"), *target));
        let of_embedding = self.embedding.filter(|_| module.role == Role::Embedding);
        let declared = match (best, of_embedding, self.linear) {
            (Some((target, scheme)), ..) if target.starts_with("re:") => Declared::IfLinear(*scheme),
            (Some((_, scheme)), ..) => Declared::ByName(*scheme),
            (None, Some(scheme), _) => Declared::ByName(scheme),
            (None, None, Some(scheme)) => Declared::IfLinear(scheme),
            _ if self.has_custom_class => Declared::NotChecked(Reason::DependsOnModelCode),
            _ => Declared::Plain,
        };
        match declared {
            Declared::IfLinear(scheme) | Declared::ByName(scheme) if scheme.weights.is_none() => {
                Declared::Plain
            }
            other => other,
        }
    }
}
