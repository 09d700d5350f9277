//! Gives a plain tensor another shape, in a way that can be undone.

use ckptforge_engine::Spec;

use crate::item::{Item, Storage};
use crate::obstacle::Obstacle;

/// One side of a shape in a rule.
#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Exactly(usize),
    /// As this axis has in the other shape.
    Same,
    /// What the other sides leave.
    Rest,
}

/// Fails unless `item` has the shape `before`, and the rule's other direction would give that shape back.
pub fn reshape(item: &Item, before: &[Size], after: &[Size]) -> Result<Item, Obstacle> {
    if item.storage != Storage::Plain {
        return Err(Obstacle::ReshapeCutsScales);
    }
    let shape =
        resolve(&item.shape, after).filter(|shape| resolve(shape, before).as_ref() == Some(&item.shape));
    let shape = shape.ok_or_else(|| Obstacle::OtherShape(item.describe()))?;
    let mut item = item.clone();
    let tensor = &mut item.pieces[0].tensor;
    *tensor = tensor.clone().viewed_as(Spec::new(tensor.spec.dtype, shape.clone()));
    Ok(Item { shape, ..item })
}

/// The shape that `sizes` give to the values of `shape`.
fn resolve(shape: &[usize], sizes: &[Size]) -> Option<Vec<usize>> {
    let count = |shape: &[usize]| shape.iter().try_fold(1usize, |count, size| count.checked_mul(*size));
    let known = |(axis, size): (usize, &Size)| match size {
        Size::Exactly(size) => Some(*size),
        Size::Same => shape.get(axis).copied(),
        Size::Rest => Some(1),
    };
    let mut resolved: Vec<usize> = sizes.iter().enumerate().map(known).collect::<Option<_>>()?;
    if let Some(axis) = sizes.iter().position(|size| *size == Size::Rest) {
        resolved[axis] = count(shape)?.checked_div(count(&resolved)?)?;
    }
    (count(&resolved)? == count(shape)? && !resolved.contains(&0)).then_some(resolved)
}
