//! What is renamed as one: a plain tensor, or a quantised weight with all of its parts.

use std::collections::BTreeMap;

use ckptforge_engine::layout::{self, Layout, Quantised};
use ckptforge_engine::{Result, Tensor, names};

#[derive(Clone)]
pub struct Item {
    /// For a quantised weight, the name that it would have unquantised.
    pub name: String,
    /// The names, before the stage, of the items that it was made from.
    pub origins: Vec<String>,
    pub layout: Option<&'static Layout>,
    /// For a quantised weight, the shape that it would have unquantised.
    pub shape: Vec<usize>,
    /// For a quantised weight: the codes, their scales, then any others.
    pub pieces: Vec<Piece>,
}

#[derive(Clone)]
pub struct Piece {
    pub name: String,
    pub tensor: Tensor,
    /// Its place among the layout's parts.
    pub part: usize,
}

pub fn items(mut tensors: BTreeMap<String, Tensor>) -> Vec<Item> {
    let mut items = Vec::with_capacity(tensors.len());
    for weight in layout::recognise(&tensors) {
        let piece =
            |(part, name): (usize, String)| Some(Piece { tensor: tensors.remove(&name)?, name, part });
        let pieces = weight.parts().filter_map(piece).collect();
        let Quantised { name, layout, shape, .. } = weight;
        items.push(Item { origins: vec![name.clone()], name, layout: Some(layout), shape, pieces });
    }
    items.extend(tensors.into_iter().map(|(name, tensor)| Item {
        origins: vec![name.clone()],
        name: name.clone(),
        layout: None,
        shape: tensor.spec.shape.clone(),
        pieces: vec![Piece { name, tensor, part: 0 }],
    }));
    items.sort_by(|a, b| names::natural_order(&a.name, &b.name));
    items
}

/// Every name that a rule could mean.
pub fn all_names(items: &[Item]) -> Vec<&str> {
    let pieces = items
        .iter()
        .flat_map(|item| item.pieces.iter().map(|piece| &piece.name).filter(|name| **name != item.name));
    items.iter().map(|item| &item.name).chain(pieces).map(String::as_str).collect()
}

impl Item {
    pub fn original(&self) -> &String {
        &self.origins[0]
    }

    /// Whether the item means nothing without `piece`.
    pub fn needs(&self, piece: &Piece) -> bool {
        self.layout.is_none_or(|layout| layout.parts[piece.part].is_required)
    }

    pub fn describe(&self) -> String {
        let dtype = || self.pieces[0].tensor.spec.dtype.to_string();
        format!("{} {:?}", self.layout.map_or_else(dtype, |layout| layout.name.into()), self.shape)
    }

    /// Takes `name`, and names the pieces as the layout spells them.
    pub fn spell(mut self, name: String) -> Result<Item, String> {
        for piece in &mut self.pieces {
            let spelt = self
                .layout
                .map_or(Some(name.clone()), |layout| layout.parts.get(piece.part)?.spelling.name_for(&name));
            piece.name = spelt.ok_or("its scales have no spelling under the new name; dequantize first")?;
        }
        Ok(Item { name, ..self })
    }

    /// Renames by `rule`, which gives `None` where it does not apply. A piece that it passes over
    /// follows the weight. Returns the names of the pieces that nothing applied to.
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
        // A rule may name the codes and not the weight.
        let from_codes = || self.layout?.parts[0].spelling.weight_for(&self.pieces[0].name);
        if let Some(name) = renamed.or_else(from_codes) {
            self.name = name;
        }
        Ok(passed_over)
    }
}

/// The name of `piece` once its weight has gone from `old` to `new`.
fn follow(piece: &str, old: &str, new: &str) -> Option<String> {
    match piece.strip_prefix(old) {
        Some(suffix) => Some(format!("{new}{suffix}")),
        None => Some(format!("{}{}", names::module_of(new), piece.strip_prefix(names::parent(old)?)?)),
    }
}
