//! The last step of a recipe whose output is a GGUF. A mix or a cast works on GGUF's names, so it follows the export.

use ckptforge_engine::{PlanContext, Result};
use ckptforge_gguf::Gguf;
use ckptforge_gguf::mix::{self, Choice, Mix};
use ckptforge_quant::{Cast, Quantize};

use super::error::GgufError;
use crate::recipe::Recipe;
use crate::step::Step;

#[allow(clippy::large_enum_variant, reason = "a recipe has one")]
pub(super) enum Ending {
    Mix(&'static Mix, Quantize),
    Cast(Cast),
    /// The tensors keep their types.
    Plain,
}

impl Ending {
    /// Takes the ending off `recipe`, and refuses what a GGUF cannot hold.
    pub fn take(recipe: &mut Recipe) -> Result<Ending> {
        let last = recipe.steps.last();
        let conflicts = [
            (recipe.settings.overlay, "--overlay"),
            (recipe.writes_ranks(), "--ranks"),
            (recipe.keeps_shards(), "--keep-shards"),
            (matches!(last, Some(Step::Compress(_))), "compress"),
            (matches!(last, Some(Step::Hybrid(_))), "hybrid"),
            (matches!(last, Some(Step::Cast(cast)) if cast.float().is_none()), "a cast to FP8"),
        ];
        if let Some((_, what)) = conflicts.into_iter().find(|(holds, _)| *holds) {
            return Err(GgufError::WithOutput(what).into());
        }
        let ending = match recipe.steps.last_mut() {
            Some(Step::Cast(cast)) => Ending::Cast(cast.clone()),
            Some(Step::Quantize(quantize)) => match quantize.resolve_mix()? {
                Some(name) => Ending::Mix(Mix::named(name).expect("both read one table"), quantize.clone()),
                None => return Ok(Ending::Plain),
            },
            _ => return Ok(Ending::Plain),
        };
        recipe.steps.pop();
        Ok(ending)
    }

    /// Returns the step to record.
    pub fn apply(self, gguf: &mut Gguf, context: &mut PlanContext) -> Result<Option<Step>> {
        match self {
            Ending::Mix(mix, quantize) => {
                let Quantize { include, exclude, importance, .. } = &quantize;
                mix.apply(gguf, Choice { include, exclude, importance: importance.as_ref() }, context)?;
                Ok(Some(Step::Quantize(quantize)))
            }
            Ending::Cast(cast) => {
                let choice = Choice { include: &cast.include, exclude: &cast.exclude, importance: None };
                mix::cast(gguf, cast.float(), choice, context)?;
                Ok(Some(Step::Cast(cast)))
            }
            Ending::Plain => mix::cast(gguf, None, Choice::default(), context).map(|()| None),
        }
    }
}
