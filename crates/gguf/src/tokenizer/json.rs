//! A tokenizer.json. It can be tens of megabytes, so its tokens and merges never become a tree of JSON values.

use std::fmt;

use ckptforge_store::gguf::{Array, ValueType};
use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct TokenizerJson {
    #[serde(default)]
    pub added_tokens: Vec<AddedToken>,
    #[serde(default)]
    pub normalizer: Value,
    #[serde(default)]
    pub pre_tokenizer: Value,
    #[serde(default)]
    pub post_processor: Value,
    pub model: Model,
}

/// A token that is cut out of a text before the rest is split.
#[derive(Default, Deserialize)]
#[serde(expecting = "an added token")]
pub struct AddedToken {
    pub id: usize,
    pub content: String,
    #[serde(default)]
    pub special: bool,
    #[serde(default)]
    pub lstrip: bool,
    #[serde(default)]
    pub rstrip: bool,
    #[serde(default)]
    pub single_word: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object")]
pub struct Model {
    /// Early files, such as GPT-2's, have none.
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub vocab: Vocab,
    pub merges: Option<Merges>,
    pub byte_fallback: bool,
    pub ignore_merges: bool,
    pub continuing_subword_prefix: Option<String>,
    pub end_of_word_suffix: Option<String>,
}

/// Each token with its id. A Unigram model has a list instead, which is skipped.
#[derive(Default)]
pub struct Vocab(pub Vec<(Box<str>, usize)>);

/// The merges as a GGUF has them: two tokens with a space between.
pub struct Merges(pub Array);

struct Merge(String);

/// The steps of a normalizer, pre-tokenizer or post-processor, with each `Sequence` written out.
pub fn steps(stage: &Value) -> Vec<&Value> {
    let inner = ["normalizers", "pretokenizers", "processors"].iter().find_map(|key| stage[key].as_array());
    match inner {
        Some(inner) => inner.iter().flat_map(steps).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

impl TokenizerJson {
    pub fn is_byte_level(&self) -> bool {
        steps(&self.pre_tokenizer).iter().any(|step| step["type"] == "ByteLevel")
    }
}

impl Model {
    /// What kind of model this is, unless it is BPE over plain tokens.
    pub fn other_kind(&self) -> Option<&str> {
        let is_set = |mark: &Option<String>| mark.as_ref().is_some_and(|mark| !mark.is_empty());
        match self.kind.as_deref() {
            Some(kind) if kind != "BPE" => Some(kind),
            _ if self.merges.is_none() => Some("one without merges"),
            _ if is_set(&self.continuing_subword_prefix) || is_set(&self.end_of_word_suffix) => {
                Some("BPE that marks the parts of a word")
            }
            _ => None,
        }
    }
}

impl<'de> Deserialize<'de> for Vocab {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Vocab, D::Error> {
        deserializer.deserialize_any(VocabVisitor)
    }
}

struct VocabVisitor;

impl<'de> Visitor<'de> for VocabVisitor {
    type Value = Vocab;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("tokens with their ids")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Vocab, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Vocab)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, entries: A) -> Result<Vocab, A::Error> {
        IgnoredAny.visit_seq(entries).map(|_| Vocab::default())
    }
}

impl<'de> Deserialize<'de> for Merges {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Merges, D::Error> {
        deserializer.deserialize_seq(MergesVisitor)
    }
}

struct MergesVisitor;

impl<'de> Visitor<'de> for MergesVisitor {
    type Value = Merges;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Merges, A::Error> {
        let mut outcome = Ok(());
        let merges = std::iter::from_fn(|| {
            list.next_element::<Merge>().unwrap_or_else(|error| {
                outcome = Err(error);
                None
            })
        });
        let array = Array::new(ValueType::String, merges.map(|merge| merge.0));
        outcome.map(|()| Merges(array))
    }
}

impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Merge, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a merge of two tokens")
    }

    fn visit_str<E: de::Error>(self, merge: &str) -> Result<Merge, E> {
        match merge.split(' ').count() {
            2 => Ok(Merge(merge.into())),
            parts => Err(E::invalid_length(parts, &self)),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, pair: A) -> Result<Merge, A::Error> {
        let [mut left, mut right] = <[String; 2]>::deserialize(de::value::SeqAccessDeserializer::new(pair))?;
        // A space would read as the end of a part, so it gets its byte-level spelling.
        for part in [&mut left, &mut right] {
            if part.contains(' ') {
                *part = part.replace(' ', "\u{120}");
            }
        }
        Ok(Merge([left, right].join(" ")))
    }
}
