//! The segments that training wrappers add to tensor names, and that no loader expects.

use crate::training::{TRAINING, is_training_wrapper};

/// Added by `DistributedDataParallel`. A model's own modules can have this name, so it counts only before all names.
const DDP: &str = "module";

/// A warning with the options of `rename` that remove the wrappers in `names`, if there are any.
pub(super) fn hint(names: &[&str]) -> Option<String> {
    let mut prefix = String::new();
    while let Some((segment, _)) = names.first()?[prefix.len()..].split_once('.')
        && (segment == DDP || is_training_wrapper(segment))
        && names
            .iter()
            .all(|name| name[prefix.len()..].split_once('.').is_some_and(|(own, _)| own == segment))
    {
        prefix += segment;
        prefix.push('.');
    }
    let is_in =
        |name: &str, wrapper: &str| name[prefix.len()..].rsplit('.').skip(1).any(|own| own == wrapper);
    let wrappers = TRAINING.wrappers.iter().map(String::as_str);
    let inner: Vec<&str> = wrappers.filter(|wrapper| names.iter().any(|name| is_in(name, wrapper))).collect();

    let mut options = Vec::new();
    if !prefix.is_empty() {
        options.push(format!("--strip-prefix {prefix}"));
    }
    if !inner.is_empty() {
        options.push(format!(r"--sub '\b({})\.' ''", inner.join("|")));
    }
    if options.is_empty() {
        return None;
    }
    Some(format!(
        "the names have parts that training wrappers added, and loaders do not expect; remove them with `rename {}`",
        options.join(" ")
    ))
}
