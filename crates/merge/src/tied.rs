//! A head that shares the token embedding. An adapter may change both as one weight, or part them.

use std::collections::BTreeMap;

use ckptforge_engine::Result;
use ckptforge_formats::Model;

use crate::edit::Edit;
use crate::place::Edits;

/// The names of a head and of the embedding that loaders give it, whether or not the head is stored too.
pub(crate) struct Tie {
    pub head: String,
    pub embedding: String,
}

/// What an adapter makes of a tie.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Outcome {
    Kept,
    /// The tie is kept, and so each module gets a change that only the other had in training.
    Spilled,
    Parted,
}

impl Tie {
    pub fn of(model: &Model) -> Option<Tie> {
        let of_absent_head = |model: &Model| {
            model.tied_head().map(|tied| Tie { head: tied.weight, embedding: tied.embedding.clone() })
        };
        if let Some(tie) = of_absent_head(model) {
            return Some(tie);
        }
        if !model.ties_its_head() {
            return None;
        }
        let head = model.weights.keys().find(|name| name.ends_with(".weight") && model.can_be_tied(name))?;
        let mut headless = model.clone();
        headless.weights.remove(head);
        Some(Tie { head: head.clone(), ..of_absent_head(&headless)? })
    }

    /// Unless the adapter parts the two, this moves the head's edits to the embedding. `head` and `embedding` are
    /// their names in `edits`. With `keeps_tying`, both modules were trained with one adapter.
    pub fn settle(
        edits: &mut BTreeMap<String, Edits>,
        head: &str,
        embedding: &str,
        keeps_tying: bool,
    ) -> Result<Outcome> {
        let of_head = edits.remove(head).unwrap_or_default();
        let mut shared = edits.remove(embedding).unwrap_or_default();
        let replacement = |edits: &Edits| edits.list.first().and_then(Edit::replacement).cloned();
        let differ = match (replacement(&of_head), replacement(&shared)) {
            (Some(head), Some(embedding)) => !head.equals(&embedding)?,
            _ => false,
        };
        let is_sum = |edit: &Edit| edit.replacement().is_none();
        let outcome = if differ || (!keeps_tying && (of_head.is_copy || shared.is_copy)) {
            Outcome::Parted
        } else if !keeps_tying && of_head.list.iter().chain(&shared.list).any(is_sum) {
            Outcome::Spilled
        } else {
            Outcome::Kept
        };

        if outcome == Outcome::Parted {
            if !of_head.list.is_empty() {
                edits.insert(head.into(), of_head);
            }
        } else {
            let has_sum = shared.list.iter().any(is_sum);
            for edit in of_head.list {
                if !is_sum(&edit) && replacement(&shared).is_none() {
                    shared.list.insert(0, edit);
                } else if is_sum(&edit) && !(keeps_tying && has_sum) {
                    shared.list.push(edit);
                }
            }
            shared.tensors.extend(of_head.tensors);
        }
        if !shared.list.is_empty() {
            edits.insert(embedding.into(), shared);
        }
        Ok(outcome)
    }
}
