//! PEFT's settings: an adapter_config.json, or the same keys in the header of a file that diffusers wrote.

use std::collections::BTreeMap;
use std::path::Path;

use ckptforge_engine::{Pattern, Patterns, RegexBudget, Result, clipped, names, parse_value};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::Problem;
use crate::spellings::SPELLINGS;

pub const CONFIG_FILE: &str = "adapter_config.json";
/// The name of PEFT's weights file, without its extension.
pub const WEIGHTS_STEM: &str = "adapter_model";
/// The key of the header's metadata under which diffusers keeps the settings.
pub(crate) const METADATA_KEY: &str = "lora_adapter_metadata";

const KIND: &str = "LORA";

/// The keys that a merge reads.
#[derive(Deserialize)]
struct Keys {
    r: usize,
    lora_alpha: f64,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    use_rslora: Option<bool>,
    use_dora: Option<bool>,
    fan_in_fan_out: Option<bool>,
    ensure_weight_tying: Option<bool>,
    modules_to_save: Option<Vec<String>>,
    target_parameters: Option<Vec<String>>,
    #[serde(default)]
    init_lora_weights: Value,
    #[serde(flatten)]
    others: Map<String, Value>,
}

pub(crate) struct Settings {
    rank: ByModule<usize>,
    alpha: ByModule<f64>,
    is_rank_stabilized: bool,
    pub has_magnitudes: bool,
    /// Whether weights are stored as `[inputs, outputs]`, as GPT-2's are.
    pub fan_in_fan_out: bool,
    /// Whether a tied head shares the embedding's adapter.
    pub keeps_tying: bool,
    modules_to_save: Vec<String>,
    target_parameters: Vec<String>,
}

/// A number, with other values for the modules that match a pattern.
struct ByModule<T> {
    default: T,
    patterns: Patterns,
    /// The value for each pattern.
    values: Vec<T>,
}

impl<T: Copy + serde::de::DeserializeOwned> ByModule<T> {
    fn new(default: T, patterns: Option<Map<String, Value>>, path: &Path) -> Result<ByModule<T>> {
        let mut budget = RegexBudget::default();
        let compile = |(regex, value): (String, Value)| {
            let parsed = parse_value::<BTreeMap<String, T>>(&json!({&regex: value}));
            let value = parsed.map_err(|problem| Problem::BadSettings(problem).at(path))?[&regex];
            Ok((Pattern::full_match(&format!(r"(?:.*\.)?(?:{regex})"), &mut budget)?, value))
        };
        let (patterns, values): (Vec<_>, _) =
            patterns.into_iter().flatten().map(compile).collect::<Result<_>>()?;
        Ok(ByModule { default, patterns: patterns.into(), values })
    }

    /// The first pattern that matches whole segments at the end of `module` decides.
    fn of(&self, module: &str) -> Result<T> {
        Ok(self.patterns.matching(module)?.first().map_or(self.default, |index| self.values[*index]))
    }
}

/// The rank that the settings give a module, and the factor of its product.
#[derive(Clone, Copy)]
pub(crate) struct Scaling {
    pub rank: usize,
    pub factor: f64,
}

impl Settings {
    /// `path` stands for the settings in errors.
    pub fn new(mut values: Map<String, Value>, path: &Path) -> Result<Settings> {
        if let Some(kind) = values.shift_remove("peft_type").filter(|kind| kind != KIND) {
            return Err(Problem::OtherKind(clipped(&kind.to_string())).at(path));
        }
        let keys: Keys =
            parse_value(&Value::Object(values)).map_err(|problem| Problem::BadSettings(problem).at(path))?;
        keys.check().map_err(|problem| problem.at(path))?;
        Ok(Settings {
            rank: ByModule::new(keys.r, keys.rank_pattern, path)?,
            alpha: ByModule::new(keys.lora_alpha, keys.alpha_pattern, path)?,
            is_rank_stabilized: keys.use_rslora.unwrap_or_default(),
            has_magnitudes: keys.use_dora.unwrap_or_default(),
            fan_in_fan_out: keys.fan_in_fan_out.unwrap_or_default(),
            keeps_tying: keys.ensure_weight_tying.unwrap_or_default(),
            modules_to_save: keys.modules_to_save.unwrap_or_default(),
            target_parameters: keys.target_parameters.unwrap_or_default(),
        })
    }

    /// The settings in a header, by the prefix of the modules that they are for. A pipeline writes its component
    /// before each key, as in `transformer.r`, and a single model writes none.
    pub fn from_metadata(values: Map<String, Value>, path: &Path) -> Result<Vec<(String, Settings)>> {
        let mut by_prefix: BTreeMap<String, Map<String, Value>> = BTreeMap::new();
        for (key, value) in values {
            let (prefix, key) = names::split_last(&key);
            by_prefix.entry(prefix.into()).or_default().insert(key.into(), value);
        }
        by_prefix
            .into_iter()
            .rev()
            .map(|(prefix, values)| Ok((prefix, Settings::new(values, path)?)))
            .collect()
    }

    /// `name` is that of a module, or of one of the `target_parameters`.
    pub fn scaling(&self, name: &str) -> Result<Scaling> {
        let rank = self.rank.of(name)?;
        let divisor = if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        Ok(Scaling { rank, factor: self.alpha.of(name)? / divisor })
    }

    /// The parameters of `module` that `target_parameters` names, by their last segments.
    pub fn parameters_of(&self, module: &str) -> Vec<&str> {
        let is_in_module = |target: &&String| {
            let name = format!(".{module}.{}", names::split_last(target).1);
            name.ends_with(&format!(".{target}"))
        };
        let targets = self.target_parameters.iter().filter(is_in_module);
        let mut parameters: Vec<&str> = targets.map(|target| names::split_last(target).1).collect();
        parameters.sort_unstable();
        parameters.dedup();
        parameters
    }

    /// Whether PEFT trained a copy of the module of `parameter`, so that the copy shares no weight with another module.
    pub fn is_copied(&self, parameter: &str) -> bool {
        let is_saved = |module: &str| self.modules_to_save.iter().any(|ending| module.ends_with(ending));
        names::ancestors(parameter).any(is_saved)
    }
}

impl Keys {
    fn check(&self) -> Result<(), Problem> {
        let known = &SPELLINGS.peft;
        let mut unknown = Vec::new();
        let mut unsupported = Vec::new();
        for (key, value) in self.others.iter().filter(|(key, _)| !known.ignored.contains(key)) {
            if !known.unset.contains(key) {
                unknown.push(format!("`{}`", clipped(key)));
            } else if ![Value::Null, json!(false), json!([]), json!({})].contains(value) {
                unsupported.push(format!("`{key}`"));
            }
        }
        if !unknown.is_empty() {
            return Err(Problem::UnknownSettings(unknown));
        }
        if !unsupported.is_empty() {
            return Err(Problem::UnsupportedSettings(unsupported));
        }
        match &self.init_lora_weights {
            Value::Null | Value::Bool(_) => Ok(()),
            Value::String(name) if known.initializations.contains(&name.to_lowercase()) => Ok(()),
            other => Err(Problem::Initialization(clipped(&other.to_string()))),
        }
    }
}
