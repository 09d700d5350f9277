//! A weight while it is being renamed. Each of its tensors carries a name, since a rule may rename only one.

use std::collections::BTreeMap;

use ckptforge_engine::{Result, Shape, Tensor, names};
use ckptforge_formats::{self as formats, Layout, Purpose, Quantized, Scheme, Unpacker, Weight};

use crate::obstacle::Obstacle;
use crate::operation::Operations;

#[derive(Clone)]
pub struct Item {
    /// For a quantised weight, the name that it would have unquantised.
    pub name: String,
    /// The names, before the stage, of the items that it was made from.
    pub origins: Vec<String>,
    /// What a key map has done to the values of those.
    pub operations: Operations,
    pub storage: Storage,
    /// For a quantised weight, the shape that it would have unquantised.
    pub shape: Vec<usize>,
    /// For a quantised weight: the codes, their scales, then any others.
    pub pieces: Vec<Piece>,
}

/// Which kind of [`Weight`] an item is.
#[derive(Clone, PartialEq)]
pub enum Storage {
    Plain,
    Auxiliary,
    Quantized {
        layout: &'static Layout,
        scheme: Scheme,
        unpacked_shape: Option<Shape>,
        unpacker: Option<Unpacker>,
    },
    /// A weight that is not understood, with the name that reports give its layout.
    Opaque(&'static str),
}

#[derive(Clone)]
pub struct Piece {
    pub name: String,
    pub tensor: Tensor,
    /// What the piece holds. A plain tensor counts as codes.
    pub purpose: Purpose,
    /// Whether the item means nothing without this piece.
    pub is_required: bool,
    /// Its place among the item's pieces before the stage.
    pub place: u32,
}

/// The weights as items, in the order of their names.
pub fn items(weights: BTreeMap<String, Weight>) -> Vec<Item> {
    let mut items: Vec<Item> = weights.into_iter().map(|(name, weight)| Item::new(name, weight)).collect();
    items.sort_unstable_by(|a, b| names::natural_order(&a.name, &b.name));
    items
}

/// Every name that a rule could match: those of the items, and those of their pieces.
pub fn all_names(items: &[Item]) -> Vec<&str> {
    let pieces = items
        .iter()
        .flat_map(|item| item.pieces.iter().map(|piece| &piece.name).filter(|name| **name != item.name));
    items.iter().map(|item| &item.name).chain(pieces).map(String::as_str).collect()
}

impl Item {
    pub fn new(name: String, weight: Weight) -> Item {
        let (storage, layout) = match &weight {
            Weight::Plain(_) => (Storage::Plain, None),
            Weight::Auxiliary(_) => (Storage::Auxiliary, None),
            Weight::Quantized(Quantized { layout, scheme, unpacked_shape, unpacker, .. }) => (
                Storage::Quantized {
                    layout,
                    scheme: *scheme,
                    unpacked_shape: unpacked_shape.clone(),
                    unpacker: unpacker.clone(),
                },
                Some(*layout),
            ),
            Weight::Opaque(opaque) => {
                (Storage::Opaque(weight.layout_name().unwrap_or_default()), opaque.layout)
            }
        };
        let is_lone = matches!(storage, Storage::Plain | Storage::Auxiliary);
        let piece = |((own, tensor), place): ((String, Tensor), u32)| {
            let mut slots = layout.into_iter().flat_map(|layout| layout.slots);
            let (purpose, is_required) =
                match slots.find(|slot| slot.spelling.name_for(&name).as_ref() == Some(&own)) {
                    Some(slot) => (slot.purpose, slot.is_required),
                    None if is_lone => (Purpose::Codes, true),
                    None => (Purpose::Other(u8::MAX), false),
                };
            Piece { name: own, tensor, purpose, is_required, place }
        };
        let shape = weight.shape().to_vec();
        let pieces = weight.into_tensors(&name).into_iter().zip(0..).map(piece).collect();
        Item { origins: vec![name.clone()], operations: Operations::default(), name, storage, shape, pieces }
    }

    /// Whether the item is a quantised or auxiliary weight whose tensors are still named as such.
    pub fn keeps_its_spelling(&self) -> bool {
        match self.storage {
            Storage::Auxiliary => true,
            Storage::Quantized { layout, .. } => self
                .pieces
                .iter()
                .all(|piece| layout.tensor_name(piece.purpose, &self.name).as_ref() == Some(&piece.name)),
            Storage::Plain | Storage::Opaque(_) => false,
        }
    }

    /// Converts an item that [keeps its spelling](Item::keeps_its_spelling) back to a name and a weight.
    pub fn into_weight(mut self) -> (String, Weight) {
        let Storage::Quantized { layout, scheme, unpacked_shape, unpacker } = self.storage else {
            return (self.name, Weight::Auxiliary(self.pieces.remove(0).tensor));
        };
        let pieces =
            self.pieces.into_iter().map(|Piece { purpose, tensor, .. }| formats::Piece { purpose, tensor });
        let weight = Quantized {
            layout,
            scheme,
            shape: Shape::new(self.shape),
            unpacked_shape,
            unpacker,
            pieces: pieces.collect(),
        };
        (self.name, Weight::Quantized(weight))
    }

    /// Whether the stage has changed its name or its values' order.
    pub fn is_changed(&self) -> bool {
        self.name != *self.original() || !self.operations.is_empty()
    }

    pub fn original(&self) -> &String {
        &self.origins[0]
    }

    /// The layout of a quantised weight.
    pub fn layout(&self) -> Option<&'static Layout> {
        match self.storage {
            Storage::Quantized { layout, .. } => Some(layout),
            _ => None,
        }
    }

    /// The format and the shape, for an error.
    pub fn describe(&self) -> String {
        match self.storage {
            Storage::Quantized { layout: &Layout { name, .. }, .. } | Storage::Opaque(name) => {
                format!("{name} {:?}", self.shape)
            }
            _ => format!("{} {:?}", self.pieces[0].tensor.spec.dtype, self.shape),
        }
    }

    /// Renames the item to `name`, and names its pieces as the layout spells them.
    pub fn spell(mut self, name: String) -> Result<Item, Obstacle> {
        for piece in &mut self.pieces {
            let spelling = match self.storage {
                Storage::Plain | Storage::Auxiliary => Some(name.clone()),
                Storage::Quantized { layout, .. } => layout.tensor_name(piece.purpose, &name),
                Storage::Opaque(_) => follow(&piece.name, &self.name, &name),
            };
            piece.name = spelling.ok_or(Obstacle::NoSpelling)?;
        }
        Ok(Item { name, ..self })
    }

    /// Renames by `rule`, which returns `None` where it does not apply. A piece that the rule does not
    /// match follows the weight's new name. Returns the names of the pieces that were not renamed at all.
    pub fn rename(&mut self, mut rule: impl FnMut(&str) -> Result<Option<String>>) -> Result<Vec<String>> {
        let renamed = rule(&self.name)?;
        let mut passed_over = Vec::new();
        for piece in &mut self.pieces {
            let own = if piece.name == self.name { renamed.clone() } else { rule(&piece.name)? };
            match own.or_else(|| follow(&piece.name, &self.name, renamed.as_ref()?)) {
                Some(name) => piece.name = name,
                None => passed_over.push(piece.name.clone()),
            }
        }
        // A rule may match only the codes, such as `x.weight_packed`. Their new name then gives the weight's.
        let from_codes = || self.layout()?.slots[0].spelling.weight_for(&self.pieces[0].name);
        if let Some(name) = renamed.or_else(from_codes) {
            self.name = name;
        }
        Ok(passed_over)
    }
}

/// The name of `piece` after its weight is renamed from `old` to `new`.
fn follow(piece: &str, old: &str, new: &str) -> Option<String> {
    match piece.strip_prefix(old) {
        Some(suffix) => Some(format!("{new}{suffix}")),
        None => Some(format!("{}{}", names::module_of(new), piece.strip_prefix(names::parent(old)?)?)),
    }
}
