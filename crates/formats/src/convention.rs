//! What a convention must know: the layouts, config block and side files of one family of loaders.

use std::collections::BTreeMap;

use ckptforge_codec::Float;
use ckptforge_engine::{Origin, Result, Tensor, clipped, limits};
use serde::Deserialize;
use serde_json::Value;

use crate::block::{Block, EXCLUSION_KEYS, METHOD_KEY, Object, is_unset};
use crate::clues::{Clues, Fit};
use crate::decode::View;
use crate::error::Unknown;
use crate::layout::Layout;
use crate::model::Model;
use crate::moves::Moves;
use crate::scheme::Scheme;
use crate::weight::Quantized;

/// Only `name` and `layouts` are needed. The other methods do nothing by default.
pub(crate) trait Convention: Sync {
    fn name(&self) -> &'static str;

    /// The layouts to recognise, in the order in which they are tried.
    fn layouts(&self) -> &'static [&'static Layout];

    /// Reads the convention's side files and header entries into `model`, and moves its auxiliary
    /// tensors there. Runs before any weight is recognised among `tensors`.
    fn lift(
        &self,
        _tensors: &mut BTreeMap<String, Tensor>,
        _model: &mut Model,
        _origin: &Origin,
    ) -> Result<()> {
        Ok(())
    }

    /// Whether the convention's layouts are to be tried on this model at all.
    fn applies(&self, _clues: &Clues) -> bool {
        true
    }

    /// Settles the shape, scheme and unpacker of the weight `name`, whose tensors have the names and dtypes of one
    /// of the convention's layouts. It may read small tensors, such as markers.
    fn recognise(&self, _name: &str, weight: &mut Quantized, clues: &Clues) -> Result<Fit> {
        Ok(clues.fit_plain_rows(weight))
    }

    /// Whether ckptforge cannot write the convention's block, so that its weights must keep the one that they came with.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Corrects weights, which were recognised by names and shapes, by what the model declares.
    fn refine(&self, _model: &mut Model) {}

    /// Returns `None` if the block is not this convention's.
    fn read_block(&self, _block: &Block) -> Option<Reading> {
        None
    }

    /// What the convention's markers and side files say that ckptforge does not understand.
    fn unknowns(&self, _model: &Model) -> Result<Vec<Unknown>> {
        Ok(Vec::new())
    }

    /// Brings plain rows of codes and scales, which were moved from another layout, into the order of the weight's own.
    fn pack(&self, _weight: &mut Quantized) {}

    /// Adds to a weight that was just encoded or packed whatever else its loader expects, and its unpacker.
    fn complete(&self, _weight: &mut Quantized, _made: Made) {}

    /// A new block for `model`, or `None` if the convention cannot describe all its quantised weights.
    /// `earlier` is the model's block so far, if that is this convention's.
    fn describe(&self, _model: &Model, _earlier: Option<&Object>) -> Option<Object> {
        None
    }

    /// Brings a block up to date for a model that has the same formats as before, in other modules.
    /// A block may know more than the tensors do, such as how activations are quantised.
    fn update(&self, _model: &Model, _block: Object) -> Option<Object> {
        None
    }

    /// Makes what a block holds besides lists of modules follow a rename. `model` has the new names.
    /// Returns the keys that it has dealt with.
    fn follow(&self, _model: &Model, _block: &mut Object, _moves: &Moves) -> &'static [&'static str] {
        &[]
    }

    /// Removes what is no longer true, once a stage has changed which weights are quantised.
    fn tidy(&self, _model: &mut Model) {}

    /// Writes the convention's side files and header entries. If the output is the single file
    /// `stem.safetensors`, the texts that go beside it are added to `beside`, by their file names.
    fn lower(&self, _model: &mut Model, _stem: Option<&str>, _beside: &mut BTreeMap<String, String>) {}
}

/// What a new weight's pieces do not tell of it.
#[derive(Clone, Copy)]
pub(crate) struct Made {
    /// The type that its values had.
    pub float: Float,
    pub view: View,
}

/// What a block says.
#[derive(Default)]
pub(crate) struct Reading {
    /// The schemes that quantised weights may have. Empty if the block leaves that open.
    pub schemes: Vec<Scheme>,
    /// The keys and values that ckptforge does not understand.
    pub unknown: Vec<String>,
    /// Whether it may name modules under keys that a rename does not follow.
    pub has_other_names: bool,
}

impl Reading {
    /// Notes the keys of `object` that ask for something and are not among `known`, which is a list
    /// separated by spaces.
    pub fn allow_keys(&mut self, object: &Object, known: &str) {
        let is_known = |key: &str| {
            key == METHOD_KEY
                || EXCLUSION_KEYS.contains(&key)
                || known.split_whitespace().any(|known| known == key)
        };
        let unknown = object.iter().filter(|(key, value)| !is_known(key) && !is_unset(value));
        self.unknown.extend(unknown.map(|(key, _)| clipped(key)));
    }

    /// Notes the value of `key` unless it is unset or among `known`, which is a list separated by spaces.
    pub fn allow_values(&mut self, object: &Object, key: &str, known: &str) {
        let is_known = |value: &Value| known.split_whitespace().any(|known| value == known);
        if let Some(value) = object.get(key).filter(|value| !is_unset(value) && !is_known(value)) {
            self.reject(key, value);
        }
    }

    pub fn reject(&mut self, key: &str, value: &Value) {
        self.unknown.push(clipped(&format!("{key} = {value}")));
    }

    /// Reads `value` as the rows and columns of a block, or notes that it is not.
    pub fn block_size(&mut self, key: &str, value: &Value) -> Option<[usize; 2]> {
        let is_side = |side: &usize| *side > 0 && limits::PARAM.check(*side).is_ok();
        let size = <[usize; 2]>::deserialize(value).ok().filter(|size| size.iter().all(is_side));
        if size.is_none() {
            self.reject(key, value);
        }
        size
    }
}
