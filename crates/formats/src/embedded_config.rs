//! The config in a file's header, from which mmgp builds its model.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ckptforge_engine::{Checkpoint, Config};

pub(crate) const KEY: &str = "config_base64";

fn read(checkpoint: &Checkpoint) -> Option<Config> {
    let bytes = BASE64_STANDARD.decode(checkpoint.metadata.get(KEY)?).ok()?;
    Config::parse(str::from_utf8(&bytes).ok()?).ok()
}

/// Makes the header's config the checkpoint's, unless that has another.
pub(crate) fn lift(checkpoint: &mut Checkpoint) {
    if checkpoint.config.values.is_empty()
        && let Some(config) = read(checkpoint)
    {
        checkpoint.config = config;
    }
}

/// Writes the config into the header if it `is_wanted` there. One that is there already is kept true, since mmgp
/// prefers it to a config.json.
pub(crate) fn lower(checkpoint: &mut Checkpoint, is_wanted: bool) {
    let is_to_write = match read(checkpoint) {
        Some(embedded) => embedded.values != checkpoint.config.values,
        None => is_wanted,
    };
    if let Some(text) = checkpoint.config.render().filter(|_| is_to_write) {
        checkpoint.metadata.insert(KEY.into(), BASE64_STANDARD.encode(text));
    }
}
