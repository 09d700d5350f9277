//! Turns the `src` of a job into paths, and names each of them.

use std::path::{Path, PathBuf};

use ckptforge_engine::limits;
use ckptforge_store::{gguf_stem, is_on_hub, is_remote, relative_to, weights_stem};

use super::error::GlobFault;

const WILDCARDS: [char; 3] = ['*', '?', '['];

/// The paths that `pattern` matches in `folder`, in order. A pattern that is no glob stands for itself.
pub(super) fn expand(folder: &Path, pattern: &str) -> Result<Vec<PathBuf>, GlobFault> {
    let literal = relative_to(folder, pattern);
    if is_remote(&literal) || literal.exists() || !pattern.contains(WILDCARDS) {
        return Ok(vec![literal]);
    }
    // Each `*/..` would multiply the paths to look at.
    let mut from_wildcard = pattern.split(['/', '\\']).skip_while(|segment| !segment.contains(WILDCARDS));
    if from_wildcard.any(|segment| segment == "..") {
        return Err(GlobFault::ParentAfterWildcard);
    }
    let whole = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches = glob::glob_with(&whole.to_string_lossy(), options)?;
    let mut paths = matches.take(limits::JOBS.most as usize + 1).collect::<Result<Vec<_>, _>>()?;
    limits::JOBS.check(paths.len())?;
    paths.retain(|path| path.extension().is_none_or(|extension| extension != "partial"));
    if paths.is_empty() { Err(GlobFault::NoMatch) } else { Ok(paths) }
}

/// The last segment of a path, without a Hub revision or the suffix of a weights file.
pub(super) fn name_of(source: &Path) -> String {
    let name = source.file_name().unwrap_or_default().to_string_lossy();
    let name = if is_on_hub(source) { name.split('@').next().unwrap_or_default() } else { &name };
    weights_stem(name).or(gguf_stem(name)).unwrap_or(name).into()
}
