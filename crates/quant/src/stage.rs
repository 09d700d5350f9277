//! Replaces the chosen weights by their quantised parts.

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_engine::{Checkpoint, Error, Input, Notes, Result, Stage, Tensor, layout, names, roles, tier};

use crate::error::QuantError;
use crate::mxfp8::Mxfp8;
use crate::options::{Format, Quantize};
use crate::quanto::Quanto;
use crate::scheme::{Scheme, Weight};
use crate::select::{Choice, select};

impl Stage for Quantize {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        [("map", &mut self.map), ("tier", &mut self.tier)]
            .into_iter()
            .filter_map(|(key, input)| Some((key, input.as_mut()?)))
            .collect()
    }

    fn apply(&self, checkpoint: &mut Checkpoint, notes: &mut Notes) -> Result<()> {
        let scheme = self.scheme(notes)?;
        let choices = select(self, checkpoint, notes)?;
        let earlier_tier = tier::modules_of(checkpoint);
        let quantised: BTreeSet<String> =
            layout::recognise(&checkpoint.tensors).into_iter().map(|weight| weight.name).collect();

        let (mut done, mut unfit) = (BTreeSet::new(), BTreeMap::<String, Vec<String>>::new());
        for Choice { name, is_named } in choices {
            let outcome = if quantised.contains(&name) {
                Err("it is already quantised".into())
            } else {
                quantise(checkpoint, &name, scheme, notes)
            };
            let module = names::module_of_weight(&name).unwrap_or(&name).to_owned();
            match outcome {
                Ok(()) => {
                    notes.changed(&format!("quantised to {}", scheme.name()), &module);
                    done.insert(module);
                }
                Err(why) if is_named => unfit.entry(why).or_default().push(module),
                Err(why) => notes.left_alone(&why, name),
            }
        }
        for (why, modules) in unfit {
            notes.problem(QuantError::Unfit { modules: names::fold(modules), why });
        }
        notes.check()?;
        notes.mismatch(done.is_empty().then(|| "there is no weight to quantise".into()));

        checkpoint.is_requantised |= !done.is_empty();
        if *scheme.layout() == layout::MXFP8 && (self.tier.is_some() || earlier_tier.is_some()) {
            checkpoint.tier = Some(done.into_iter().chain(earlier_tier.into_iter().flatten()).collect());
        }
        Ok(())
    }
}

impl Quantize {
    fn scheme(&self, notes: &mut Notes) -> Result<&'static dyn Scheme> {
        if self.tier.is_some() && self.format.is_none() {
            notes.warn(
                "a tier only selects modules, and the format is still quanto; for MXFP8, add --format mxfp8",
            );
        }
        match (self.format.unwrap_or_default(), &self.map, &self.tier) {
            (_, Some(_), Some(_)) => Err(Error::rejected(QuantError::MapAndTier)),
            (Format::Quanto, ..) => Ok(&Quanto),
            (_, Some(_), _) => Err(Error::rejected(QuantError::MapNeedsQuanto)),
            (Format::Mxfp8, ..) => Ok(&Mxfp8),
        }
    }
}

/// Quantises the weight `name`, or says why not.
fn quantise(
    checkpoint: &mut Checkpoint,
    name: &str,
    scheme: &dyn Scheme,
    notes: &mut Notes,
) -> Result<(), String> {
    let stored = checkpoint.tensors.get(name);
    let tensor: &Tensor = stored
        .or_else(|| Some(roles::tied_embedding(checkpoint)?.1))
        .ok_or("the embedding that it shares is quantised")?;
    let float =
        tensor.spec.float().ok_or_else(|| format!("it is {}, not BF16, F16 or F32", tensor.spec.dtype))?;
    if let Some(why) =
        (tensor.spec.values() == 0).then_some("it is empty").or_else(|| scheme.objection(&tensor.spec.shape))
    {
        return Err(why.into());
    }
    let parts = scheme.encode(Weight {
        name: name.into(),
        tensor: tensor.clone(),
        float,
        remarks: notes.remarks.clone(),
    });
    let parts = scheme.layout().name_parts(name, parts).ok_or("its name does not end in .weight")?;
    if parts.iter().any(|(part, _)| part != name && checkpoint.tensors.contains_key(part)) {
        return Err("a tensor is already there under the name of one of its scales".into());
    }
    let is_tied =
        stored.is_none() || checkpoint.config.get(roles::TIE_KEY).is_some_and(|stated| stated == true);
    if is_tied && names::module_of_weight(name) == Some(roles::head_module()) {
        // Left true, the loader would discard the quantised head.
        checkpoint.config.values.insert(roles::TIE_KEY.into(), false.into());
        notes.warn(format!(
            "`{name}` no longer shares the embedding, so the config now has {} false",
            roles::TIE_KEY
        ));
    }
    checkpoint.tensors.remove(name);
    checkpoint.tensors.extend(parts);
    Ok(())
}
