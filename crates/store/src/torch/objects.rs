//! What a pickle describes.

use std::collections::{HashMap, HashSet};

/// An object's number in its [`Pickle`]. Numbers let objects be shared, and contain themselves.
pub(crate) type Id = usize;

pub(crate) enum Object {
    Int(i64),
    Text(String),
    /// `None`, a float, bytes and the like.
    Other,
    /// A tuple, a list or a set.
    List(Vec<Id>),
    /// Keys and values, alternating.
    Dict(Vec<Id>),
    /// The dotted name of a class or a function.
    Global(String),
    /// A call that Python would have made: what is called, and the tuple of arguments.
    Call(Id, Id),
    /// A reference to data outside the pickle.
    Persistent(Id),
}

pub(crate) struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
    /// The objects that are instances of `nn.Module`.
    pub modules: HashSet<Id>,
    /// The state of each object that has one. As a rule it is the dictionary of its attributes.
    pub states: HashMap<Id, Id>,
    /// Roughly how much memory reading the pickle took.
    pub bytes: usize,
}

impl Object {
    pub fn bytes(&self) -> usize {
        size_of::<Object>()
            + match self {
                Object::Text(text) | Object::Global(text) => text.len(),
                Object::List(items) | Object::Dict(items) => size_of_val(&items[..]),
                _ => 0,
            }
    }
}

impl Pickle {
    pub fn count(&self, id: Id) -> Option<u64> {
        if let Object::Int(value) = self.objects[id] { value.try_into().ok() } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) = &self.objects[id] { Some(text) } else { None }
    }

    pub fn global(&self, id: Id) -> Option<&str> {
        if let Object::Global(name) = &self.objects[id] { Some(name) } else { None }
    }

    pub fn list(&self, id: Id) -> Option<&[Id]> {
        if let Object::List(items) = &self.objects[id] { Some(items) } else { None }
    }

    /// A dictionary's keys, each with its value.
    pub fn dict(&self, id: Id) -> Option<&[[Id; 2]]> {
        if let Object::Dict(items) = &self.objects[id] { Some(items.as_chunks().0) } else { None }
    }

    pub fn counts(&self, id: Id) -> Option<Vec<u64>> {
        self.list(id)?.iter().map(|item| self.count(*item)).collect()
    }
}
