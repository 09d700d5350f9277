//! Adds one adapter after the other to a model's weights.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_codec::Float;
use ckptforge_engine::{PlanContext, Result, Tensor};
use ckptforge_formats::Model;

use crate::adapter::Adapter;
use crate::base::Base;
use crate::changes::{Change, Kind};
use crate::edit::{converted, in_f32};
use crate::error::{Fault, Faults};
use crate::place::{Edits, Placement, place};
use crate::spellings::SPELLINGS;
use crate::tied::{Outcome, Tie};
use crate::view::View;

/// What the adapters have made of a model.
pub(crate) struct Merged {
    pub weights: Vec<(String, Tensor)>,
    /// Whether the head no longer shares the embedding.
    pub has_parted_tie: bool,
}

pub(crate) struct Run<'a> {
    base: Base<'a>,
    /// The model's tie, until an adapter parts it.
    tie: Option<Tie>,
    has_parted_tie: bool,
    /// Whether there are several adapters. Weights then stay in F32 between them, and are rounded once.
    has_several: bool,
    pub context: &'a mut PlanContext,
}

impl<'a> Run<'a> {
    pub fn new(model: &'a Model, adapters: usize, context: &'a mut PlanContext) -> Run<'a> {
        Run {
            base: Base::new(model, context.diagnostics.clone()),
            tie: Tie::of(model),
            has_parted_tie: false,
            has_several: adapters > 1,
            context,
        }
    }

    pub fn add(&mut self, adapter: &Adapter, changes: Vec<Change>, is_last: bool) -> Result<()> {
        self.context.warnings.extend(adapter.warnings.iter().cloned());
        self.warn_of_scale(adapter, &changes);
        let mut by_component: BTreeMap<usize, Vec<Change>> = BTreeMap::new();
        for change in changes {
            by_component.entry(change.address.component).or_default().push(change);
        }
        let mut faults = Faults::default();
        // The weights that this adapter has changed. Two of its components must not lead to the same ones.
        let mut taken = BTreeSet::new();
        for changes in by_component.into_values() {
            match place(adapter, &changes, &self.base, self.has_several)? {
                Ok(placement) => self.apply(adapter, placement, is_last, &mut taken, &mut faults)?,
                Err(found) => faults.append(found),
            }
        }
        faults.check(&adapter.path)
    }

    fn apply(
        &mut self,
        adapter: &Adapter,
        Placement { view, mut edits }: Placement,
        is_last: bool,
        taken: &mut BTreeSet<String>,
        faults: &mut Faults,
    ) -> Result<()> {
        self.settle_tie(adapter, &view, &mut edits)?;
        let sources = view.sources(edits.keys());
        let mut changed = BTreeMap::new();
        let mut described = BTreeSet::new();
        for (name, edits) in &edits {
            let sources = &sources[name.as_str()];
            let is_final = is_last && view.stored_name(name).is_some();
            let edited = match view.values(&self.base, name) {
                _ if sources.iter().any(|source| taken.contains(source)) => Err(Fault::Twice),
                Ok(weight) => self.edit(weight, edits, sources, is_final)?,
                Err(fault) => Err(fault),
            };
            match edited {
                Ok(tensor) => {
                    changed.insert(name.clone(), tensor);
                }
                Err(fault) => faults.add(fault, &edits.tensors),
            }
            for edit in &edits.list {
                described.extend(sources.iter().map(|source| (edit.description(), source)));
            }
        }
        let adapter_name = adapter.path.file_name().unwrap_or(adapter.path.as_os_str()).display();
        for (description, weight) in described {
            let line =
                format!("{description} ({adapter_name} at {}{})", adapter.strength, view.description());
            self.context.changed(&line, weight);
        }
        let restored = view.restore(changed).map_err(|problem| problem.at(&adapter.path))?;
        taken.extend(restored.iter().map(|(name, _)| name.clone()));
        self.base.changed.extend(restored);
        Ok(())
    }

    /// Applies `edits` to `weight`, which has the values of the model's weights `sources`. With `is_final`, nothing
    /// more is done to the result, so it is rounded at once.
    fn edit(
        &self,
        mut weight: Tensor,
        edits: &Edits,
        sources: &[String],
        is_final: bool,
    ) -> Result<Result<Tensor, Fault>> {
        let Some(name) = sources.first() else { return Ok(Err(Fault::NoWeight)) };
        let mut list = &edits.list[..];
        if let Some(replacement) = list[0].replacement()
            && sources.iter().any(|source| self.base.changed.contains_key(source))
        {
            // PEFT saves the embedding with any adapter on it, even if training left it as it was.
            let original = self.base.original(name).ok().filter(|_| sources.len() == 1);
            let replacement = converted(replacement, &self.base.output(name));
            if !original.map_or(Ok(false), |original| original.equals(&replacement))? {
                return Ok(Err(Fault::Overwrites));
            }
            list = &list[1..];
        }
        let output = match weight.spec.float() {
            _ if is_final => self.base.output(name),
            Some(float) if !self.has_several => self.base.output_in(name, float),
            _ => self.base.output_in(name, Float::F32),
        };
        for (index, edit) in list.iter().enumerate() {
            let output = if index + 1 == list.len() { output.clone() } else { in_f32(&output) };
            weight = edit.apply(&weight, &output);
        }
        Ok(Ok(weight))
    }

    /// Decides what `edits` mean for a head that shares the embedding.
    fn settle_tie(
        &mut self,
        adapter: &Adapter,
        view: &View,
        edits: &mut BTreeMap<String, Edits>,
    ) -> Result<()> {
        let Some(Tie { head, embedding }) = &self.tie else { return Ok(()) };
        let head_in_view = view.name_of(head).unwrap_or(head);
        let embedding_in_view = view.name_of(embedding).unwrap_or(embedding);
        if !edits.contains_key(head_in_view) && !edits.contains_key(embedding_in_view) {
            return Ok(());
        }
        // Whatever the config says, transformers does not tie a stored head that differs from the embedding.
        if self.base.absent_head.is_none() && !self.base.were_equal(head, embedding)? {
            self.tie = None;
            return Ok(());
        }
        let keeps_tying = adapter.settings.iter().any(|(_, settings)| settings.keeps_tying);
        match Tie::settle(edits, head_in_view, embedding_in_view, keeps_tying)? {
            Outcome::Kept => {}
            Outcome::Spilled => self.context.warn(format!(
                "`{head}` is tied to `{embedding}`, so both get what the adapter adds to either, as in PEFT's merge; \
                 in training they did not, so the merged model differs from the trained one"
            )),
            Outcome::Parted => {
                self.context.changed("no longer tied to the embedding", head);
                // An earlier adapter's change to the shared weight stays in both.
                if let Some(shared) = self.base.changed.get(embedding).cloned() {
                    self.base.changed.insert(head.clone(), shared);
                }
                self.has_parted_tie = true;
                self.tie = None;
            }
        }
        Ok(())
    }

    fn warn_of_scale(&mut self, adapter: &Adapter, changes: &[Change]) {
        let path = adapter.path.display();
        let has_lost_alpha = |change: &Change| {
            matches!(&change.kind, Kind::LowRank(low_rank) if low_rank.alpha.is_none())
                && change.tensors[0].starts_with(&SPELLINGS.peft_prefix)
        };
        if adapter.settings.is_empty() && changes.iter().any(has_lost_alpha) {
            self.context.warn(format!(
                "{path} has PEFT's names but not its settings, so alpha is taken to equal the rank; if it did not, give \
                 alpha / rank as the strength"
            ));
        }
        if adapter.strength != 1.0 && changes.iter().any(|change| matches!(change.kind, Kind::Replace(_))) {
            self.context.warn(format!(
                "{path} replaces some weights whole, and its strength does not apply to those"
            ));
        }
    }

    /// The changed weights, with a head that has been parted from its embedding, or is a stored copy of it.
    pub fn finish(mut self) -> Merged {
        if let Some(Tie { head, embedding }) = &self.tie
            && self.base.model.weights.contains_key(head)
            && let Some(shared) = self.base.changed.get(embedding).cloned()
        {
            self.base.changed.insert(head.clone(), shared);
        }
        if let Some((head, _)) = self.base.absent_head.clone().filter(|_| self.has_parted_tie)
            && let Ok(values) = self.base.values(&head)
        {
            self.base.changed.insert(head, values);
        }
        Merged { weights: self.base.finish(), has_parted_tie: self.has_parted_tie }
    }
}
