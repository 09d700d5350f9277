//! The names and specs of one file's tensors, by number. It borrows them from the plan where it can.

use ckptforge_store::TensorName;

use crate::spec::Spec;
use crate::stored::Unit;
use crate::tensor::Tensor;

#[derive(Clone, Copy)]
struct Place {
    /// A unit's number. Those of the other tensors follow.
    unit: u32,
    piece: u32,
}

#[derive(Default)]
pub(super) struct Listing<'a> {
    units: &'a [Unit],
    /// The tensors that are in no unit, such as a packer's outputs.
    others: Vec<(String, Spec)>,
    places: Vec<Place>,
}

impl<'a> Listing<'a> {
    pub fn in_order(units: &'a [Unit]) -> Listing<'a> {
        Listing::of(units, 0..units.len(), |unit| 0..unit.pieces())
    }

    /// The units sorted by name, so that the tensors are too, or nearly. Each unit's tensors stay together.
    pub fn by_name(units: &'a [Unit]) -> Listing<'a> {
        let mut order = Vec::from_iter(units.iter().map(Unit::name).zip(0..));
        order.sort();
        Listing::of(units, order.into_iter().map(|(_, unit)| unit), |unit| {
            unit.pieces_by_name().iter().copied()
        })
    }

    fn of<P: Iterator<Item = usize>>(
        units: &'a [Unit],
        order: impl Iterator<Item = usize>,
        pieces: impl Fn(&'a Unit) -> P,
    ) -> Listing<'a> {
        let mut places = Vec::with_capacity(units.iter().map(Unit::pieces).sum());
        for unit in order {
            places.extend(pieces(&units[unit]).map(|piece| Place { unit: unit as u32, piece: piece as u32 }));
        }
        Listing { units, others: Vec::new(), places }
    }

    pub fn push(&mut self, name: String, spec: Spec) {
        self.places.push(Place { unit: (self.units.len() + self.others.len()) as u32, piece: 0 });
        self.others.push((name, spec));
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn get(&self, number: usize) -> (TensorName<'_>, &Spec) {
        let Place { unit, piece } = self.places[number];
        match self.units.get(unit as usize) {
            Some(unit) => {
                let (name, tensor) = unit.piece(piece as usize);
                (name, &tensor.spec)
            }
            None => {
                let (name, spec) = &self.others[unit as usize - self.units.len()];
                (name.as_str().into(), spec)
            }
        }
    }

    /// The tensors of the units with their numbers, in runs of about `len` that divide no unit.
    pub fn runs(&self, len: usize) -> impl Iterator<Item = Vec<(&'a Tensor, usize)>> {
        let of_units = self.places.iter().enumerate().take(self.len() - self.others.len());
        let mut rest = of_units.peekable();
        std::iter::from_fn(move || {
            let mut run = Vec::new();
            let mut last = None;
            while let Some((number, place)) =
                rest.next_if(|(_, place)| run.len() < len || last == Some(place.unit))
            {
                last = Some(place.unit);
                run.push((self.units[place.unit as usize].piece(place.piece as usize).1, number));
            }
            last.map(|_| run)
        })
    }

    pub fn into_owned(self) -> Listing<'static> {
        let mut owned = Listing::default();
        for (name, spec) in (0..self.len()).map(|number| self.get(number)) {
            owned.push(name.to_string(), spec.clone());
        }
        owned
    }
}
