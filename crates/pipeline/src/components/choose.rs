//! From the words of `--component` to components.

use ckptforge_engine::{Error, Result};
use ckptforge_formats::diffusion::{DENOISER, is_denoiser};

use super::error::ComponentError;

/// Whether `word`, as `--component` takes it, means the component `name`.
pub(crate) fn means(word: &str, name: &str) -> bool {
    word == name || (word == DENOISER && is_denoiser(name))
}

/// Those of `known` that `words` name, in their own order. Fails if a word names none.
pub(crate) fn named(words: &[String], known: &[String]) -> Result<Vec<String>> {
    if let Some(word) = words.iter().find(|word| !known.iter().any(|name| means(word, name))) {
        return Err(Error::rejected(ComponentError::Unknown { name: word.clone(), known: known.to_vec() }));
    }
    Ok(known.iter().filter(|name| words.iter().any(|word| means(word, name))).cloned().collect())
}

/// As [`named`], but with no words it gives the denoisers.
pub(crate) fn named_or_denoisers(words: &[String], known: &[String]) -> Result<Vec<String>> {
    if !words.is_empty() {
        return named(words, known);
    }
    named(&[DENOISER.into()], known).map_err(|_| Error::rejected(ComponentError::NoDenoiser(known.to_vec())))
}

/// The only one of `chosen`. `what` is the thing that takes no more.
pub(crate) fn only(mut chosen: Vec<String>, what: &'static str) -> Result<String> {
    match chosen.len() {
        1 => Ok(chosen.remove(0)),
        _ => Err(Error::rejected(ComponentError::Several { what, chosen })),
    }
}
