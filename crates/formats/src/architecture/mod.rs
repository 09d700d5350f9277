//! What is known of a model from its config's `model_type`, by the facts in `mappings/models`.

pub(crate) mod entry;
pub(crate) mod renames;
mod templates;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use ckptforge_engine::{Config, names};
use fancy_regex::Regex;

use self::entry::{Class, Entry, Modules};
use self::renames::{Operation, Rule};
use self::templates::beneath;
pub(crate) use self::templates::{is_unnumbered, numbered_as, template};

/// One class of one model type, as transformers builds it.
pub(crate) struct Architecture {
    pub entry: Entry,

    pub class: Class,
    /// Whether the config names that class, so that it is no guess.
    pub is_named: bool,
    rules: Vec<Rule>,
    mtp: Vec<Regex>,
    /// The parts for which the config chooses another model type than the entry has, by their scopes.
    parts: Vec<(String, Entry)>,
}

/// One tensor of a file, as transformers holds it.
pub(crate) struct Located<'a> {
    /// Its name there. If it is one of several that are joined or stacked, that is the name of the whole.
    pub name: String,
    /// Whether a rule gave it that name, and not only the base model's prefix.
    pub is_renamed: bool,
    pub conversion: Option<Conversion>,
    /// The entry that knows it: the model's, or that of its part.
    pub entry: &'a Entry,
    /// Its module, or its stack, as that entry spells it.
    pub template: String,
}

/// How transformers joins, cuts or stacks a tensor.
pub(crate) struct Conversion {
    pub operation: Operation,
    /// Its place among those that are joined.
    pub part: usize,
    /// The names of what comes of it.
    pub names: Vec<String>,
}

/// What a config says that decides its architecture.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    model_type: String,
    class: Option<String>,
    /// The model types of its parts, by their keys.
    parts: BTreeMap<String, String>,
}

/// The class that `config` names.
pub(crate) fn class_name(config: &Config) -> Option<&str> {
    config.get("architectures")?.get(0)?.as_str()
}

pub(crate) fn model_type(config: &Config) -> Option<&str> {
    config.get("model_type")?.as_str()
}

impl Architecture {
    /// Returns `None` if the config has no model type that transformers knows.
    pub fn of(config: &Config) -> Option<Arc<Architecture>> {
        // Compiling a model's rules takes milliseconds, and each of its weights may ask.
        static BUILT: Mutex<BTreeMap<Key, Option<Arc<Architecture>>>> = Mutex::new(BTreeMap::new());
        let parts = config
            .values
            .iter()
            .filter_map(|(key, part)| Some((key.clone(), part.get("model_type")?.as_str()?.into())));
        let key = Key {
            model_type: model_type(config)?.into(),
            class: class_name(config).map(Into::into),
            parts: parts.collect(),
        };
        let mut built = BUILT.lock().expect("no thread panics while it builds");
        built.entry(key).or_insert_with_key(|key| Architecture::build(key).map(Arc::new)).clone()
    }

    fn build(key: &Key) -> Option<Architecture> {
        let entry = Entry::read(&key.model_type).filter(|entry| entry.prefix.is_some())?;
        let named = key.class.as_ref().filter(|name| entry.classes.contains_key(*name));
        let class = entry.classes[named.unwrap_or(&entry.usual_class)].clone();
        let rules_of = |entry: &Entry, class: &Class, within: Option<&str>| -> Vec<Rule> {
            let texts = class.renames.iter().flat_map(|index| &entry.renames[*index].rules);
            texts.map(|text| Rule::new(text, within)).collect()
        };

        let mut rules = rules_of(&entry, &class, None);
        let mut parts = Vec::new();
        for (name, part) in &entry.parts {
            let chosen = key.parts.get(name).filter(|chosen| **chosen != part.model_type);
            let Some(own) = chosen.and_then(|chosen| Entry::read(chosen)) else { continue };
            if let Some(base) = own.classes.values().find(|class| class.prefix.is_none()) {
                rules.extend(rules_of(&own, base, Some(&part.scope)));
            }
            parts.push((part.scope.clone(), own));
        }
        rules.extend(renames::legacy());
        let mtp = entry.mtp.iter().map(|regex| Regex::new(regex).expect("a valid built-in regex")).collect();
        Some(Architecture { is_named: named.is_some(), entry, class, rules, mtp, parts })
    }

    /// The module that holds the base model in the classes that wrap one.
    pub fn prefix(&self) -> &str {
        self.class.prefix.as_deref().or(self.entry.prefix.as_deref()).unwrap_or_default()
    }

    /// `name` as the base model would have it.
    pub fn in_base<'a>(&self, name: &'a str) -> &'a str {
        beneath(name, self.prefix()).unwrap_or(name)
    }

    /// transformers adds or removes the base model's prefix, so that a file of one class loads in another.
    pub fn in_class(&self, name: &str) -> String {
        let first = name.split('.').next().unwrap_or(name);
        match &self.class.prefix {
            Some(prefix) if first != prefix && !self.class.outside.iter().any(|own| own == first) => {
                format!("{prefix}.{name}")
            }
            Some(_) => name.into(),
            None => self.in_base(name).into(),
        }
    }

    pub fn locate(&self, tensor: &str) -> Located<'_> {
        let unrenamed = &self.entry.transformers.unrenamed;
        let keeps_its_name = !unrenamed.is_empty() && unrenamed.contains(&template(self.in_base(tensor)));
        let rules = if keeps_its_name { &[] } else { &self.rules[..] };
        let renamed = renames::rename(rules, tensor, self.prefix());
        let conversion = rules.iter().find_map(|rule| {
            let operation = rule.operation?;
            let applied = rule.apply(&renamed, self.prefix())?;
            let names = applied.names.iter().map(|name| self.in_class(name)).collect();
            Some(Conversion { operation, part: applied.part, names })
        });
        let name = conversion
            .as_ref()
            .map_or_else(|| self.in_class(&renamed), |conversion| conversion.names[0].clone());

        let module = names::module_of(self.in_base(&name));
        let in_part = self.parts.iter().find_map(|(scope, entry)| Some((entry, beneath(module, scope)?)));
        let (entry, module) = in_part.unwrap_or((&self.entry, module));
        Located { template: template(module), is_renamed: renamed != tensor, entry, conversion, name }
    }

    /// transformers cannot add its step for scales to such a rule, and raises even if no tensor matches.
    pub fn has_rule_that_cuts(&self) -> bool {
        self.rules.iter().any(Rule::cuts_a_weight)
    }

    /// Whether transformers skips the tensor as one of the layers that predict further tokens.
    pub fn is_mtp(&self, tensor: &str) -> bool {
        self.mtp.iter().any(|regex| regex.is_match(tensor).unwrap_or(false))
    }

    pub fn is_in_tower(&self, located: &Located) -> bool {
        let module = names::module_of(self.in_base(&located.name));
        self.entry.towers.iter().any(|tower| module == tower || beneath(module, tower).is_some())
    }

    /// The entry that knows the model's stacks of experts, if it has any.
    pub fn with_experts(&self) -> Option<&Entry> {
        let mut entries = self.parts.iter().map(|(_, entry)| entry).chain([&self.entry]);
        entries.find(|entry| !entry.experts.stacks.is_empty())
    }
}

impl Located<'_> {
    pub fn is_in(&self, modules: impl Fn(&Entry) -> &Modules) -> bool {
        modules(self.entry).contains(&self.template)
    }

    pub fn operation(&self) -> Option<Operation> {
        self.conversion.as_ref().map(|conversion| conversion.operation)
    }

    /// Whether it is stacked or joined with others.
    pub fn is_joined(&self) -> bool {
        matches!(self.operation(), Some(Operation::Stack | Operation::Join))
    }

    /// The modules that hold it: one, unless it is cut into several.
    pub fn modules(&self) -> Vec<&str> {
        let names =
            self.conversion.as_ref().map_or(std::slice::from_ref(&self.name), |conversion| &conversion.names);
        names.iter().map(|name| names::module_of(name)).collect()
    }
}
