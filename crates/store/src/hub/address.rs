//! Parses `hf://[models/]org/model[@rev][/path]`.

use std::path::Path;
use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use regex::Regex;

use crate::paths::{HUB_PREFIX, stays_inside};

#[derive(Debug, PartialEq)]
pub(super) struct Address {
    /// `models`, `datasets` or `spaces`.
    pub kind: String,
    pub model: String,
    pub revision: String,
    pub name: String,
}

impl Address {
    /// Reads what follows the scheme. A slash in a revision is `%2F`, except in the Hub's own `refs/`.
    pub fn parse(text: &str) -> Option<Address> {
        static FORM: LazyLock<Regex> = LazyLock::new(|| {
            let word = "[A-Za-z0-9_][A-Za-z0-9_.-]*";
            Regex::new(&format!("^(?:(models|datasets|spaces)/)?({word}/{word})(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?$"))
                .expect("a valid regex")
        });
        // Windows joins paths with a backslash.
        let text = text.replace('\\', "/");
        let captures = FORM.captures(&text)?;
        let revision = captures.get(3).map_or("main", |revision| revision.as_str());
        let revision = percent_decode_str(revision).decode_utf8().ok()?.into_owned();
        let segments = captures.get(4).map_or("", |name| name.as_str()).split('/');
        let name = segments.filter(|segment| !["", "."].contains(segment)).collect::<Vec<_>>().join("/");
        let kind = captures.get(1).map_or("models", |kind| kind.as_str()).to_owned();
        stays_inside(&revision).then(|| Address { kind, model: captures[2].to_owned(), revision, name })
    }
}

/// The `org/model` that `path` belongs to, on the Hub or in its cache.
pub fn hub_model(path: &Path) -> Option<String> {
    if let Some(text) = path.to_str()?.strip_prefix(HUB_PREFIX) {
        return Address::parse(text).filter(|address| address.kind == "models").map(|address| address.model);
    }
    let path = std::path::absolute(path).ok()?;
    let cache = path.ancestors().find(|folder| folder.ends_with("snapshots"))?.parent()?;
    let name = cache.file_name()?.to_str()?.strip_prefix("models--")?.replacen("--", "/", 1);
    Address::parse(&name).map(|address| address.model)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn revisions_and_paths_are_told_apart() {
        for (text, revision, name) in [
            ("org/m-1.5", "main", ""),
            ("org/m-1.5/", "main", ""),
            ("models/org/m-1.5@v2/vae", "v2", "vae"),
            ("org/m-1.5@v2/vae/./a b.json", "v2", "vae/a b.json"),
            ("org/m-1.5@refs/pr/7/vae", "refs/pr/7", "vae"),
            ("org/m-1.5@team%2Ffix\\vae", "team/fix", "vae"),
        ] {
            let expected = Address {
                kind: "models".into(),
                model: "org/m-1.5".into(),
                revision: revision.into(),
                name: name.into(),
            };
            assert_eq!(Address::parse(text), Some(expected));
        }
        for text in ["", "gpt2", "org/", "../model", "org/model@", "org/model@..%2Fx", "org/mo del"] {
            assert_eq!(Address::parse(text), None, "{text}");
        }
    }
}
