//! From a tokenizer's keys to its files.

use ckptforge_engine::{Config, PlanContext, Result};
use ckptforge_store::gguf::Keys;

use super::chat;
use super::files::Files;

pub fn import(keys: &Keys, _config: &mut Config, _context: &mut PlanContext) -> Result<Files> {
    Ok(chat::files(keys))
}
