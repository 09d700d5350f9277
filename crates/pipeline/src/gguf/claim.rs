//! Which loader opens a GGUF, and whether a test has shown that.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use ckptforge_engine::{Error, Result, clipped};
use ckptforge_formats::loaders::{Loader, Status};
use ckptforge_gguf::Gguf;
use serde::Deserialize;

use super::error::GgufError;
use super::read::is_denoiser;
use crate::loaders::Compatibility;

pub(super) const TOKENS_KEY: &str = "tokenizer.ggml.tokens";

/// `mappings/gguf/tested.toml`.
#[derive(Deserialize)]
struct Tested {
    architectures: Vec<String>,
    types: Vec<String>,
}

static TESTED: LazyLock<Tested> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../mappings/gguf/tested.toml")).expect("a valid built-in table")
});

pub(super) struct Claim {
    loader: Loader,
    compatibility: Compatibility,
}

impl Claim {
    pub fn of(gguf: &Gguf) -> Claim {
        let loader = if is_denoiser(gguf) { Loader::Comfyui } else { Loader::LlamaCpp };
        let is_listed = |list: &[String], name: &str| list.iter().any(|listed| listed == name);
        let other_type =
            gguf.tensors.values().map(|entry| entry.kind).find(|kind| !is_listed(&TESTED.types, kind.name));
        let has_vocabulary = gguf.keys.contains_key(TOKENS_KEY);
        let (status, reason) = match (gguf.architecture(), other_type) {
            (None, _) => (Status::No, "it needs the key general.architecture".into()),
            _ if loader == Loader::Comfyui => {
                (Status::Untested, "it needs the ComfyUI-GGUF nodes, which no test runs".into())
            }
            (Some(name), _) if !is_listed(&TESTED.architectures, name) => {
                (Status::Untested, format!("no test has run the architecture `{}` there", clipped(name)))
            }
            (_, Some(kind)) => (Status::Untested, format!("no test has run {kind} there")),
            _ if !has_vocabulary => {
                (Status::Untested, "the file has no vocabulary, so it takes token ids and no text".into())
            }
            (Some(name), None) => (
                Status::Tested,
                format!("`{name}` runs there as in transformers, and the blocks are its own"),
            ),
        };
        Claim { loader, compatibility: Compatibility { status, reason } }
    }

    pub fn sentence(&self) -> String {
        match self.loader {
            _ if self.compatibility.status == Status::No => {
                "no loader: the file names no architecture".into()
            }
            Loader::Comfyui => "ComfyUI, with the ComfyUI-GGUF nodes".into(),
            loader => loader.profile().title.clone(),
        }
    }

    pub fn compatibility(&self) -> BTreeMap<String, Compatibility> {
        [(self.loader.to_string(), self.compatibility.clone())].into()
    }

    /// Fails if the user has `named` another loader.
    pub fn require(&self, named: Option<Loader>, is_gate: bool) -> Result<()> {
        let Some(named) =
            named.filter(|named| *named != self.loader || self.compatibility.status == Status::No)
        else {
            return Ok(());
        };
        let miss = GgufError::OtherLoader { loader: named.profile().title.clone(), reader: self.sentence() };
        Err(if is_gate { Error::check_failed(miss) } else { miss.into() })
    }
}
