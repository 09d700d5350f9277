//! The keys under `general.` that describe a model to people: its name, size, licence and sampling defaults.
//!
//! They follow the rules of llama.cpp's converter, since model browsers show and sort files by them.

mod card;
mod name;

use std::collections::BTreeMap;

use ckptforge_engine::{Config, PlanContext, Result, SideFile};
use ckptforge_store::gguf::{Keys, Value};

use self::name::{ModelName, rounded_count, title};
use crate::model::Gguf;

const GENERATION_CONFIG: &str = "generation_config.json";

/// Each key under `general.sampling.` that holds a real, and its setting in the generation config.
const SAMPLING_REALS: [(&str, &str); 9] = [
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("xtc_probability", "xtc_probability"),
    ("xtc_threshold", "xtc_threshold"),
    ("temp", "temperature"),
    ("penalty_repeat", "repetition_penalty"),
    ("penalty_repeat", "penalty_repeat"),
    ("mirostat_tau", "mirostat_tau"),
    ("mirostat_eta", "mirostat_eta"),
];
const SAMPLING_INTEGERS: [&str; 3] = ["top_k", "penalty_last_n", "mirostat"];

/// `name` is the last segment of the source's path, and `gguf` has the exported tensors and the architecture's keys.
pub fn export(
    name: &str,
    files: &BTreeMap<String, SideFile>,
    config: &Config,
    gguf: &Gguf,
    context: &mut PlanContext,
) -> Result<Keys> {
    let mut keys = Keys::from([("type".into(), "model".into())]);
    match files.get(GENERATION_CONFIG).map(|file| file.read_object(GENERATION_CONFIG)) {
        Some(Ok(settings)) => add_sampling(&settings, &mut keys, context),
        Some(Err(error)) => context.warn(format!("the sampling defaults are left out: {error}")),
        None => {}
    }
    match files.get(SideFile::CARD).map(card::read) {
        Some(Ok(card)) => card::add(&card, &mut keys),
        Some(Err(problem)) => {
            context.warn(format!("the model card's licence and tags are left out: {problem}"))
        }
        None => {}
    }

    // The card has the first word, then the id that the model was loaded under, then its folder's name.
    let size = Size::of(gguf);
    let id = config.get("_name_or_path").and_then(|id| id.as_str()).filter(|id| id.matches('/').count() <= 1);
    for id in id.into_iter().chain([name]) {
        let parsed = ModelName::parse(id, size.total);
        add_text("name", title(parsed.full), &mut keys);
        add_text("organization", title(parsed.organization), &mut keys);
        add_text("basename", parsed.basename, &mut keys);
        add_text("finetune", parsed.finetune, &mut keys);
        add_text("version", parsed.version, &mut keys);
        add_text("size_label", parsed.size_label, &mut keys);
    }
    add_text("size_label", size.label(), &mut keys);
    Ok(keys.into_iter().map(|(name, value)| (format!("general.{name}"), value)).collect())
}

/// Sets a key, unless it is set or `text` is empty.
fn add_text(name: &str, text: String, keys: &mut Keys) {
    if !text.is_empty() {
        keys.entry(name.into()).or_insert(text.into());
    }
}

fn add_sampling(settings: &Config, keys: &mut Keys, context: &mut PlanContext) {
    let mut copy =
        |name: &str, setting: &str, convert: fn(&serde_json::Value) -> Option<Value>| match settings
            .get(setting)
            .map(convert)
        {
            Some(Some(value)) => drop(keys.insert(format!("sampling.{name}"), value)),
            Some(None) => {
                context.warn(format!("{GENERATION_CONFIG}: `{setting}` has the wrong type, and is left out"))
            }
            None => {}
        };
    copy("sequence", "sequence", |text| text.as_str().map(Value::from));
    for name in SAMPLING_INTEGERS {
        copy(name, name, |number| {
            number.as_f64().filter(|number| number.fract() == 0.0).map(|number| Value::I32(number as i32))
        });
    }
    for (name, setting) in SAMPLING_REALS {
        copy(name, setting, |number| number.as_f64().map(|number| Value::F32(number as f32)));
    }
}

/// How many parameters a model has.
#[derive(Default)]
struct Size {
    total: u64,
    /// Those of the model if each layer had one expert.
    with_one_expert: u64,
    experts: u64,
}

impl Size {
    fn of(gguf: &Gguf) -> Size {
        let mut size = Size::default();
        for (name, entry) in &gguf.tensors {
            let shape = entry.shape();
            let values = shape.iter().product::<usize>() as u64;
            let experts = if name.contains("_exps.") && shape.len() >= 3 { shape[0] as u64 } else { 0 };
            size.total = size.total.saturating_add(values);
            size.with_one_expert = size.with_one_expert.saturating_add(values / experts.max(1));
            size.experts = size.experts.max(experts);
        }
        size
    }

    /// Such as `135M`, or `8x7.2B` for a mixture of experts.
    fn label(&self) -> String {
        match self.experts {
            _ if self.total == 0 => String::new(),
            0 => rounded_count(self.total),
            experts => format!("{experts}x{}", rounded_count(self.with_one_expert)),
        }
    }
}
