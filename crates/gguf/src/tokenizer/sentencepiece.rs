//! SentencePiece's tokenizer.model, which is a protocol buffer. Only the fields that decide the ids are declared.

use ckptforge_engine::{PlanContext, Result, SideFile, clipped, limits};
use ckptforge_store::gguf::Keys;
use prost::Message;

use super::error::{TokenizerError, damaged};
use super::files::{MODEL, Source, read_model};
use super::json::{AddedToken, TokenizerJson};
use super::keys;
use super::tokens::{ADDED_SCORE, Kind, Token, Tokens, padding};

/// The `model_type` of BPE. The default is Unigram.
const BPE: i32 = 2;

#[derive(Message)]
struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer_spec: TrainerSpec,
    #[prost(message, required, tag = "3")]
    normalizer_spec: NormalizerSpec,
}

/// Reads a model only to count its pieces. Each is then skipped, and takes no memory.
#[derive(Message)]
struct PieceCount {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<()>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, required, tag = "1")]
    text: String,
    #[prost(float, required, tag = "2")]
    score: f32,
    #[prost(uint64, optional, tag = "3", default = "1")]
    kind: Option<u64>,
}

#[derive(Message)]
struct TrainerSpec {
    #[prost(int32, optional, tag = "3")]
    model_type: Option<i32>,
    #[prost(bool, optional, tag = "24")]
    treat_whitespace_as_suffix: Option<bool>,
    #[prost(bool, optional, tag = "35")]
    byte_fallback: Option<bool>,
    #[prost(int32, optional, tag = "41")]
    bos_id: Option<i32>,
    #[prost(int32, optional, tag = "42")]
    eos_id: Option<i32>,
}

#[derive(Message)]
struct NormalizerSpec {
    #[prost(string, optional, tag = "1")]
    name: Option<String>,
    #[prost(bytes = "vec", optional, tag = "2")]
    precompiled_charsmap: Option<Vec<u8>>,
    #[prost(bool, optional, tag = "3", default = "true")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    remove_extra_whitespaces: Option<bool>,
}

pub struct Model {
    pub tokens: Tokens,
    /// Whether a space is put before the text.
    pub adds_space: bool,
}

/// Reads the pieces of `file`, and puts the added tokens of the other files over them.
pub fn read(
    source: &Source,
    file: &SideFile,
    json: Option<&TokenizerJson>,
    keys: &mut Keys,
    context: &mut PlanContext,
) -> Result<Model> {
    let proto = decode(&read_model(file)?)?;
    if proto.trainer_spec.model_type() != BPE {
        let what = "a SentencePiece model other than BPE, such as Unigram".into();
        source.not_reproduced(MODEL, what, keys::NO_PRE, context)?;
    }
    // transformers reads only the tokenizer.json if there is one, and so does not normalise as this file says.
    if json.is_none() {
        check_options(&proto, source, context)?;
    }

    // These ids stand if the other files name no such tokens.
    let trainer = &proto.trainer_spec;
    for (key, id, usual) in
        [(keys::BOS_ID, trainer.bos_id, keys::USUAL_BOS), (keys::EOS_ID, trainer.eos_id, keys::USUAL_EOS)]
    {
        let id = id.and_then(|id| usize::try_from(id).ok());
        if let Some(id) = id.filter(|id| *id != usual && *id < source.rows) {
            keys.insert(key.into(), (id as u32).into());
        }
    }

    let mut tokens = Tokens::new(vec![None; source.rows]);
    for (id, piece) in proto.pieces.into_iter().enumerate() {
        let kind = Kind::of_number(piece.kind()).filter(|_| !piece.text.is_empty());
        let kind = kind.ok_or_else(|| damaged(MODEL, format!("piece {id} has no text or no known type")))?;
        if id >= source.rows && !kind.is_added() {
            let token = clipped(&piece.text);
            return Err(TokenizerError::TooManyTokens { file: MODEL, token, id, rows: source.rows }.into());
        }
        // transformers cuts out a user-defined piece only if the tokenizer.json adds it.
        let kind = if kind == Kind::UserDefined && json.is_some() { Kind::Normal } else { kind };
        let token = Token { text: piece.text.as_str().into(), score: piece.score, kind };
        tokens.add(&AddedToken { id, content: piece.text, ..AddedToken::default() }, token.unmarked());
    }
    add_tokens(source, json, &mut tokens)?;
    Ok(Model { tokens, adds_space: proto.normalizer_spec.add_dummy_prefix() })
}

fn decode(bytes: &[u8]) -> Result<ModelProto, TokenizerError> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(damaged(MODEL, "it is a Git LFS pointer, which `git lfs pull` replaces with the file"));
    }
    let no_model = || damaged(MODEL, "it is no SentencePiece model");
    let count = PieceCount::decode(bytes).map_err(|_| no_model())?.pieces.len();
    if count == 0 || limits::DOCUMENT_ITEMS.check(count).is_err() {
        return Err(no_model());
    }
    ModelProto::decode(bytes).map_err(|_| no_model())
}

fn check_options(proto: &ModelProto, source: &Source, context: &mut PlanContext) -> Result<()> {
    let normalizer = &proto.normalizer_spec;
    let mut options = Vec::new();
    if !normalizer.precompiled_charsmap().is_empty() {
        options.push(format!("the normalizer `{}`", clipped(normalizer.name())));
    }
    if normalizer.remove_extra_whitespaces() {
        options.push("`remove_extra_whitespaces`".into());
    }
    if proto.trainer_spec.treat_whitespace_as_suffix() {
        options.push("`treat_whitespace_as_suffix`".into());
    }
    if options.is_empty() {
        return Ok(());
    }
    source.not_reproduced(MODEL, options.join(" or "), keys::NO_PRE, context)
}

fn add_tokens(source: &Source, json: Option<&TokenizerJson>, tokens: &mut Tokens) -> Result<()> {
    for added in source.added_in_own_file()? {
        let token =
            Token { text: added.content.as_str().into(), score: ADDED_SCORE, kind: Kind::UserDefined };
        tokens.add(&added, token);
    }
    // transformers 5 saves added tokens in the tokenizer.json alone. A piece that is one of them keeps its score.
    for added in json.iter().flat_map(|json| &json.added_tokens) {
        let mut token = Token::of_added(added);
        if let Some(piece) = tokens.get(added.id).filter(|piece| piece.text == token.text) {
            token.score = piece.score;
            if matches!(piece.kind, Kind::Unknown | Kind::Control) {
                token.kind = piece.kind;
            }
        }
        tokens.add(added, token.unmarked());
    }
    for added in source.added_in_settings()? {
        tokens.add(&added, Token::of_added(&added).unmarked());
    }
    tokens.mark_special(source.special_tokens());
    Ok(())
}

/// The tokenizer.model of these tokens. SentencePiece needs one piece of the type Unknown, which has the id `unknown`.
pub fn encode(tokens: &Tokens, unknown: usize, adds_space: bool) -> Vec<u8> {
    let end = tokens.slots.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let piece = |id| {
        let token = tokens.get(id).cloned().unwrap_or_else(|| padding(id));
        let kind = if id == unknown && token.kind == Kind::Control { Kind::Unknown } else { token.kind };
        Piece { text: token.text.into(), score: token.score, kind: Some(kind as u64) }
    };
    let trainer_spec = TrainerSpec {
        model_type: Some(BPE),
        byte_fallback: Some(tokens.iter().any(|(_, token)| token.kind == Kind::Byte)),
        ..TrainerSpec::default()
    };
    let normalizer_spec = NormalizerSpec {
        name: Some("identity".into()),
        precompiled_charsmap: None,
        add_dummy_prefix: Some(adds_space),
        remove_extra_whitespaces: Some(false),
    };
    ModelProto { pieces: (0..end).map(piece).collect(), trainer_spec, normalizer_spec }.encode_to_vec()
}
