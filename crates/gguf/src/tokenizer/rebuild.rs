//! Writes a tokenizer.json that does what llama.cpp does with the same keys.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::pre_tokenizers::{Definition, byte_level_step};
use super::tokens::{Kind, Merge, SPACE_MARK, Token, Tokens, halves};

/// All of a tokenizer.json that depends on the kind of tokenizer.
pub struct Pipeline {
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
    /// The model's fields other than its tokens and merges.
    options: Value,
    merges: Vec<Merge>,
}

/// The tokens that are put around each text, by id.
pub struct Frame {
    pub first: Option<usize>,
    pub last: Option<usize>,
    /// Whether `last` also separates two texts.
    pub separates: bool,
}

#[derive(Serialize)]
struct File<'a> {
    #[serde(flatten)]
    stages: Value,
    model: Model<'a>,
}

#[derive(Serialize)]
struct Model<'a> {
    #[serde(flatten)]
    options: Value,
    #[serde(serialize_with = "serialize_vocab")]
    vocab: &'a Tokens,
    #[serde(serialize_with = "serialize_merges")]
    merges: (&'a Tokens, &'a [Merge]),
}

/// The added tokens are listed too, since only then does transformers keep an id that follows a gap.
fn serialize_vocab<S: Serializer>(tokens: &Tokens, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(tokens.iter().map(|(id, token)| (&token.text, id)))
}

fn serialize_merges<S: Serializer>(
    (tokens, merges): &(&Tokens, &[Merge]),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer
        .collect_seq(merges.iter().map(|merge| [merge.left, merge.right].map(|id| tokens.text(id as usize))))
}

/// An added token as both tokenizer.json and tokenizer_config.json describe it, without its id.
pub fn added_token(token: &Token) -> Value {
    json!({
        "content": token.text,
        "single_word": false,
        "lstrip": false,
        "rstrip": false,
        "normalized": false,
        "special": token.kind != Kind::UserDefined,
    })
}

impl Pipeline {
    pub fn byte_level(definition: &Definition, name: &str, is_nfc: bool, merges: Vec<Merge>) -> Pipeline {
        Pipeline {
            normalizer: if is_nfc { json!({"type": "NFC"}) } else { Value::Null },
            pre_tokenizer: definition.to_json(),
            decoder: byte_level_step(true),
            options: json!({"type": "BPE", "ignore_merges": definition.ignores_merges(name)}),
            merges,
        }
    }

    /// `scheme` is the `prepend_scheme` of the Metaspace step, if the original had one.
    pub fn byte_fallback(
        tokens: &Tokens,
        unknown: usize,
        adds_space: bool,
        scheme: Option<&str>,
    ) -> Pipeline {
        let replace =
            |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", SPACE_MARK)];
        let mut decoders =
            vec![replace(SPACE_MARK, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if adds_space {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE_MARK}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let unknown = tokens.get(unknown).map(|token| &token.text);
        let mut pipeline = Pipeline {
            normalizer: json!({"type": "Sequence", "normalizers": normalizers}),
            pre_tokenizer: Value::Null,
            decoder: json!({"type": "Sequence", "decoders": decoders}),
            options: json!({"type": "BPE", "unk_token": unknown, "fuse_unk": true, "byte_fallback": true}),
            merges: merges_by_score(tokens),
        };
        if let Some(scheme @ ("always" | "first" | "never")) = scheme {
            let scheme = if adds_space { scheme } else { "never" };
            pipeline.normalizer = Value::Null;
            pipeline.pre_tokenizer = json!({"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": false});
        }
        pipeline
    }

    /// The text of the tokenizer.json.
    pub fn render(self, tokens: &Tokens, frame: &Frame) -> String {
        let mut added_tokens = Vec::new();
        for (id, token) in tokens.iter().filter(|(_, token)| token.kind.is_added()) {
            let mut added = added_token(token);
            added["id"] = id.into();
            added_tokens.push(added);
        }
        let mut stages = json!({
            "version": "1.0",
            "normalizer": self.normalizer,
            "pre_tokenizer": self.pre_tokenizer,
            "post_processor": frame.post_processor(tokens),
            "decoder": self.decoder,
        });
        stages["added_tokens"] = added_tokens.into();
        let model = Model { options: self.options, vocab: tokens, merges: (tokens, &self.merges) };
        serde_json::to_string(&File { stages, model }).expect("every key is a text") + "\n"
    }
}

/// Every way to join two tokens into a third, with the best score first. Ties are in transformers' order.
fn merges_by_score(tokens: &Tokens) -> Vec<Merge> {
    let ids = tokens.ids();
    let ordinary = || tokens.iter().filter(|(_, token)| token.kind == Kind::Normal);
    // llama.cpp's converter gives all tokens one score if it has no tokenizer.model. Their ids are then the best guide.
    let first_score = ordinary().next().map(|(_, token)| token.score);
    let has_scores = ordinary().any(|(_, token)| Some(token.score) != first_score);
    let mut ranked = Vec::new();
    for (id, token) in tokens.iter() {
        let score = match token.kind {
            Kind::Normal if has_scores => token.score,
            Kind::Normal => -(id as f32),
            // llama.cpp cuts Gemma's runs of spaces out of the text, so their merges come first.
            Kind::UserDefined if token.text.trim_start_matches(SPACE_MARK).is_empty() => f32::INFINITY,
            _ => continue,
        };
        let merges = halves(&token.text, &ids).into_iter();
        ranked.extend(merges.map(|(left, right)| (score, Merge { left, right, result: id as u32 })));
    }
    let lengths =
        |merge: &Merge| [merge.left, merge.right].map(|id| tokens.text(id as usize).chars().count());
    // Adding zero makes -0 equal to 0.
    ranked.sort_by(|one, other| {
        (other.0 + 0.0).total_cmp(&(one.0 + 0.0)).then_with(|| lengths(&other.1).cmp(&lengths(&one.1)))
    });
    ranked.into_iter().map(|(_, merge)| merge).collect()
}

impl Frame {
    fn post_processor(&self, tokens: &Tokens) -> Value {
        if self.first.is_none() && self.last.is_none() {
            return Value::Null;
        }
        let token =
            |id: Option<usize>| id.map(|id| json!({"SpecialToken": {"id": tokens.text(id), "type_id": 0}}));
        let text = |name: &str| Some(json!({"Sequence": {"id": name, "type_id": 0}}));
        let single = [token(self.first), text("A"), token(self.last)];
        let second = [token(self.last.filter(|_| self.separates)), text("B"), token(self.last)];
        let mut special_tokens = json!({});
        for id in self.first.into_iter().chain(self.last) {
            let text = tokens.text(id);
            special_tokens[text] = json!({"id": text, "ids": [id], "tokens": [text]});
        }
        json!({
            "type": "TemplateProcessing",
            "single": single.iter().flatten().collect::<Vec<_>>(),
            "pair": single.iter().chain(&second).flatten().collect::<Vec<_>>(),
            "special_tokens": special_tokens,
        })
    }
}
