//! Holds a pickle's objects in little memory.
//!
//! A distributed checkpoint has two dozen objects for each shard, nearly all numbers and short tuples. So an object takes
//! twelve bytes, and the items of all containers share one allocation, as do all texts.

use std::num::TryFromIntError;
use std::ops::Range;

/// An object's number in its [`Heap`]. Numbers let objects be shared, and contain themselves.
pub(crate) type Id = u32;

/// An object as it is read. It is built with a `String` and a `Vec` in place of the references.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Object<Text, Items> {
    Int(i64),
    Text(Text),
    /// `None`, a float, bytes and the like.
    Other,
    /// A tuple, a list or a set.
    List(Items),
    /// Keys and values, alternating.
    Dict(Items),
    /// The dotted name of a class or a function.
    Global(Text),
    /// A call that Python would have made: what is called, and the tuple of arguments.
    Call(Id, Id),
    /// A reference to data outside the pickle.
    Persistent(Id),
}

pub(super) type NewObject = Object<String, Vec<Id>>;

#[derive(Default)]
pub(crate) struct Heap {
    slots: Vec<Slot>,
    texts: String,
    items: Vec<Id>,
    /// The items of containers that were filled in several steps. Python adds a thousand at a time.
    grown: Vec<Vec<Id>>,
}

#[derive(Clone, Copy)]
enum Slot {
    /// As bytes, since an `i64` would align the slot to sixteen.
    Int([u8; 8]),
    Text(Span),
    Other,
    List(Span),
    Dict(Span),
    /// With its index in [`Heap::grown`].
    GrownList(u32),
    GrownDict(u32),
    Global(Span),
    Call(Id, Id),
    Persistent(Id),
}

const _: () = assert!(size_of::<Slot>() == 12);

/// A range of [`Heap::texts`] or of [`Heap::items`].
#[derive(Clone, Copy)]
struct Span {
    start: u32,
    end: u32,
}

impl Span {
    fn new(start: usize, len: usize) -> Result<Span, TryFromIntError> {
        Ok(Span { start: start.try_into()?, end: (start + len).try_into()? })
    }

    fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

impl Heap {
    pub fn ids(&self) -> Range<Id> {
        0..self.slots.len() as Id
    }

    pub fn get(&self, id: Id) -> Object<&str, &[Id]> {
        match self.slots[id as usize] {
            Slot::Int(bytes) => Object::Int(i64::from_le_bytes(bytes)),
            Slot::Text(span) => Object::Text(&self.texts[span.range()]),
            Slot::Other => Object::Other,
            Slot::List(span) => Object::List(&self.items[span.range()]),
            Slot::Dict(span) => Object::Dict(&self.items[span.range()]),
            Slot::GrownList(index) => Object::List(&self.grown[index as usize]),
            Slot::GrownDict(index) => Object::Dict(&self.grown[index as usize]),
            Slot::Global(span) => Object::Global(&self.texts[span.range()]),
            Slot::Call(function, arguments) => Object::Call(function, arguments),
            Slot::Persistent(reference) => Object::Persistent(reference),
        }
    }

    /// Fails if the objects, their items or their texts can no longer be numbered with 32 bits.
    pub(super) fn push(&mut self, object: NewObject) -> Result<Id, TryFromIntError> {
        let slot = match object {
            Object::Int(value) => Slot::Int(value.to_le_bytes()),
            Object::Text(text) => Slot::Text(self.store_text(&text)?),
            Object::Other => Slot::Other,
            Object::List(items) => Slot::List(self.store_items(&items)?),
            Object::Dict(items) => Slot::Dict(self.store_items(&items)?),
            Object::Global(name) => Slot::Global(self.store_text(&name)?),
            Object::Call(function, arguments) => Slot::Call(function, arguments),
            Object::Persistent(reference) => Slot::Persistent(reference),
        };
        self.slots.push(slot);
        Ok(Id::try_from(self.slots.len())? - 1)
    }

    /// Adds `items` to a container. Any other object stays as it is.
    pub(super) fn extend(&mut self, id: Id, items: &[Id]) -> Result<(), TryFromIntError> {
        self.slots[id as usize] = match self.slots[id as usize] {
            Slot::List(held) if held.range().is_empty() => Slot::List(self.store_items(items)?),
            Slot::Dict(held) if held.range().is_empty() => Slot::Dict(self.store_items(items)?),
            Slot::List(held) => Slot::GrownList(self.grow(held, items)?),
            Slot::Dict(held) => Slot::GrownDict(self.grow(held, items)?),
            grown @ (Slot::GrownList(index) | Slot::GrownDict(index)) => {
                self.grown[index as usize].extend(items);
                grown
            }
            // An object of an unknown class that is filled in pairs is a subclass of `dict`, as a rule.
            Slot::Call(..) if items.len().is_multiple_of(2) => Slot::Dict(self.store_items(items)?),
            other => other,
        };
        Ok(())
    }

    fn store_text(&mut self, text: &str) -> Result<Span, TryFromIntError> {
        let span = Span::new(self.texts.len(), text.len())?;
        self.texts.push_str(text);
        Ok(span)
    }

    fn store_items(&mut self, items: &[Id]) -> Result<Span, TryFromIntError> {
        let span = Span::new(self.items.len(), items.len())?;
        self.items.extend(items);
        Ok(span)
    }

    fn grow(&mut self, held: Span, items: &[Id]) -> Result<u32, TryFromIntError> {
        self.grown.push([&self.items[held.range()], items].concat());
        (self.grown.len() - 1).try_into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_that_are_filled_in_turns_keep_their_own_items() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut heap = Heap::default();
            let mut plain: Vec<Vec<Id>> = Vec::new();
            for _ in 0..30 {
                let items = Vec::from_iter((0..random.u8(..3)).map(|_| random.u32(..)));
                let id = random.u32(..=heap.ids().end);
                if id < heap.ids().end {
                    heap.extend(id, &items).unwrap();
                    plain[id as usize].extend(items);
                } else {
                    let container = if id.is_multiple_of(2) { Object::List } else { Object::Dict };
                    assert_eq!(heap.push(container(items.clone())), Ok(id));
                    plain.push(items);
                }
            }
            for (id, items) in heap.ids().zip(&plain) {
                let container = if id.is_multiple_of(2) { Object::List } else { Object::Dict };
                assert_eq!(heap.get(id), container(&items[..]), "seed {seed}");
            }
        }
    }
}
