//! What a pickle describes.

use std::collections::{HashMap, HashSet};

use super::heap::{Heap, Id, Object};

pub(crate) struct Pickle {
    pub objects: Heap,
    pub root: Id,
    /// The objects that are instances of `nn.Module`.
    pub modules: HashSet<Id>,
    /// The state of each object that has one. As a rule it is the dictionary of its attributes.
    pub states: HashMap<Id, Id>,
    /// An upper bound on the memory that reading the pickle took.
    pub bytes: usize,
}

impl Pickle {
    pub fn count(&self, id: Id) -> Option<u64> {
        if let Object::Int(value) = self.objects.get(id) { value.try_into().ok() } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) = self.objects.get(id) { Some(text) } else { None }
    }

    pub fn global(&self, id: Id) -> Option<&str> {
        if let Object::Global(name) = self.objects.get(id) { Some(name) } else { None }
    }

    pub fn list(&self, id: Id) -> Option<&[Id]> {
        if let Object::List(items) = self.objects.get(id) { Some(items) } else { None }
    }

    /// A dictionary's keys, each with its value.
    pub fn dict(&self, id: Id) -> Option<&[[Id; 2]]> {
        if let Object::Dict(items) = self.objects.get(id) { Some(items.as_chunks().0) } else { None }
    }

    pub fn counts(&self, id: Id) -> Option<Vec<u64>> {
        self.list(id)?.iter().map(|item| self.count(*item)).collect()
    }
}
