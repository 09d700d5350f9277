//! The steps of a merge, in their order.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use ckptforge_codec::Float;
use ckptforge_engine::{Executor, PlanContext, Result, Tensor};
use ckptforge_formats::{Model, Stage, Weight, roles};

use crate::adapter::Adapter;
use crate::base::Base;
use crate::changes::{self, Change, Kind};
use crate::edit::{converted, in_f32};
use crate::error::{Fault, Faults};
use crate::options::Merge;
use crate::place::{Edits, Placement, place};
use crate::source::refuse_adapter;
use crate::spellings::SPELLINGS;
use crate::tied::{Outcome, Tie};
use crate::vocabulary;

impl Stage for Merge {
    fn apply(&self, model: &mut Model, context: &mut PlanContext) -> Result<()> {
        self.merge(model, context).map(drop)
    }
}

impl Merge {
    /// As [`Model::run`]. It also returns the names of the weights that have changed.
    pub fn run(&self, model: &mut Model, context: &mut PlanContext) -> Result<Vec<String>> {
        struct Watched<'a>(&'a Merge, RefCell<Vec<String>>);

        impl Stage for Watched<'_> {
            fn apply(&self, model: &mut Model, context: &mut PlanContext) -> Result<()> {
                self.1.replace(self.0.merge(model, context)?);
                Ok(())
            }
        }

        let watched = Watched(self, RefCell::default());
        model.run(&watched, context)?;
        Ok(watched.1.into_inner())
    }

    fn merge(&self, model: &mut Model, context: &mut PlanContext) -> Result<Vec<String>> {
        refuse_adapter(model, "merge")?;
        model.require_understood("merge into")?;
        let progress = context.progress.clone();
        let mut adapters = Vec::new();
        for lora in &self.lora {
            let read = Adapter::open(lora, Executor::new(&progress))
                .and_then(|adapter| Ok((changes::read(&adapter)?, adapter)));
            adapters.extend(context.keep(read));
        }
        context.check()?;

        let mut run = Run {
            base: Base::new(model, context.diagnostics.clone()),
            tie: Tie::of(model),
            has_parted_tie: false,
            has_several: adapters.len() > 1,
            context,
        };
        let mut last_path = Default::default();
        for (index, (changes, adapter)) in adapters.into_iter().enumerate() {
            let added = run.add(&adapter, changes, index + 1 == self.lora.len());
            run.context.keep(added);
            last_path = adapter.path;
        }
        run.context.check()?;
        let has_parted_tie = run.has_parted_tie;
        let changed = run.finish();

        for (name, tensor) in &changed {
            if let Some(Weight::Quantized(weight)) = model.weights.get(name) {
                context
                    .changed(&format!("decoded from {} to {}", weight.layout.name, tensor.spec.dtype), name);
            }
        }
        if let Some(size) = vocabulary::new_size(model, &changed).map_err(|problem| problem.at(&last_path))? {
            vocabulary::set_size(model, size);
            context.warn(format!(
                "the adapter has a vocabulary of {size} tokens, which the config now states; the tokenizer is still \
                 the source's, so replace it with the adapter's"
            ));
        }
        if has_parted_tie {
            vocabulary::set_stated(model, roles::TIE_KEY, false.into());
            if !model.config.values.is_empty() {
                model.config.values.insert(roles::TIE_KEY.into(), false.into());
            }
        }
        let names = changed.iter().map(|(name, _)| name.clone()).collect();
        model.replace(changed.into_iter().map(|(name, tensor)| (name, Weight::Plain(tensor))).collect());
        Ok(names)
    }
}

struct Run<'a> {
    base: Base<'a>,
    /// The model's tie, until an adapter parts it.
    tie: Option<Tie>,
    has_parted_tie: bool,
    /// Whether there are several adapters. Weights then stay in F32 between them, and are rounded once.
    has_several: bool,
    context: &'a mut PlanContext,
}

impl Run<'_> {
    fn add(&mut self, adapter: &Adapter, changes: Vec<Change>, is_last: bool) -> Result<()> {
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
        if let Some(tie) = &self.tie {
            let [head, embedding] = [&tie.head, &tie.embedding].map(|name| view.name_of(name));
            if let (Some(head), Some(embedding)) = (head, embedding) {
                let keeps_tying = adapter.settings.iter().any(|(_, settings)| settings.keeps_tying);
                let outcome = Tie::settle(&mut edits, head, embedding, keeps_tying)?;
                self.follow_tie(outcome);
            }
        }
        let sources = view.sources(edits.keys());
        let mut changed = BTreeMap::new();
        let mut described = BTreeSet::new();
        for (name, edits) in &edits {
            let sources = &sources[name.as_str()];
            let stored_name = view.stored_name(name);
            let edited = match view.values(&self.base, name) {
                _ if sources.iter().any(|source| taken.contains(source)) => Err(Fault::Twice),
                Ok(weight) => self.edit(weight, edits, sources, stored_name.is_some() && is_last)?,
                Err(fault) => Err(fault),
            };
            match edited {
                Ok(tensor) => drop(changed.insert(name.clone(), tensor)),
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
        let name = &sources[0];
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
            weight =
                edit.apply(&weight, &if index + 1 == list.len() { output.clone() } else { in_f32(&output) });
        }
        Ok(Ok(weight))
    }

    fn follow_tie(&mut self, outcome: Outcome) {
        let Some(Tie { head, embedding }) = &self.tie else { return };
        match outcome {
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
    fn finish(mut self) -> Vec<(String, Tensor)> {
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
        self.base.finish()
    }
}
