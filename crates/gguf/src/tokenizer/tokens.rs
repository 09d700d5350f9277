//! A vocabulary as a GGUF has it: one token for each row of the embedding.

use std::collections::HashMap;

use ckptforge_engine::{PlanContext, Result, clipped, some_of};
use ckptforge_store::gguf::{Array, Keys, ValueType};

use super::error::{TokenizerError, damaged};
use super::files::JSON;
use super::json::{AddedToken, Vocab};
use super::keys;
use super::quirks::looks_like_control;

/// SentencePiece's mark for a space.
pub const SPACE_MARK: &str = "\u{2581}";
/// The score that llama.cpp's converter gives to an added token.
pub const ADDED_SCORE: f32 = -1000.0;
const PADDING_SCORE: f32 = -10000.0;

/// A token's type, with its number in a GGUF and in a tokenizer.model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Normal = 1,
    Unknown = 2,
    /// Cut out of a text only if the caller allows special tokens.
    Control = 3,
    /// Always cut out of a text.
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Clone)]
pub struct Token {
    pub text: Box<str>,
    pub score: f32,
    pub kind: Kind,
}

/// The id of each token, by its text.
pub type Ids<'a> = HashMap<&'a str, u32>;

/// The tokens by id. A row of the embedding may have none.
pub struct Tokens {
    pub slots: Vec<Option<Token>>,
    /// The added tokens that have no row.
    left_out: Vec<String>,
    /// The added tokens that transformers matches by rules that a GGUF cannot hold.
    matched_otherwise: Vec<String>,
}

impl Kind {
    pub fn of_number(number: u64) -> Option<Kind> {
        let all = [Kind::Normal, Kind::Unknown, Kind::Control, Kind::UserDefined, Kind::Unused, Kind::Byte];
        all.into_iter().find(|kind| *kind as u64 == number)
    }

    /// Whether llama.cpp cuts such a token out of a text, as transformers does an added one.
    pub fn is_added(self) -> bool {
        matches!(self, Kind::Unknown | Kind::Control | Kind::UserDefined)
    }
}

impl Token {
    pub fn of_added(added: &AddedToken) -> Token {
        let is_control = added.special || looks_like_control(&added.content);
        let kind = if is_control { Kind::Control } else { Kind::UserDefined };
        Token { text: added.content.as_str().into(), score: ADDED_SCORE, kind }
    }

    /// The token with its marks made spaces if it is user-defined, since llama.cpp looks for those in the raw text.
    pub fn unmarked(mut self) -> Token {
        if self.kind == Kind::UserDefined {
            self.text = self.text.replace(SPACE_MARK, " ").into();
        }
        self
    }
}

/// The token that fills a row which has none.
pub fn padding(id: usize) -> Token {
    Token { text: format!("[PAD{id}]").into(), score: PADDING_SCORE, kind: Kind::Unused }
}

impl Tokens {
    pub fn new(slots: Vec<Option<Token>>) -> Tokens {
        Tokens { slots, left_out: Vec::new(), matched_otherwise: Vec::new() }
    }

    /// The tokens of a tokenizer.json's model, in so many `rows`. Only those among `added` may lie past the end.
    pub fn of_vocab(vocab: Vocab, added: &[AddedToken], rows: usize) -> Result<Tokens> {
        if vocab.0.is_empty() {
            return Err(damaged(JSON, "its model has no tokens").into());
        }
        let added: HashMap<usize, &str> = added.iter().map(|token| (token.id, &*token.content)).collect();
        let mut slots = vec![None; rows];
        for (text, id) in vocab.0 {
            match slots.get_mut(id) {
                Some(slot @ None) => *slot = Some(Token { text, score: 0.0, kind: Kind::Normal }),
                Some(_) => return Err(damaged(JSON, format!("two tokens have the id {id}")).into()),
                None if added.get(&id) == Some(&&*text) => {}
                None => {
                    return Err(TokenizerError::TooManyTokens {
                        file: JSON,
                        token: clipped(&text),
                        id,
                        rows,
                    }
                    .into());
                }
            }
        }
        Ok(Tokens::new(slots))
    }

    pub fn get(&self, id: usize) -> Option<&Token> {
        self.slots.get(id)?.as_ref()
    }

    /// The text of a token, which is empty if there is none.
    pub fn text(&self, id: usize) -> &str {
        self.get(id).map_or("", |token| &token.text)
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Token)> {
        self.slots.iter().enumerate().filter_map(|(id, slot)| Some((id, slot.as_ref()?)))
    }

    pub fn ids(&self) -> Ids<'_> {
        let mut ids = HashMap::with_capacity(self.slots.len());
        ids.extend(self.iter().map(|(id, token)| (&*token.text, id as u32)));
        ids
    }

    /// Puts `token` in the row of `added`, in place of what is there.
    pub fn add(&mut self, added: &AddedToken, token: Token) {
        if added.lstrip || added.rstrip || added.single_word {
            self.matched_otherwise.push(added.content.clone());
        }
        match self.slots.get_mut(added.id) {
            Some(slot) => *slot = Some(token),
            None => self.left_out.push(added.content.clone()),
        }
    }

    /// Makes control tokens of the ordinary ones among `special`, since transformers adds each that its settings name.
    pub fn mark_special(&mut self, mut special: Vec<&str>) {
        special.sort_unstable();
        for token in self.slots.iter_mut().flatten() {
            if token.kind == Kind::Normal && special.binary_search(&&*token.text).is_ok() {
                token.kind = Kind::Control;
            }
        }
    }

    /// Fills the empty rows, and writes the tokens and their types. SentencePiece has scores too.
    pub fn write(&mut self, has_scores: bool, keys: &mut Keys, context: &mut PlanContext) -> Result<()> {
        self.warn(context);
        for (id, slot) in self.slots.iter_mut().enumerate() {
            slot.get_or_insert_with(|| padding(id));
        }
        let ids = self.ids();
        if ids.len() < self.slots.len()
            && let Some((first, token)) = self.iter().find(|(id, token)| ids[&*token.text] as usize != *id)
        {
            let second = ids[&*token.text] as usize;
            return Err(TokenizerError::Repeated { token: clipped(&token.text), first, second }.into());
        }
        let tokens = || self.slots.iter().flatten();
        let texts = Array::new(ValueType::String, tokens().map(|token| &*token.text));
        keys.insert(keys::TOKENS.into(), texts.into());
        if has_scores {
            let scores = Array::new(ValueType::F32, tokens().map(|token| token.score));
            keys.insert(keys::SCORES.into(), scores.into());
        }
        let kinds = Array::new(ValueType::I32, tokens().map(|token| token.kind as i32));
        keys.insert(keys::TOKEN_TYPE.into(), kinds.into());
        Ok(())
    }

    fn warn(&mut self, context: &mut PlanContext) {
        // Several files list the same added tokens.
        for texts in [&mut self.left_out, &mut self.matched_otherwise] {
            texts.sort_unstable();
            texts.dedup();
        }
        if !self.left_out.is_empty() {
            context.warn(format!(
                "the embedding has {} rows, so these added tokens have none, and are left out: {}",
                self.slots.len(),
                some_of(&self.left_out)
            ));
        }
        if !self.matched_otherwise.is_empty() {
            context.warn(format!(
                "a GGUF cannot hold `lstrip`, `rstrip` or `single_word`, so llama.cpp may give other ids next to \
                 these tokens: {}",
                some_of(&self.matched_otherwise)
            ));
        }
    }
}

/// Each way to cut `text` into two tokens, as their ids.
pub fn halves(text: &str, ids: &Ids) -> Vec<(u32, u32)> {
    // The work grows with the square of the length, and SentencePiece trains no longer token.
    const MOST_CHARACTERS: usize = 512;
    if text.chars().nth(MOST_CHARACTERS).is_some() {
        return Vec::new();
    }
    let cuts = text.char_indices().skip(1).map(|(at, _)| text.split_at(at));
    cuts.filter_map(|(left, right)| Some((*ids.get(left)?, *ids.get(right)?))).collect()
}

/// Two neighbours and the token that they make, as ids.
#[derive(Clone, Copy)]
pub struct Merge {
    pub left: u32,
    pub right: u32,
    pub result: u32,
}

/// Looks up the merges of a GGUF. The error is the first one with a part or a result that is no token.
pub fn look_up_merges(merges: &Array, ids: &Ids) -> Result<Vec<Merge>, String> {
    let look_up = |merge: &str| {
        let (left, right) = merge.split_once(' ')?;
        let result = *ids.get(&*[left, right].concat())?;
        Some(Merge { left: *ids.get(left)?, right: *ids.get(right)?, result })
    };
    let mut found = Vec::with_capacity(merges.len());
    for merge in merges.iter() {
        let merge = merge.as_str().unwrap_or_default();
        let lacking = || format!("the merge `{}` needs a token that is not there", clipped(merge));
        found.push(look_up(merge).ok_or_else(lacking)?);
    }
    Ok(found)
}
