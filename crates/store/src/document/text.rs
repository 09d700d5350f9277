//! From a file's bytes to text.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, Fault, Result, unreadable};
use crate::file::InputFile;
use crate::header::LFS_SIGNATURE;
use crate::limits::{self, DOCUMENT_BYTES};
use crate::paths::is_remote;

/// Reads a file's text: UTF-8, or UTF-16 if it begins with a byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let check_size = |size: u64| DOCUMENT_BYTES.check(size).map_err(|limit| Fault::from(limit).at(path));
    if is_remote(path) {
        let file = InputFile::open(path)?;
        check_size(file.size())?;
        return file.view(0, file.size() as usize, decode)?.map_err(|fault| fault.at(path));
    }
    let file = File::open(path).map_err(unreadable(path))?;
    check_size(file.metadata().map_err(unreadable(path))?.len())?;
    // A pipe has no size, so the read itself is bounded too.
    let mut bytes = Vec::new();
    file.take(DOCUMENT_BYTES.most + 1).read_to_end(&mut bytes).map_err(unreadable(path))?;
    check_size(bytes.len() as u64)?;
    decode(&bytes).map_err(|fault| fault.at(path))
}

/// Reads prose, such as a card or a chat template, which may be empty. Each line ends in `\n`.
pub fn read_prose(path: &Path) -> Result<String> {
    match read_text(path) {
        Err(Error::Refused { fault: Fault::Empty, .. }) => Ok(String::new()),
        text => Ok(with_newlines(&text?)),
    }
}

pub(super) fn decode(bytes: &[u8]) -> Result<String, Fault> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // UTF-16 without a byte order mark is often valid UTF-8, with a NUL beside each ASCII character.
    if is_malformed || text.contains('\0') {
        let at = text.find(['\0', char::REPLACEMENT_CHARACTER]).unwrap_or(0);
        return Err(Fault::Encoding { line: line_at(&text, at) });
    }
    check_text(&text)?;
    Ok(text.into_owned())
}

/// Refuses text that is too large to parse, or that holds no document at all.
pub(super) fn check_text(text: &str) -> Result<(), Fault> {
    DOCUMENT_BYTES.check(text.len())?;
    if text.as_bytes().starts_with(LFS_SIGNATURE) {
        return Err(Fault::LfsPointer);
    }
    limits::check_json_items(text)?;
    if text.trim().is_empty() { Err(Fault::Empty) } else { Ok(()) }
}

/// `text` with `\n` for each line end, as Python reads a text file.
pub(super) fn with_newlines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// The number, from 1, of the line that holds byte `at`.
pub(super) fn line_at(text: &str, at: usize) -> usize {
    1 + text.bytes().take(at).filter(|byte| *byte == b'\n').count()
}
