//! Links tensors by their values.
//!
//! A rename leaves a tensor's signature as it is. Every other operation leaves the first values of each part
//! somewhere in the whole, so the search looks up what stands at those places, and spot-checks what it finds.

use std::cmp::Reverse;
use std::collections::HashMap;

use ckptforge_engine::{Progress, Result, limits};

use super::link::{Arrangement, Link, Stacking};
use super::sample::{Sample, rounded};
use super::view::{RowOrder, View};

/// The most tensors that are tried for one set of first values, which keeps the time linear.
const MOST_CANDIDATES: usize = 256;
const MOST_INTERLEAVED: usize = 4;

pub struct Search<'a> {
    pub samples: &'a [Sample<'a>],
    pub links: Vec<Link>,
    is_linked: Vec<bool>,
    /// The tensors of each side that have a signature.
    by_signature: HashMap<u64, [Vec<usize>; 2]>,
    /// The tensors that a rename does not explain, by their side and their rounded first values.
    by_head: HashMap<(usize, Vec<u32>), Vec<usize>>,
}

/// The keys under which `head` is found, whatever it was cast to.
fn keys(side: usize, head: &[f32]) -> [(usize, Vec<u32>); 2] {
    [false, true]
        .map(|by_way_of_f16| (side, head.iter().map(|value| rounded(*value, by_way_of_f16)).collect()))
}

impl<'a> Search<'a> {
    pub fn new(samples: &'a [Sample<'a>]) -> Search<'a> {
        let mut by_signature: HashMap<u64, [Vec<usize>; 2]> = HashMap::new();
        for (id, sample) in samples.iter().enumerate() {
            by_signature.entry(sample.signature).or_default()[sample.side].push(id);
        }
        Search {
            samples,
            links: Vec::new(),
            is_linked: vec![false; samples.len()],
            by_signature,
            by_head: HashMap::new(),
        }
    }

    /// Whether values cannot say what became of the tensor: it is constant, or it has a twin on either side.
    pub fn is_tied(&self, id: usize) -> bool {
        let sample = &self.samples[id];
        let is_constant = sample.is_constant && sample.values() > 1;
        is_constant || self.by_signature[&sample.signature].iter().any(|twins| twins.len() > 1)
    }

    pub fn is_free(&self, id: usize) -> bool {
        !self.is_linked[id]
    }

    pub fn unlinked(&self, side: usize) -> impl Iterator<Item = usize> {
        (0..self.samples.len()).filter(move |id| self.samples[*id].side == side && self.is_free(*id))
    }

    pub fn add(&mut self, link: Link) {
        for id in link.ids() {
            self.is_linked[id] = true;
        }
        self.links.push(link);
    }

    pub fn link_by_values(&mut self, progress: &Progress) -> Result<()> {
        let mut rest: Vec<usize> = (0..self.samples.len()).filter(|id| !self.is_tied(*id)).collect();
        for id in &rest {
            if let [[a], [b]] = self.by_signature[&self.samples[*id].signature].each_ref().map(Vec::as_slice)
                && self.is_free(*id)
            {
                self.add(Link::plain(*a, *b));
            }
        }
        rest.retain(|id| self.is_free(*id) && !self.samples[*id].head.is_empty());
        for id in &rest {
            for key in keys(self.samples[*id].side, &self.samples[*id].head) {
                let ids = self.by_head.entry(key).or_default();
                if ids.last() != Some(id) {
                    ids.push(*id);
                }
            }
        }
        // A whole explains its parts, so the largest go first and spare them a search that would fail.
        rest.sort_by_key(|id| Reverse(self.samples[*id].values()));
        for id in rest {
            progress.check()?;
            if let Some(link) = self.is_free(id).then(|| self.explain(id)).transpose()?.flatten() {
                self.add(link);
            }
        }
        Ok(())
    }

    /// The free tensors of `side` that begin as `view` does.
    fn candidates(&self, side: usize, view: &View) -> Result<Vec<usize>> {
        let head = view.head()?;
        let keys = [&head[..], &head[..1]].into_iter().flat_map(|head| keys(side, head));
        let found = keys.filter_map(|key| self.by_head.get(&key));
        let free =
            found.flat_map(|ids| ids.iter().copied().filter(|id| self.is_free(*id)).take(MOST_CANDIDATES));
        let mut ids: Vec<usize> = free.collect();
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    /// The first tensor of `side` that begins as `view` does, and agrees with what `fit` makes of the view for it.
    fn find(
        &self,
        side: usize,
        view: &View,
        fit: impl Fn(&Sample) -> Option<View<'a>>,
    ) -> Result<Option<usize>> {
        for id in self.candidates(side, view)? {
            let candidate = &self.samples[id];
            if fit(candidate).map(|view| view.agrees_with(candidate)).transpose()? == Some(true) {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    fn find_same(&self, side: usize, view: &View<'a>) -> Result<Option<usize>> {
        self.find(side, view, |_| Some(view.clone()))
    }

    /// How the tensor `whole` is made of tensors on the other side, if it is.
    fn explain(&self, whole: usize) -> Result<Option<Link>> {
        let sample = &self.samples[whole];
        let side = 1 - sample.side;
        let view = View::of(sample);
        let link = |(arrangement, parts)| Some(Link { whole, members: vec![parts], arrangement });
        if let Some(found) = self.divide(side, &view)? {
            return Ok(link(found));
        }
        let reshaped =
            |other: &Sample| (other.values() == view.values()).then(|| View::reshaped(sample, other.shape()));
        if let Some(part) = self.find(side, &view, reshaped)? {
            return Ok(link((Arrangement { is_reshaped: true, ..Arrangement::default() }, vec![part])));
        }
        for order in row_orders(view.shape.first().copied().unwrap_or(0)) {
            if let Some(part) = self.find_same(side, &view.in_order(order))? {
                return Ok(link((Arrangement { order, ..Arrangement::default() }, vec![part])));
            }
        }
        if view.shape.len() == 3
            && let Some(part) = self.find_same(side, &view.transposed())?
        {
            let arrangement =
                Arrangement { is_transposed: true, stacking: Stacking::Both, ..Arrangement::default() };
            return Ok(link((arrangement, vec![part])));
        }
        self.unstack(whole, &view)
    }

    fn unstack(&self, whole: usize, view: &View<'a>) -> Result<Option<Link>> {
        if view.shape.len() < 2 || limits::EXPERTS.check(view.shape[0]).is_err() {
            return Ok(None);
        }
        let side = 1 - self.samples[whole].side;
        let Some((arrangement, first)) = self.divide(side, &view.member(0))? else { return Ok(None) };
        let mut members = vec![first];
        for index in 1..view.shape[0] {
            match self.divide_as(side, &view.member(index), &arrangement)? {
                Some(parts) if parts.len() == members[0].len() => members.push(parts),
                _ => return Ok(None),
            }
        }
        Ok(Some(Link {
            whole,
            members,
            arrangement: Arrangement { stacking: Stacking::Whole, ..arrangement },
        }))
    }

    /// The tensors of `side` that `view` is, or is joined from, as it stands or transposed.
    fn divide(&self, side: usize, view: &View<'a>) -> Result<Option<(Arrangement, Vec<usize>)>> {
        let rank = view.shape.len();
        let transpositions: &[bool] = if rank == 2 { &[false, true] } else { &[false] };
        for is_transposed in transpositions.iter().copied() {
            let joins = (0..rank.max(1)).map(|axis| (axis, false)).chain([(0, true)]);
            for (axis, is_interleaved) in joins {
                let arrangement =
                    Arrangement { axis, is_interleaved, is_transposed, ..Arrangement::default() };
                if let Some(parts) = self.divide_as(side, view, &arrangement)? {
                    return Ok(Some((arrangement, parts)));
                }
            }
        }
        Ok(None)
    }

    fn divide_as(
        &self,
        side: usize,
        view: &View<'a>,
        arrangement: &Arrangement,
    ) -> Result<Option<Vec<usize>>> {
        let view = if arrangement.is_transposed { view.transposed() } else { view.clone() };
        let axis = arrangement.axis;
        let Some(size) = view.shape.get(axis).copied() else {
            return Ok(self.find_same(side, &view)?.map(|part| vec![part]));
        };
        if arrangement.is_interleaved {
            for count in (2..=MOST_INTERLEAVED).filter(|count| size.is_multiple_of(*count)) {
                let parts =
                    (0..count).map(|part| self.find_same(side, &view.slice(axis, part, size / count, count)));
                if let Some(parts) = parts.collect::<Result<Option<Vec<_>>>>()? {
                    return Ok(Some(parts));
                }
            }
            return Ok(None);
        }
        let mut parts = Vec::new();
        let mut start = 0;
        while start < size {
            let fit = |part: &Sample| {
                let len = part.shape().get(axis).filter(|len| (1..=size - start).contains(*len))?;
                Some(view.slice(axis, start, *len, 1))
            };
            let found = self.find(side, &view.slice(axis, start, size - start, 1), fit)?;
            let Some(part) = found.filter(|part| !parts.contains(part)) else { return Ok(None) };
            start += self.samples[part].shape()[axis];
            parts.push(part);
        }
        Ok(Some(parts))
    }
}

/// The permutations to try on so many rows. With heads of two rows, the rope permute would move nothing.
fn row_orders(rows: usize) -> Vec<RowOrder> {
    const LARGEST_HEAD: usize = 4096;
    let ropes = (4..=rows.min(LARGEST_HEAD)).step_by(2).map(RowOrder::Rope);
    [RowOrder::SwappedHalves].into_iter().chain(ropes).filter(|order| order.fits(rows)).collect()
}
