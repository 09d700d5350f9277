//! A checkpoint's names and shapes, as formulas ask about them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use ckptforge_engine::names;

#[derive(Default)]
pub struct Outline {
    shapes: BTreeMap<String, Vec<usize>>,
    /// The answers of [`Outline::blocks`] so far. A group's condition asks again for each of its tensors.
    counted: RefCell<HashMap<String, Option<usize>>>,
}

impl Outline {
    pub fn new<'a>(tensors: impl Iterator<Item = (&'a str, &'a [usize])>) -> Outline {
        let shapes = tensors.map(|(name, shape)| (name.into(), shape.into())).collect();
        Outline { shapes, ..Outline::default() }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.shapes.keys().map(String::as_str)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.shapes.get(name).map(Vec::as_slice)
    }

    /// Whether `name` is a tensor's or a module's.
    pub fn has(&self, name: &str) -> bool {
        self.shapes.contains_key(name) || self.beneath(name).next().is_some()
    }

    /// How many numbered blocks lie directly beneath `module`. Returns `None` if their numbers have a gap.
    pub fn blocks(&self, module: &str) -> Option<usize> {
        let count = || {
            let number = |rest: &str| names::number(rest.split('.').next()?);
            let numbers: BTreeSet<u32> = self.beneath(module).filter_map(number).collect();
            numbers.last().is_none_or(|last| *last as usize == numbers.len() - 1).then_some(numbers.len())
        };
        *self.counted.borrow_mut().entry(module.into()).or_insert_with(count)
    }

    /// The names within `module`, without the module's own.
    fn beneath(&self, module: &str) -> impl Iterator<Item = &str> {
        let prefix = format!("{module}.");
        self.shapes.range(prefix.clone()..).map_while(move |(name, _)| name.strip_prefix(&prefix))
    }
}
