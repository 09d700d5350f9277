//! A config.json made from the tensors' shapes, for models that are published without one.

use std::collections::BTreeSet;

use ckptforge_engine::{Config, PlanContext};
use ckptforge_formats::{Model, config, diffusion};
use indexmap::{IndexMap, IndexSet};
use serde_json::{Map, Value};

use super::definition::{self, Names};
use super::error::FormulaError;
use super::formula::{Formula, Scope};
use super::outline::Outline;
use super::template::Captures;

type Object = Map<String, Value>;

/// The keys by which diffusers' and transformers' configs name their kind of model.
pub const CLASS_KEYS: [&str; 2] = [diffusion::CLASS_KEY, "model_type"];

/// One `[[shape-config]]` of a map. The sections of a dialect apply in order, and a later value replaces an earlier.
pub struct Section {
    pub dialect: String,
    when: Vec<Formula>,
    replaces: Vec<String>,
    values: Object,
    assumed: Object,
    measured: IndexMap<String, Measure>,
    open: Vec<String>,
    caveats: IndexMap<String, String>,
}

enum Measure {
    One(Formula),
    List(Vec<Formula>),
}

impl Measure {
    fn formulas(&self) -> &[Formula] {
        match self {
            Measure::One(formula) => std::slice::from_ref(formula),
            Measure::List(formulas) => formulas,
        }
    }
}

impl Section {
    pub fn new(section: definition::ShapeConfig) -> Result<Section, FormulaError> {
        let formula = |text: &String| {
            let formula = Formula::new(text, &IndexMap::new())?;
            formula.check_placeholders(&BTreeSet::new())?;
            Ok(formula)
        };
        let formulas = |texts: &[String]| texts.iter().map(formula).collect::<Result<Vec<_>, FormulaError>>();
        let mut measured = IndexMap::new();
        for (key, texts) in section.measured {
            let measure = match texts {
                Names::One(text) => Measure::One(formula(&text)?),
                Names::Many(texts) => Measure::List(formulas(&texts)?),
            };
            measured.insert(key, measure);
        }
        let when = formulas(section.when.as_ref().map_or(&[], Names::as_slice))?;
        let definition::ShapeConfig { dialect, replaces, values, assumed, open, caveats, .. } = section;
        Ok(Section { dialect, when, replaces, values, assumed, measured, open, caveats })
    }
}

/// A config while the sections fill it in.
#[derive(Default)]
struct Draft<'a> {
    values: Object,
    /// The keys that neither the shapes nor the source's config gave, and that have a released model's value.
    assumed: IndexSet<&'a str>,
    /// The keys that must have a value, and have none so far.
    open: IndexSet<&'a str>,
    /// The keys whose formulas failed. A value from the user cannot stand in for a tensor that is missing.
    unmeasured: IndexSet<&'a str>,
    /// The keys whose formulas failed for want of an open key. That key is the one to report.
    waiting: IndexSet<&'a str>,
    caveats: Vec<&'a str>,
}

impl<'a> Draft<'a> {
    fn add(&mut self, section: &'a Section, outline: &Outline, given: &Object) {
        if !section.when.iter().all(|condition| self.on(outline, given, |scope| condition.holds(scope))) {
            return;
        }
        for key in section.open.iter().filter(|key| !self.values.contains_key(*key)).collect::<Vec<_>>() {
            match given.get(key) {
                Some(value) => self.set(key, value.clone()),
                None => self.open.extend([key.as_str()]),
            }
        }
        for (key, value) in &section.values {
            self.set(key, value.clone());
        }
        for (key, value) in &section.assumed {
            self.set(key, given.get(key).unwrap_or(value).clone());
            if !given.contains_key(key) {
                self.assumed.insert(key);
            }
        }
        for (key, measure) in &section.measured {
            let found = self.on(outline, given, |scope| match measure {
                Measure::One(formula) => formula.evaluate(scope),
                Measure::List(formulas) => formulas.iter().map(|formula| formula.evaluate(scope)).collect(),
            });
            let mut needed = measure.formulas().iter().flat_map(Formula::keys);
            match found {
                Some(value) => self.set(key, value),
                None if needed.any(|other| self.open.contains(other)) => self.waiting.extend([key.as_str()]),
                None => self.unmeasured.extend([key.as_str()]),
            }
        }
        let caveats = section.caveats.iter().filter(|(key, _)| !given.contains_key(*key));
        self.caveats.extend(caveats.map(|(_, text)| text.as_str()));
    }

    /// Calls `ask` with a scope whose keys are the draft's, and then the source's.
    fn on<T>(&self, outline: &Outline, given: &Object, ask: impl FnOnce(&Scope) -> T) -> T {
        let key = |key: &str| self.values.get(key).or(given.get(key))?.as_u64();
        ask(&Scope { outline, captures: &Captures::new(), key: &key })
    }

    fn set(&mut self, key: &str, value: Value) {
        self.values.insert(key.into(), value);
        for keys in [&mut self.assumed, &mut self.open, &mut self.unmeasured, &mut self.waiting] {
            keys.shift_remove(key);
        }
    }

    /// Why the draft cannot be written, if it cannot.
    fn objection(&self) -> Option<String> {
        let list = |keys: &IndexSet<&str>| Vec::from_iter(keys.iter().copied()).join(", ");
        if !self.unmeasured.is_empty() {
            Some(format!(
                "the tensors that would give {} are missing or have unusual shapes; pass the model's config with --config",
                list(&self.unmeasured)
            ))
        } else if !self.open.is_empty() {
            Some(format!(
                "the shapes do not settle {}; pass --config with the model's config, or with a file of only these keys",
                list(&self.open)
            ))
        } else if !self.waiting.is_empty() {
            Some(format!("the key map measures {} before it settles what they need", list(&self.waiting)))
        } else {
            None
        }
    }

    /// How the summary describes the config.
    fn origin(&self) -> String {
        let assumed = self.assumed.iter().map(|key| format!("{key} = {}", self.values[*key]));
        match &Vec::from_iter(assumed)[..] {
            [] => "made from the shapes".into(),
            assumed => {
                format!("made from the shapes, assuming as in the released models {}", assumed.join(", "))
            }
        }
    }
}

fn class_of(config: &Object) -> Option<&str> {
    CLASS_KEYS.iter().find_map(|key| config.get(*key)?.as_str())
}

/// Whether `config` already names a class for the dialect's loader. One for another loader does not count: old DF11
/// releases of diffusion models have a stub with the `model_type` of Llama.
fn is_for_the_dialect(config: &Object, sections: &[&Section]) -> bool {
    let is_written = |key: &&str| sections.iter().any(|section| section.values.contains_key(*key));
    let class = match CLASS_KEYS.into_iter().find(is_written) {
        Some(key) => config.get(key).and_then(Value::as_str),
        None => class_of(config),
    };
    class.is_some_and(|class| sections.iter().flat_map(|section| &section.replaces).all(|old| old != class))
}

/// Gives `model` the config that `sections` make of `outline`, unless it has one for their dialect.
pub fn make(sections: &[&Section], outline: &Outline, model: &mut Model, context: &mut PlanContext) {
    let given = &model.config.values;
    if is_for_the_dialect(given, sections) {
        return;
    }
    let class = class_of(given);
    let mut draft = Draft::default();
    for section in sections {
        draft.add(section, outline, given);
    }
    if let Some(objection) = draft.objection() {
        let outcome = class.map_or("no config.json was made".into(), |class| {
            format!("config.json still describes `{class}`")
        });
        context.warn(format!("{outcome}, since {objection}"));
        return;
    }
    if draft.values.is_empty() {
        return;
    }

    let mut overruled = Vec::new();
    let mut values = draft.values.clone();
    for (key, value) in given {
        match draft.values.get(key) {
            // A replaced class may spell a choice in its own way, but a size means the same in both.
            Some(made) if differ(made, value) && (class.is_none() || value.is_number()) => {
                overruled.push(format!("{key} = {made}, not {value}"));
            }
            // The other keys of a replaced config are arguments of its own class.
            None if class.is_none() || config::is_storage_key(key) => {
                values.insert(key.clone(), value.clone());
            }
            _ => {}
        }
    }
    if !overruled.is_empty() {
        context.warn(format!(
            "the source's config disagrees with the tensors, so config.json has {}",
            overruled.join("; ")
        ));
    }
    for caveat in &draft.caveats {
        context.warn(*caveat);
    }
    context.changed(&draft.origin(), Config::FILE);
    model.config = Config::new(values);
}

/// Whether two values differ by more than 4 and 4.0 do.
fn differ(a: &Value, b: &Value) -> bool {
    a != b && (!a.is_number() || a.as_f64() != b.as_f64())
}
