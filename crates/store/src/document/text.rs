//! From a file's bytes to text.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::error::{Fault, Result, unreadable};
use crate::file::InputFile;
use crate::header::LFS_SIGNATURE;
use crate::limits::{self, DOCUMENT_BYTES};
use crate::location::is_on_hub;

/// Text with `\n` line ends, and what was read past to get it.
pub(crate) struct Text {
    pub text: String,
    pub repairs: Vec<String>,
}

impl Text {
    pub fn read(path: &Path) -> Result<Text> {
        let check = |size: u64| DOCUMENT_BYTES.check(size).map_err(|limit| Fault::from(limit).at(path));
        if is_on_hub(path) {
            let file = InputFile::open(path)?;
            check(file.size())?;
            return file.view(0, file.size() as usize, Text::decode)?.map_err(|fault| fault.at(path));
        }
        let (file, mut bytes) = (File::open(path).map_err(unreadable(path))?, Vec::new());
        // A pipe has no size, so the read is bounded too.
        check(file.metadata().map_err(unreadable(path))?.len())?;
        file.take(DOCUMENT_BYTES.most + 1).read_to_end(&mut bytes).map_err(unreadable(path))?;
        Text::decode(&bytes).map_err(|fault| fault.at(path))
    }

    pub fn decode(bytes: &[u8]) -> Result<Text, Fault> {
        DOCUMENT_BYTES.check(bytes.len())?;
        if bytes.starts_with(LFS_SIGNATURE) {
            return Err(Fault::LfsPointer);
        }
        let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or(match bytes {
            [1..=255, 0, ..] => (UTF_16LE, 0),
            [0, 1..=255, ..] => (UTF_16BE, 0),
            _ => (UTF_8, 0),
        });
        let (decoded, is_malformed) = encoding.decode_without_bom_handling(&bytes[mark..]);
        if let Some(at) = decoded
            .find(['\0', char::REPLACEMENT_CHARACTER])
            .filter(|_| is_malformed || decoded.contains('\0'))
        {
            let problem = "this is not UTF-8 or UTF-16 text; save the file as UTF-8".into();
            return Err(Fault::Syntax { line: super::line_at(&decoded, at), problem });
        }
        let mut text = Text { text: decoded.into_owned(), repairs: Vec::new() };
        if encoding != UTF_8 {
            text.note("UTF-16 encoding");
        } else if mark > 0 {
            text.note("a byte order mark");
        }
        if text.text.contains('\r') {
            text.change("CRLF line ends", text.text.replace("\r\n", "\n").replace('\r', "\n"));
        }
        limits::check_json_items(&text.text)?;
        if text.text.trim().is_empty() { Err(Fault::Empty) } else { Ok(text) }
    }

    pub fn note(&mut self, liberty: &str) {
        self.repairs.push(liberty.into());
    }

    /// Takes `changed` as the text, and notes the liberty if it differs.
    pub fn change(&mut self, liberty: &str, changed: String) {
        if changed != self.text {
            self.text = changed;
            self.note(liberty);
        }
    }

    pub fn change_lines(&mut self, liberty: &str, change: impl Fn(usize, &str) -> &str) {
        let lines: Vec<&str> = self.text.split('\n').enumerate().map(|(at, line)| change(at, line)).collect();
        self.change(liberty, lines.join("\n"));
    }
}
