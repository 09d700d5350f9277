//! Which entries of a training checkpoint are the model, and what they are called without the keys above them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::instance::Instance;
use super::metadata::Entry;
use crate::error::{DcpFault, some_of};
use crate::training::TRAINING;

pub(super) struct ModelTensor<'a> {
    /// The tensor's name in the model.
    pub name: String,
    /// Its key in the checkpoint.
    pub key: &'a str,
    pub tensor: Instance<'a>,
}

/// Picks the model's tensors. What is left out is named in `warnings`.
pub(super) fn select<'a>(
    entries: &[Entry<'a>],
    warnings: &mut Vec<String>,
) -> Result<Vec<ModelTensor<'a>>, DcpFault> {
    let is_weight = |entry: &&Entry| entry.tensor.is_some() && state_key(&entry.path).is_none();
    let parents: BTreeSet<&[String]> =
        entries.iter().filter(is_weight).map(|entry| parent(&entry.path)).collect();
    let root = model_root(&parents);
    if root.is_none() && !parents.is_empty() {
        let keys: Vec<String> = parents.iter().map(|keys| describe(keys)).collect();
        warnings.push(format!(
            "cannot tell which key holds the model, so these are all taken under their full names: {}; pick one with `rename --keep` and `--strip-prefix`",
            some_of(&keys)
        ));
    }
    let root = root.unwrap_or_default();

    let mut tensors = Vec::new();
    let mut tensors_left: BTreeMap<String, usize> = BTreeMap::new();
    for Entry { key, path, tensor } in entries {
        let state = state_key(path);
        let shared = shared_len(root, parent(path));
        match tensor {
            Some(tensor) if state.is_none() && shared == root.len() => {
                tensors.push(ModelTensor { name: path[shared..].join("."), key, tensor: *tensor });
            }
            _ => {
                let group = state.unwrap_or_else(|| path[..=shared].join("."));
                *tensors_left.entry(group).or_default() += usize::from(tensor.is_some());
            }
        }
    }

    // Only a few names are shown, so those that hold the most tensors come first.
    let mut left: Vec<(String, usize)> = tensors_left.into_iter().collect();
    left.sort_by_key(|(_, count)| Reverse(*count));
    let left: Vec<String> = left.into_iter().map(|(group, count)| with_count(&group, count)).collect();
    if tensors.is_empty() {
        return Err(if left.is_empty() { DcpFault::Empty } else { DcpFault::NoModel(left) });
    }
    if !left.is_empty() {
        warnings.push(format!("the model is taken from {}; left out: {}", describe(root), some_of(&left)));
    }
    Ok(tensors)
}

/// The keys that lead to the model, given those of each dictionary that holds tensors which are not training state.
fn model_root<'a>(parents: &BTreeSet<&'a [String]>) -> Option<&'a [String]> {
    // The set is sorted, so what its first and last share, all share.
    let first = *parents.first()?;
    let common = &first[..shared_len(first, parents.last()?)];
    let model_keys = &TRAINING.model_keys.distributed;
    for key in model_keys {
        if let Some(keys) = parents.iter().find(|keys| keys.get(common.len()).is_some_and(|next| next == key))
        {
            return Some(&keys[..=common.len()]);
        }
    }
    match common.iter().rposition(|key| model_keys.contains(key)) {
        Some(last) => Some(&common[..=last]),
        None if parents.len() == 1 => Some(common),
        None => None,
    }
}

/// The dotted key of the training state that `path` lies in, if it lies in any.
fn state_key(path: &[String]) -> Option<String> {
    // `opt_model` and the like may well be a model.
    let is_model = |key: &String| key.split('_').any(|word| word == "model") && !key.contains("optim");
    if let Some(at) = parent(path).iter().position(|key| TRAINING.state.is_under(key) && !is_model(key)) {
        return Some(path[..=at].join("."));
    }
    // A trainer may flatten the keys itself. A module can have any of the other names, so only this one counts.
    let [key] = path else { return None };
    let (before, _) = key.split_once("optimizer.")?;
    let is_outermost =
        before.is_empty() || (before.starts_with("chained_") && before.matches('.').count() == 1);
    is_outermost.then(|| format!("{before}optimizer"))
}

fn parent(path: &[String]) -> &[String] {
    &path[..path.len() - 1]
}

fn shared_len(a: &[String], b: &[String]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

fn describe(keys: &[String]) -> String {
    if keys.is_empty() { "the top level".into() } else { format!("`{}`", keys.join(".")) }
}

fn with_count(group: &str, tensors: usize) -> String {
    match tensors {
        0 => format!("`{group}`"),
        1 => format!("`{group}` (1 tensor)"),
        _ => format!("`{group}` ({tensors} tensors)"),
    }
}
