//! Parses `hf://org/model[@rev][/path]`.

use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use regex::Regex;

use crate::paths::stays_inside;

#[derive(Debug, PartialEq)]
pub(super) struct Address {
    pub model: String,
    pub revision: String,
    pub name: String,
}

impl Address {
    /// Reads what follows the scheme. A slash in a revision is `%2F`, except in the Hub's own `refs/`.
    pub fn parse(text: &str) -> Option<Address> {
        static FORM: LazyLock<Regex> = LazyLock::new(|| {
            let word = "[A-Za-z0-9_][A-Za-z0-9_.-]*";
            Regex::new(&format!("^({word}/{word})(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?$"))
                .expect("a valid regex")
        });
        // Windows joins paths with a backslash.
        let text = text.replace('\\', "/");
        let captures = FORM.captures(&text)?;
        let revision = captures.get(2).map_or("main", |revision| revision.as_str());
        let revision = percent_decode_str(revision).decode_utf8().ok()?.into_owned();
        let segments = captures.get(3).map_or("", |name| name.as_str()).split('/');
        let name = segments.filter(|segment| !["", "."].contains(segment)).collect::<Vec<_>>().join("/");
        stays_inside(&revision).then(|| Address { model: captures[1].to_owned(), revision, name })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn revisions_and_paths_are_told_apart() {
        for (text, revision, name) in [
            ("org/m-1.5", "main", ""),
            ("org/m-1.5/", "main", ""),
            ("org/m-1.5@v2/vae/./a b.json", "v2", "vae/a b.json"),
            ("org/m-1.5@refs/pr/7/vae", "refs/pr/7", "vae"),
            ("org/m-1.5@team%2Ffix\\vae", "team/fix", "vae"),
        ] {
            let expected =
                Address { model: "org/m-1.5".into(), revision: revision.into(), name: name.into() };
            assert_eq!(Address::parse(text), Some(expected));
        }
        for text in ["", "gpt2", "org/", "../model", "org/model@", "org/model@..%2Fx", "org/mo del"] {
            assert_eq!(Address::parse(text), None, "{text}");
        }
    }
}
