//! A family as its TOML file spells it. Each string that is called a formula is a Jinja expression.

use ckptforge_engine::{Config, clipped, document};
use include_dir::{Dir, include_dir};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value;

use super::error::FamilyError;

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../mappings/gguf/families");

pub type Formula = String;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Family {
    /// The file's name.
    pub model_type: String,
    /// llama.cpp's name for it.
    pub architecture: String,
    /// The class of transformers that generates text.
    pub class: String,
    /// For a model with other parts too, the family of its language model, which is all that a GGUF holds.
    pub text_model: Option<String>,
    /// Whether a GGUF of the architecture is of this family.
    pub recognised_by: Formula,
    /// The keys of config.json that formulas read, with transformers' defaults.
    pub defaults: IndexMap<String, Value>,
    /// More names for formulas to read, computed in this order.
    pub values: IndexMap<String, Formula>,
    /// What must hold, under the formula for the value that is at fault otherwise.
    pub requires: IndexMap<Formula, Check>,
    /// As `requires`, but for a warning.
    pub expects: IndexMap<Formula, Check>,
    /// By their names without the architecture's.
    pub keys: IndexMap<String, Key>,
    /// The keys of a rebuilt config that are not simply the value of a GGUF's key.
    pub read_back: IndexMap<String, Formula>,
    /// By their names in a GGUF.
    pub tensors: IndexMap<String, Rule>,
    /// What llama.cpp's norms hold more than transformers' do.
    pub norm_offset: Option<f32>,
    /// Whether llama.cpp b9222 applies NVFP4's global scales in the architecture. Later releases do in every one.
    #[serde(default)]
    pub runs_nvfp4: bool,
    /// Beginnings of source names, and what replaces each.
    #[serde(default)]
    pub prefixes: IndexMap<String, String>,
    /// The key maps that bring other dialects to the names in `tensors`, each with the dialect of those.
    #[serde(default)]
    pub key_maps: IndexMap<String, String>,
    /// The key maps that lead on to the names that transformers saves.
    #[serde(default)]
    pub saved_as: IndexMap<String, String>,
    /// The tensors that are left out on purpose, under what they are.
    pub left_out: IndexMap<String, LeftOut>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Check {
    pub that: Formula,
    /// What llama.cpp does instead.
    pub but: String,
    #[serde(default)]
    pub per_layer: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Key {
    #[serde(flatten)]
    pub value: Typed,
    /// Whether the key is written. It never is if its value is none.
    pub when: Option<Formula>,
    /// What llama.cpp assumes if a file lacks the key.
    pub absent: Option<Formula>,
    /// Whether the key is an array with a value for each layer.
    #[serde(default)]
    pub per_layer: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Typed {
    U32(Formula),
    I32(Formula),
    F32(Formula),
    Bool(Formula),
    String(Formula),
}

impl Typed {
    pub fn formula(&self) -> &str {
        let (Typed::U32(formula)
        | Typed::I32(formula)
        | Typed::F32(formula)
        | Typed::Bool(formula)
        | Typed::String(formula)) = self;
        formula
    }
}

/// How one tensor of a GGUF, or one in each `{layer}`, is made.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Rule {
    /// The source weight. If it has an `{expert}`, the experts are stacked.
    pub from: String,
    /// The shape of that weight.
    pub shape: Vec<Formula>,
    /// Whether the model has the tensor.
    pub when: Option<Formula>,
    /// Whether the model may lack it.
    pub optional: Option<Formula>,
    /// The size of a head, if llama.cpp rotates neighbouring rows where transformers rotates the head's halves.
    pub rope: Option<Formula>,
    pub cut: Option<CutRule>,
    #[serde(default)]
    pub transpose: bool,
    /// The type that llama.cpp needs. A vector is always F32.
    pub r#type: Option<FixedType>,
    /// Whether llama.cpp has no `.scale` for the tensor, which NVFP4 needs.
    #[serde(default)]
    pub no_scale: bool,
}

/// Takes the rows from `start` to `end` of each of so many `heads`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CutRule {
    pub heads: Formula,
    pub start: Formula,
    pub end: Formula,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum FixedType {
    F32,
    I32,
    /// Whichever float type the source has.
    #[serde(rename = "source")]
    Source,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LeftOut {
    /// A regex for the tensors' names.
    pub names: String,
    /// A condition, in which `layer` is the first number in a name.
    pub when: Option<Formula>,
    /// Whether the model can do less without them.
    #[serde(default)]
    pub warn: bool,
}

impl Family {
    pub fn model_types() -> Vec<&'static str> {
        let mut types: Vec<_> =
            FILES.files().filter_map(|file| file.path().to_str()?.strip_suffix(".toml")).collect();
        types.sort_unstable();
        types
    }

    pub fn all() -> impl Iterator<Item = Family> {
        Family::model_types().into_iter().map(Family::named)
    }

    /// Panics unless `model_type` is one of [`Family::model_types`].
    pub fn named(model_type: &str) -> Family {
        let mut contents = contents(model_type);
        contents["model-type"] = model_type.into();
        serde_json::from_value(contents).expect("a built-in family is valid")
    }

    /// The family that `config` names, if the config is of the class that generates text.
    pub fn of(config: &Config) -> Result<Family, FamilyError> {
        let stated = config.get("model_type").and_then(Value::as_str).ok_or(FamilyError::NoModelType)?;
        let known = Family::model_types();
        if !known.contains(&stated) {
            return Err(FamilyError::UnknownModelType { stated: clipped(stated), known });
        }
        let family = Family::named(stated);
        match config.get("architectures").and_then(|classes| classes.get(0)?.as_str()) {
            // Early Llama configs spell it `LLaMAForCausalLM`.
            Some(class) if !class.eq_ignore_ascii_case(&family.class) => {
                Err(FamilyError::OtherClass { stated: clipped(class), class: family.class })
            }
            _ => Ok(family),
        }
    }
}

/// The file `name`, on top of the files that it extends.
fn contents(name: &str) -> Value {
    let file = FILES.get_file(format!("{name}.toml")).expect("a family extends only built-in files");
    let text = file.contents_utf8().expect("a built-in file is UTF-8");
    let mut own = document::toml_from_str(text).expect("a built-in file is TOML").value;
    let bases = own.as_object_mut().and_then(|own| own.shift_remove("extends")).unwrap_or_default();
    let mut merged = Value::Null;
    for base in bases.as_array().into_iter().flatten().filter_map(Value::as_str) {
        merge(&mut merged, contents(base));
    }
    merge(&mut merged, own);
    merged
}

/// Merges tables at every depth, and replaces any other value.
fn merge(base: &mut Value, changes: Value) {
    match (base, changes) {
        (Value::Object(base), Value::Object(changes)) => {
            for (key, change) in changes {
                merge(base.entry(key).or_insert(Value::Null), change);
            }
        }
        (base, changes) => *base = changes,
    }
}
