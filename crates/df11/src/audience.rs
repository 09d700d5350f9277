//! Which loaders can run a checkpoint's groups as they are.

use ckptforge_engine::{Checkpoint, Input};
use ckptforge_formats::df11;

use crate::group::weight_name;
use crate::patterns::PatternDict;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Dfloat11,
    /// The dfloat11 loader, but only with model code that names the experts as the files do.
    SameExpertNames,
    /// ComfyUI-DFloat11-Extended, whose order of members the groups follow.
    ComfyUi,
    Nobody,
}

/// The weights that a stored checkpoint's pattern_dict puts in its groups. Returns `None` if there is no dict, or
/// it leaves out a group, since no loader can then run the checkpoint.
pub fn members(checkpoint: &Checkpoint) -> Option<Vec<String>> {
    let in_header = || serde_json::from_str(checkpoint.metadata.get(df11::CONFIG_KEY)?).ok();
    let config = checkpoint.config.get(df11::CONFIG_KEY).cloned().or_else(in_header)?;
    let dict = PatternDict::parse(&config["pattern_dict"], &Input::default()).ok()?;
    let groups = df11::groups(&checkpoint.tensors);
    let assigned =
        dict.assign(groups.iter().copied()).ok().filter(|assigned| assigned.len() == groups.len())?;
    let weights = assigned
        .iter()
        .flat_map(|(group, entry)| entry.member_names().into_iter().map(|member| weight_name(group, member)));
    Some(weights.collect())
}
