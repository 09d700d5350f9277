//! The steps of a merge, in their order.

use std::cell::RefCell;

use ckptforge_engine::{Error, Executor, PlanContext, Result};
use ckptforge_formats::{Model, Stage, config, roles};
use serde_json::Value;

use crate::adapter::Adapter;
use crate::options::Merge;
use crate::run::{Merged, Run};
use crate::source::refuse_adapter;
use crate::{changes, decoding, vocabulary};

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

        let mut run = Run::new(model, adapters.len(), context);
        for (index, (changes, adapter)) in adapters.into_iter().enumerate() {
            let added = run.add(&adapter, changes, index + 1 == self.lora.len());
            run.context.keep(added);
        }
        run.context.check()?;
        let Merged { weights: changed, has_parted_tie } = run.finish();

        if let Some(size) = vocabulary::new_size(model, &changed).map_err(Error::rejected)? {
            set_stated(model, vocabulary::KEY, size.into());
            context.warn(format!(
                "the adapter has a vocabulary of {size} tokens, which the config now states; the tokenizer is still \
                 the source's, so replace it with the adapter's"
            ));
        }
        if has_parted_tie {
            set_stated(model, roles::TIE_KEY, false.into());
            if !model.config.values.is_empty() {
                model.config.values.insert(roles::TIE_KEY.into(), false.into());
            }
        }
        decoding::replace(model, changed, context)
    }
}

/// Changes `key` wherever the config states it: at the top, or for the text model of a multimodal one.
fn set_stated(model: &mut Model, key: &str, value: Value) {
    let text_part = config::text_part(&model.config).cloned();
    for (own_key, stated) in &mut model.config.values {
        if own_key == key {
            *stated = value.clone();
        } else if Some(&*stated) == text_part.as_ref()
            && let Some(stated) = stated.get_mut(key)
        {
            *stated = value.clone();
        }
    }
}
