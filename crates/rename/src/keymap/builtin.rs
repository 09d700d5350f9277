//! The built-in maps, compiled.

pub use super::builtin_texts::{contents, names, text};
use super::table::KeyMap;

pub fn all() -> Vec<KeyMap> {
    let load = |name| Some(KeyMap::new(name, &contents(name)?).expect("built-in maps are valid"));
    names().into_iter().filter_map(load).collect()
}
