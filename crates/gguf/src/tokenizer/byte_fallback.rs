//! SentencePiece's BPE as a tokenizer.json has it: with merges in place of scores, and `<0x0A>` for a byte.

use ckptforge_engine::{PlanContext, Result, clipped, some_of};
use ckptforge_store::gguf::Keys;

use super::error::damaged;
use super::files::{JSON, Source};
use super::json::{Merges, TokenizerJson, steps};
use super::keys;
use super::tokens::{Kind, SPACE_MARK, Token, Tokens, halves, look_up_merges};

/// The tokens, scored so that llama.cpp joins them in the order of the merges. Takes them out of `json`.
pub fn read(source: &Source, json: &mut TokenizerJson, context: &mut PlanContext) -> Result<Tokens> {
    let mut tokens =
        Tokens::of_vocab(std::mem::take(&mut json.model.vocab), &json.added_tokens, source.rows)?;
    let merges = match json.model.merges.take() {
        Some(Merges(merges)) => {
            look_up_merges(&merges, &tokens.ids()).map_err(|problem| damaged(JSON, problem))?
        }
        None => Vec::new(),
    };
    let mut first_ranks = vec![None; source.rows];
    for (rank, merge) in merges.iter().enumerate() {
        first_ranks[merge.result as usize].get_or_insert(rank);
    }
    for (slot, rank) in tokens.slots.iter_mut().zip(&first_ranks) {
        let Some(token) = slot else { continue };
        token.score = -(rank.unwrap_or(merges.len()) as f32);
        if is_byte(&token.text) {
            token.kind = Kind::Byte;
        }
    }

    tokens.mark_special(source.special_tokens());
    let in_settings = source.added_in_settings()?;
    for added in json.added_tokens.iter().chain(&in_settings) {
        // Gemma adds its runs of spaces, but spelt with marks. In a real text, it is the merges that make them.
        let is_merged = first_ranks.get(added.id).is_some_and(Option::is_some);
        if is_merged && !added.special && added.content.contains(SPACE_MARK) {
            tokens.slots[added.id].iter_mut().for_each(|token| token.kind = Kind::Normal);
        } else {
            tokens.add(added, Token::of_added(added).unmarked());
        }
    }
    warn_of_unmerged(&tokens, &first_ranks, json.model.ignore_merges, context);
    Ok(tokens)
}

fn is_byte(token: &str) -> bool {
    let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|digits| digits.len() == 2 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

/// llama.cpp joins any two neighbours that make a token, whether or not a merge says so.
fn warn_of_unmerged(
    tokens: &Tokens,
    ranks: &[Option<usize>],
    ignore_merges: bool,
    context: &mut PlanContext,
) {
    let ids = tokens.ids();
    let unmerged = tokens.iter().filter(|(id, token)| token.kind == Kind::Normal && ranks[*id].is_none());
    let texts = unmerged.map(|(_, token)| &*token.text);
    let differing: Vec<&str> = texts
        .filter(|text| !halves(text, &ids).is_empty() || (ignore_merges && text.chars().count() > 1))
        .collect();
    if !differing.is_empty() {
        context.warn(format!(
            "{JSON}: no merge makes these tokens, so llama.cpp may use them where transformers does not: {}",
            some_of(&differing)
        ));
    }
}

/// Checks that `json` does nothing to a text but mark its spaces, and returns whether it puts one before the text.
pub fn adds_space(
    source: &Source,
    json: &TokenizerJson,
    tokens: &Tokens,
    keys: &mut Keys,
    context: &mut PlanContext,
) -> Result<bool> {
    let mut adds_space = false;
    let mut marks_spaces = false;
    for step in steps(&json.normalizer).into_iter().chain(steps(&json.pre_tokenizer)) {
        let is_about_spaces = step["pattern"]["String"] == " ";
        match step["type"].as_str().unwrap_or_default() {
            "Prepend" if step["prepend"] == SPACE_MARK => adds_space = true,
            "Replace" if is_about_spaces && step["content"] == SPACE_MARK => marks_spaces = true,
            // Gemma splits at spaces when there are none left.
            "Split" if is_about_spaces && marks_spaces => {}
            "Metaspace"
                if step["replacement"] == SPACE_MARK && (step["split"] == false || !spans_words(tokens)) =>
            {
                marks_spaces = true;
                let scheme = step["prepend_scheme"].as_str();
                adds_space |= scheme != Some("never") && step["add_prefix_space"] != false;
                if let Some(scheme @ ("always" | "first" | "never")) = scheme {
                    keys.insert(keys::PREPEND_SCHEME.into(), scheme.into());
                }
            }
            _ => {
                let what = format!("the step {}", clipped(&step.to_string()));
                source.not_reproduced(JSON, what, keys::NO_PRE, context)?;
            }
        }
    }
    if !marks_spaces {
        let what = format!("a tokenizer that does not write a space as {SPACE_MARK}");
        source.not_reproduced(JSON, what, keys::NO_PRE, context)?;
    }
    Ok(adds_space)
}

/// Whether some token has a space after its start, so that splitting the text into words changes the ids.
fn spans_words(tokens: &Tokens) -> bool {
    let mut ordinary = tokens.iter().filter(|(_, token)| token.kind == Kind::Normal);
    ordinary.any(|(_, token)| token.text.rfind(SPACE_MARK).is_some_and(|at| at > 0))
}
