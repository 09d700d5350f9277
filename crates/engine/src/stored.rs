//! Tensors under the names that they will have in a file, grouped by weight.
//!
//! A weight holds one name. How its tensors' names follow from that is shared with the weights that are like it.

use std::sync::Arc;

use ckptforge_store::TensorName;

use crate::tensor::{Data, Tensor};

/// Among how many of the latest kinds a new weight looks for its own.
const RECENT_KINDS: usize = 16;

/// How a tensor's name follows from its weight's. `P.weight` gives `P.scale` by a cut of 6 and `scale`.
struct Ending {
    cut: usize,
    text: String,
}

impl Ending {
    fn between(weight: &str, tensor: &str) -> Ending {
        let shared = weight.bytes().zip(tensor.bytes()).take_while(|(a, b)| a == b).count();
        let shared = weight.floor_char_boundary(shared);
        Ending { cut: weight.len() - shared, text: tensor[shared..].into() }
    }

    fn gives(&self, weight: &str, tensor: &str) -> bool {
        let stem = weight.len().checked_sub(self.cut).and_then(|len| weight.get(..len));
        stem.and_then(|stem| tensor.strip_prefix(stem)) == Some(&self.text)
    }
}

/// What the weights of one layout and spelling have in common.
struct Kind {
    layout: &'static str,
    endings: Vec<Ending>,
    /// The tensors' numbers, sorted by their names in the first such weight.
    by_name: Vec<usize>,
}

/// The tensors of one weight, which a loader expects in one file.
#[derive(Clone)]
pub struct StoredWeight {
    pub name: Arc<str>,
    kind: Arc<Kind>,
    tensors: Box<[Tensor]>,
}

impl StoredWeight {
    /// The name under which the manifest lists the weight.
    pub fn layout(&self) -> &'static str {
        self.kind.layout
    }

    pub fn tensors(&self) -> impl Iterator<Item = (TensorName<'_>, &Tensor)> {
        (0..self.tensors.len()).map(|piece| self.piece(piece))
    }

    fn piece(&self, piece: usize) -> (TensorName<'_>, &Tensor) {
        let Ending { cut, text } = &self.kind.endings[piece];
        (TensorName { stem: &self.name[..self.name.len() - cut], ending: text }, &self.tensors[piece])
    }
}

#[derive(Clone, Default)]
pub struct StoredWeights {
    weights: Vec<StoredWeight>,
    kinds: Vec<Arc<Kind>>,
}

impl StoredWeights {
    pub fn with_capacity(count: usize) -> StoredWeights {
        StoredWeights { weights: Vec::with_capacity(count), kinds: Vec::new() }
    }

    pub fn push(&mut self, name: String, layout: &'static str, tensors: Vec<(String, Tensor)>) {
        let fits = |kind: &&Arc<Kind>| {
            kind.layout == layout
                && kind.endings.len() == tensors.len()
                && kind.endings.iter().zip(&tensors).all(|(ending, (own, _))| ending.gives(&name, own))
        };
        let kind = self.kinds.iter().rev().take(RECENT_KINDS).find(fits).cloned().unwrap_or_else(|| {
            let endings = tensors.iter().map(|(own, _)| Ending::between(&name, own)).collect();
            let mut by_name = Vec::from_iter(0..tensors.len());
            by_name.sort_by_key(|piece| &tensors[*piece].0);
            let kind = Arc::new(Kind { layout, endings, by_name });
            self.kinds.push(kind.clone());
            kind
        });
        let mut unnamed = Vec::with_capacity(tensors.len());
        unnamed.extend(tensors.into_iter().map(|(_, tensor)| tensor));
        let held = unnamed.first().and_then(|codes: &Tensor| match &codes.data {
            Data::Computed { computation, .. } => computation.transform().weight_name(),
            _ => None,
        });
        let name = held.filter(|held| ***held == name).map_or_else(|| name.into(), Arc::clone);
        self.weights.push(StoredWeight { name, kind, tensors: unnamed.into() });
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &StoredWeight> {
        self.weights.iter()
    }

    pub fn into_vec(self) -> Vec<StoredWeight> {
        self.weights
    }
}

/// Tensors that must go into the same file.
#[derive(Clone)]
pub(crate) enum Unit {
    Tensor(String, Tensor),
    Weight(StoredWeight),
}

impl Unit {
    pub fn name(&self) -> &str {
        match self {
            Unit::Tensor(name, _) => name,
            Unit::Weight(weight) => &weight.name,
        }
    }

    /// How many tensors it has.
    pub fn pieces(&self) -> usize {
        match self {
            Unit::Tensor(..) => 1,
            Unit::Weight(weight) => weight.tensors.len(),
        }
    }

    pub fn piece(&self, piece: usize) -> (TensorName<'_>, &Tensor) {
        match self {
            Unit::Tensor(name, tensor) => (name.as_str().into(), tensor),
            Unit::Weight(weight) => weight.piece(piece),
        }
    }

    pub fn tensors(&self) -> impl Iterator<Item = (TensorName<'_>, &Tensor)> + Clone {
        (0..self.pieces()).map(|piece| self.piece(piece))
    }

    /// The pieces, nearly always in the order of their names. A list that starts so is quick to sort.
    pub fn pieces_by_name(&self) -> &[usize] {
        match self {
            Unit::Tensor(..) => &[0],
            Unit::Weight(weight) => &weight.kind.by_name,
        }
    }

    /// Each of its tensors as a unit of its own.
    pub fn split(self) -> Vec<(String, Tensor)> {
        match self {
            Unit::Tensor(name, tensor) => vec![(name, tensor)],
            weight => weight.tensors().map(|(name, tensor)| (name.whole().into(), tensor.clone())).collect(),
        }
    }
}

impl From<(String, Tensor)> for Unit {
    fn from((name, tensor): (String, Tensor)) -> Unit {
        Unit::Tensor(name, tensor)
    }
}

#[cfg(test)]
mod tests {
    use ckptforge_store::Dtype;

    use super::*;
    use crate::spec::Spec;

    #[test]
    fn every_tensor_keeps_its_name_and_like_weights_share_a_kind() {
        let given = [
            ("a.0.weight", ["a.0.weight", "a.0.scale"]),
            ("a.10.weight", ["a.10.weight", "a.10.scale"]),
            ("w", ["w", "scale"]),
            ("\u{e9}\u{e9}\u{e9}a", ["\u{e9}\u{e9}\u{e9}a", "\u{e9}\u{e8}"]),
            ("b.weight", ["b.weight", "c.scale"]),
        ];
        let tensor = Tensor::inline(Spec::new(Dtype::U8, [0]), []);
        let mut weights = StoredWeights::default();
        for (name, tensors) in given {
            weights.push(name.into(), "layout", tensors.map(|name| (name.into(), tensor.clone())).into());
        }
        for (weight, (_, names)) in weights.iter().zip(given) {
            assert_eq!(Vec::from_iter(weight.tensors().map(|(name, _)| name.whole())), names);
        }
        assert_eq!(weights.kinds.len(), given.len() - 1);
    }
}
