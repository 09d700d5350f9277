//! Which tokens start, end and pad a text, and which of them the tokenizer adds by itself.

use ckptforge_engine::{PlanContext, Result, clipped};
use ckptforge_store::gguf::Keys;
use serde_json::Value;

use super::files::{JSON, SETTINGS, Source};
use super::json::{TokenizerJson, steps};
use super::keys;
use super::tokens::{Kind, Tokens};

/// What a tokenizer.json's post-processor does. A flag is `None` where llama.cpp's converter would write no key.
#[derive(Default)]
struct PostProcessing<'a> {
    /// The token before a text.
    first: Option<&'a str>,
    /// The token after a text.
    last: Option<&'a str>,
    add_bos: Option<bool>,
    add_eos: Option<bool>,
    add_sep: Option<bool>,
}

/// Writes the special tokens' ids and the flags for adding them. `adds_bos` is what llama.cpp does without a flag.
pub fn write(
    source: &Source,
    json: Option<&TokenizerJson>,
    tokens: &Tokens,
    adds_bos: bool,
    keys: &mut Keys,
    context: &mut PlanContext,
) -> Result<()> {
    for (role, key) in keys::ROLES {
        if let Some(id) = find_id(role, source, json, tokens, context) {
            keys.insert(key.into(), (id as u32).into());
        }
    }
    let processors = json.map(|json| steps(&json.post_processor)).unwrap_or_default();
    let mut processing = PostProcessing::default();
    for step in &processors {
        if processing.read(step, source).is_none() {
            let name = keys[keys::PRE].to_string();
            let what = format!("the post-processor {}", clipped(&step.to_string()));
            source.not_reproduced(JSON, what, &name, context)?;
        }
    }

    // llama.cpp can add only its BOS and EOS, so the tokens that the post-processor adds become those.
    if let Some(id) = processing.first.and_then(|text| id_of(text, tokens)) {
        keys.insert(keys::BOS_ID.into(), (id as u32).into());
    }
    if let Some(id) = processing.last.and_then(|text| id_of(text, tokens)) {
        let id = (id as u32).into();
        if let Some(earlier) = keys.get(keys::EOS_ID).filter(|earlier| **earlier != id) {
            keys.insert(keys::EOT_ID.into(), earlier.clone());
        }
        keys.insert(keys::EOS_ID.into(), id);
    }

    // Where there is a post-processor, transformers does what it says and not what the settings say.
    let stated = |name| source.flag(name).map(|flag| flag && processors.is_empty());
    let mut add_bos = processing.add_bos.or(stated("add_bos_token"));
    if adds_bos && json.is_some() {
        add_bos.get_or_insert(false);
    }
    let add_eos = processing.add_eos.or(stated("add_eos_token"));
    let add_sep = processing.add_sep.or(source.flag("add_sep_token"));
    for (key, flag) in [(keys::ADD_BOS, add_bos), (keys::ADD_EOS, add_eos), (keys::ADD_SEP, add_sep)] {
        if let Some(flag) = flag {
            keys.insert(key.into(), flag.into());
        }
    }
    if !keys.contains_key(keys::EOS_ID) && keys[keys::MODEL].as_str() == Some(keys::BYTE_LEVEL) {
        context.warn(
            "the tokenizer has no `eos_token` and the config no `eos_token_id`, so llama.cpp will stop at token 11",
        );
    }
    Ok(())
}

fn id_of(text: &str, tokens: &Tokens) -> Option<usize> {
    tokens.iter().find(|(_, token)| *token.text == *text && token.kind != Kind::Unused).map(|(id, _)| id)
}

/// The id of the token that the settings name for `role`, or else the config's.
fn find_id(
    role: &str,
    source: &Source,
    json: Option<&TokenizerJson>,
    tokens: &Tokens,
    context: &mut PlanContext,
) -> Option<usize> {
    // The converter looks a name up only among a tokenizer.json's added tokens. That can miss BOS or EOS, which matter.
    let is_needed = ["bos", "eos"].contains(&role);
    let is_added =
        |text: &&str| json.iter().flat_map(|json| &json.added_tokens).any(|added| added.content == *text);
    let named = source.token_for(role).filter(|text| is_needed || is_added(text));
    if let Some(text) = named {
        match id_of(text, tokens) {
            Some(id) => return Some(id),
            None => context
                .warn(format!("{SETTINGS}: the `{role}_token` `{}` is not in the vocabulary", clipped(text))),
        }
    }
    let name = format!("{role}_token_id");
    let stated = source.config.get(&name).or_else(|| source.config.get("text_config")?.get(&name))?;
    // A config may list several tokens that end a text.
    let id = usize::try_from(stated.get(0).unwrap_or(stated).as_u64()?).ok()?;
    if id >= source.rows {
        context.warn(format!("the config's `{name}` is left out, since there is no token {id}"));
        return None;
    }
    Some(id)
}

impl<'a> PostProcessing<'a> {
    /// Takes in one step. Returns `None` if it does more than add a token at either end.
    fn read(&mut self, step: &'a Value, source: &Source) -> Option<()> {
        match step["type"].as_str()? {
            "ByteLevel" => {
                self.add_bos.get_or_insert(false);
                self.add_eos.get_or_insert(false);
            }
            "RobertaProcessing" => {
                self.first = step["cls"][0].as_str();
                self.last = step["sep"][0].as_str();
                self.add_sep = Some(true);
            }
            "TemplateProcessing" => self.read_template(step, source)?,
            _ => return None,
        }
        if self.first.is_some() {
            self.add_bos = Some(true);
        }
        if self.last.is_some() {
            self.add_eos = Some(true);
        }
        Some(())
    }

    fn read_template(&mut self, step: &'a Value, source: &Source) -> Option<()> {
        // The token of each item, which is `None` for the text itself.
        let items = |template: &str| -> Option<Vec<Option<&'a str>>> {
            Some(step[template].as_array()?.iter().map(|item| item["SpecialToken"]["id"].as_str()).collect())
        };
        match items("single")?[..] {
            [None] => {}
            [first @ Some(_), None] => self.first = first,
            [None, last @ Some(_)] => self.last = last,
            [first @ Some(_), None, last @ Some(_)] => {
                self.first = first;
                self.last = last;
            }
            _ => return None,
        }
        // The template for two texts says what goes between them.
        let pair = items("pair").unwrap_or_default();
        let between = pair.split(Option::is_none).nth(1).unwrap_or_default();
        if !between.is_empty() {
            let separators = [source.token_for("sep"), self.last.or(source.token_for("eos"))];
            // A token that ends each text is no separator.
            let extra = &between[usize::from(self.last.is_some())..];
            self.add_sep = Some(extra.iter().any(|token| separators.contains(token)));
        }
        Some(())
    }
}
