//! The environment variables that huggingface_hub reads, with its defaults.

use std::path::PathBuf;
use std::{env, fs};

/// Not `Debug`, so that the token cannot be printed by accident.
pub(super) struct Settings {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub is_offline: bool,
}

pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().and_then(trimmed)
}

fn trimmed(text: String) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

impl Settings {
    pub fn from_environment() -> Settings {
        let user = env::home_dir().unwrap_or_default();
        let path = |name| {
            variable(name)
                .map(|path| path.strip_prefix("~/").map_or(PathBuf::from(&path), |rest| user.join(rest)))
        };
        let home = path("HF_HOME")
            .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or(user.join(".cache")).join("huggingface"));
        let saved = || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok();
        let is_on = |value: String| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str());
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
        let token = token.or_else(|| saved().and_then(trimmed));
        Settings {
            endpoint: variable("HF_ENDPOINT")
                .map_or("https://huggingface.co".into(), |endpoint| endpoint.trim_end_matches('/').into()),
            token: token.filter(|_| !variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on)),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or(home.join("hub")),
            is_offline: variable("HF_HUB_OFFLINE")
                .or_else(|| variable("TRANSFORMERS_OFFLINE"))
                .is_some_and(is_on),
        }
    }
}
