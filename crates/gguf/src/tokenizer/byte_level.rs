//! Byte-level BPE, from a tokenizer.json.

use ckptforge_engine::{PlanContext, Result, clipped};
use ckptforge_store::gguf::Keys;
use serde_json::Value;

use super::error::{TokenizerError, damaged, shortened};
use super::files::{JSON, SETTINGS, Source};
use super::json::{Merges, TokenizerJson, steps};
use super::keys;
use super::pre_tokenizers::Definition;
use super::tokens::{Token, Tokens, look_up_merges};

/// The setting in which an import keeps the pre-tokenizer's name, since several names share a definition.
pub const NAME_SETTING: &str = "gguf_pre_tokenizer";

/// Writes the keys that only this kind of tokenizer has, and returns its tokens. Takes them out of `json`.
pub fn read(
    source: &Source,
    json: &mut TokenizerJson,
    keys: &mut Keys,
    context: &mut PlanContext,
) -> Result<Tokens> {
    let name = pre_tokenizer_name(source, json, context)?;
    keys.insert(keys::MODEL.into(), keys::BYTE_LEVEL.into());
    keys.insert(keys::PRE.into(), name.into());
    for step in steps(&json.normalizer) {
        if step["type"] == "NFC" {
            keys.insert(keys::NFC.into(), true.into());
        } else {
            let what = format!("the normalizer {}", clipped(&step.to_string()));
            source.not_reproduced(JSON, what, name, context)?;
        }
    }

    let mut tokens =
        Tokens::of_vocab(std::mem::take(&mut json.model.vocab), &json.added_tokens, source.rows)?;
    if let Some(Merges(merges)) = json.model.merges.take() {
        look_up_merges(&merges, &tokens.ids()).map_err(|problem| damaged(JSON, problem))?;
        keys.insert(keys::MERGES.into(), merges.into());
    }
    add_tokens(source, json, &mut tokens, context)?;
    tokens.mark_special(source.special_tokens());
    Ok(tokens)
}

fn pre_tokenizer_name<'a>(
    source: &Source<'a>,
    json: &TokenizerJson,
    context: &mut PlanContext,
) -> Result<&'a str> {
    let ignore_merges = json.model.ignore_merges;
    let Some(definition) = Definition::of(&steps(&json.pre_tokenizer)) else {
        let unknown = || TokenizerError::UnknownPreTokenizer(shortened(&json.pre_tokenizer.to_string()));
        return Ok(source.chosen.ok_or_else(unknown)?);
    };
    let recorded = source.settings.get(NAME_SETTING).and_then(Value::as_str);
    let own_name = definition.name(ignore_merges, recorded, source.model_type());
    let name = source.chosen.unwrap_or(own_name);
    if !definition.has_name(name) {
        context.warn(format!(
            "--pre-tokenizer: {JSON} splits text as `{own_name}` does, so `{name}` may give other token ids"
        ));
    } else if definition.ignores_merges(name) != ignore_merges {
        context.warn(format!(
            "{JSON}: `ignore_merges` is {ignore_merges}, unlike in llama.cpp's `{name}`, so a token that the merges \
             do not lead to may get other ids"
        ));
    }
    Ok(name)
}

fn add_tokens(
    source: &Source,
    json: &TokenizerJson,
    tokens: &mut Tokens,
    context: &mut PlanContext,
) -> Result<()> {
    let in_own_file = source.added_in_own_file()?;
    let in_settings = source.added_in_settings()?;
    let mut in_conflict = None;
    for added in json.added_tokens.iter().chain(&in_settings) {
        if tokens.get(added.id).is_some_and(|token| *token.text != added.content) {
            in_conflict.get_or_insert(added);
            continue;
        }
        tokens.add(added, Token::of_added(added));
    }
    for added in &in_own_file {
        if tokens.get(added.id).is_none() {
            tokens.add(added, Token::of_added(added));
        }
    }
    if let Some(added) = in_conflict {
        context.warn(format!(
            "the added token `{}` is left out, since its id {} is another token's; make {JSON} and {SETTINGS} agree",
            clipped(&added.content),
            added.id
        ));
    }
    Ok(())
}
