//! `--against`: pairs each weight of the output with its original, and sums up how they compare.

use std::collections::BTreeMap;

use ckptforge_engine::{
    Checkpoint, Executor, Input, Origin, PlanContext, Result, release_freed_memory, some_of,
};
use ckptforge_formats::shapes::Shapes;
use ckptforge_formats::{Lossy, Model, Weight, df11};
use ckptforge_rename::Rename;

use super::adapters::Adapters;
use super::checks::Checks;
use super::data::Groups;
use super::device::Cuda;
use super::findings::{Measured, Verification, about, about_absent};
use super::importance::{Given, describe_weighted};
use super::replay::{Expected, Selection};
use super::values::{Comparison, Verdict, Verdicts, Weighting};
use crate::recipe::Recipe;
use crate::sides::{Side, decompress_and_lift, take_apart_opaque};
use crate::stages;
use crate::step::Step;

type Opened = (Checkpoint, Origin);

pub(super) struct Against<'a> {
    pub checks: &'a Checks,
    pub importance: Given,
    pub adapters: Adapters,
    pub groups: &'a Groups,
    pub cuda: Option<&'a Cuda>,
    pub executor: Executor<'a>,
}

impl Against<'_> {
    /// The `output` is lifted, with its DF11 groups still packed.
    pub fn compare(
        &self,
        output: (Model, Origin),
        source: Opened,
        verification: &mut Verification,
    ) -> Result<()> {
        let manifest = output.1.manifest.as_ref().filter(|_| self.checks.map.is_none());
        let Some(record) =
            manifest.map(|manifest| manifest.recipe.clone()).filter(|recipe| recipe["stage"].is_array())
        else {
            return self.without_recipe(output, source, verification);
        };
        // If the recipe does not fit this source, the output was not made from it.
        let Some(mut recipe) =
            verification.blame(Recipe::from_record(&record, &mut PlanContext::default()))?
        else {
            return Ok(());
        };
        if !self.adapters.supply(&mut recipe, self.executor, verification)? {
            return Ok(());
        }
        let decodes = |step: &Step| matches!(step, Step::Dequantize(_) | Step::Hybrid(_) | Step::Merge(_));
        let replayed = recipe.steps.iter().rposition(decodes).unwrap_or(0);
        let has_importance = self.importance.supply(&mut recipe, replayed, verification)?;
        let compared = self
            .unpack(output, || Ok(Shapes::new()))
            .and_then(|output| self.by_recipe(recipe, has_importance, output, source, verification));
        verification.blame(compared).map(drop)
    }

    /// The output with the members of its DF11 groups as weights. `shapes` gives those of another tool's members.
    fn unpack(
        &self,
        (model, origin): (Model, Origin),
        shapes: impl FnOnce() -> Result<Shapes>,
    ) -> Result<Model> {
        let packed = &self.groups.checkpoint;
        if packed.tensors.is_empty() {
            return Ok(model);
        }
        drop(model);
        decompress_and_lift(packed.clone(), &origin, shapes)
    }

    fn without_recipe(
        &self,
        output: (Model, Origin),
        source: Opened,
        verification: &mut Verification,
    ) -> Result<()> {
        let mut source = decompress_and_lift(source.0, &source.1, || Ok(output.0.shapes()))?;
        let Some(mut output) = verification.blame(self.unpack(output, || Ok(source.shapes())))? else {
            return Ok(());
        };
        if let Some(map) = &self.checks.map {
            let mut context = PlanContext::default();
            let rename = Rename::towards(Input::named(map), &output, &mut context)?;
            verification.warnings.append(&mut context.warnings);
            source.run(&rename, &mut context)?;
        }
        let lossy = Lossy::of(&source);
        let merged = self.adapters.merge_into(&mut source, verification)?;
        let mut expected = Expected { merged_elsewhere: merged, ..Expected::without_recipe(source, &output) };
        let problems = pair_up(&mut output, &mut expected, verification);
        let statistics = self.importance.fit(&expected.original, verification)?;
        let weighting = Weighting { chose_scales: !statistics.is_empty(), statistics };
        let verdicts = self.judge(&output, &expected, &weighting, output.weights.keys())?;
        conclude(verdicts, problems, &lossy, self.reference(), verification);
        Ok(())
    }

    fn by_recipe(
        &self,
        mut recipe: Recipe,
        has_importance: bool,
        mut output: Model,
        (source, origin): Opened,
        verification: &mut Verification,
    ) -> Result<()> {
        if df11::groups(&source.tensors).is_empty() {
            // After a round trip, the source to compare with is the model that was compressed.
            recipe.steps.retain(|step| !matches!(step, Step::Decompress(_)));
        }
        let source = stages::open(&mut recipe, source, &origin, &mut PlanContext::default())?;
        drop(origin);
        let lossy = Lossy::of(&source);
        let has_quantize =
            recipe.steps.iter().any(|step| matches!(step, Step::Quantize(_) | Step::Hybrid(_)));
        let spare = (has_quantize && recipe.steps.len() > 1).then(|| source.clone());
        let mut expected = Expected::by_recipe(&recipe, source, Selection::Default, &output)?;
        let problems = pair_up(&mut output, &mut expected, verification);
        expected.planned = None;
        release_freed_memory();
        let statistics = self.importance.fit(&expected.original, verification)?;
        let weighting = Weighting { chose_scales: has_importance, statistics };
        let mut verdicts = self.judge(&output, &expected, &weighting, output.weights.keys())?;

        // A weight that fails may have had another history than today's defaults give it. Or a cast
        // before its quantisation lost more than a format's budget allows, as a cast may.
        for selection in [Selection::Nothing, Selection::Everything] {
            let failed: Vec<&String> =
                verdicts.iter().filter(|(_, verdict)| !verdict.is_ok()).map(|(name, _)| *name).collect();
            let Some(source) = spare.as_ref().filter(|_| !failed.is_empty()) else { break };
            let Ok(mut other) = Expected::by_recipe(&recipe, source.clone(), selection, &output) else {
                continue;
            };
            for name in failed.iter().filter(|name| output.weights[**name].quantized().is_some()) {
                if let Some(cast) = other.planned.as_ref().and_then(|planned| planned.tensor(name)) {
                    other.original.weights.insert(name.to_string(), Weight::Plain(cast.clone()));
                }
            }
            for (name, verdict) in self.judge(&output, &other, &weighting, failed.into_iter())? {
                let place = verdicts.binary_search_by_key(&name, |(name, _)| name);
                if let Some(place) = place.ok().filter(|_| verdict.is_ok()) {
                    verdicts[place].1 = verdict;
                }
            }
        }
        drop((expected, spare));
        conclude(verdicts, problems, &lossy, self.reference(), verification);
        Ok(())
    }

    /// What the output's tensors are compared with, in the words of the summary.
    fn reference(&self) -> &'static str {
        if self.checks.lora.is_empty() { "the source's" } else { "the merged source's" }
    }

    /// Judges those of `names` that have an original.
    fn judge<'a>(
        &self,
        output: &Model,
        expected: &Expected,
        weighting: &Weighting,
        names: impl Iterator<Item = &'a String>,
    ) -> Result<Verdicts<'a>> {
        let comparison = Comparison {
            found: Side::new(output, &expected.original)?,
            original: Side::new(&expected.original, output)?,
            casts: &expected.casts,
            keeps_numbers: expected.keeps_numbers,
            merged_elsewhere: &expected.merged_elsewhere,
            weighting,
            max_error: self.checks.max_error,
            groups: self.groups,
            cuda: self.cuda,
            executor: self.executor,
        };
        comparison.judge_all(names.filter(|name| expected.original.weights.contains_key(*name)).collect())
    }
}

/// Makes the two sides comparable name by name, and returns what one has and the other lacks.
fn pair_up(output: &mut Model, expected: &mut Expected, verification: &mut Verification) -> Vec<String> {
    let Expected { original, planned, may_quantize, .. } = expected;
    let is_opaque = |weight: &Weight| matches!(weight, Weight::Opaque(_));

    // A weight that was plain, and is now in a form that nothing decodes, cannot be compared. That is no
    // fault only if the recorded recipe made it so.
    let is_intended = |name: &String| {
        planned.as_ref().is_none_or(|planned| planned.weights.get(name).is_some_and(is_opaque))
    };
    let unreadable = output.weights.extract_if(.., |name, weight| {
        is_opaque(weight)
            && original.tensor(name).is_some_and(|tensor| tensor.spec.float().is_some())
            && is_intended(name)
    });
    let unreadable: Vec<String> = unreadable.map(|(name, _)| name).collect();
    for name in &unreadable {
        original.weights.remove(name);
    }
    let why = "ckptforge does not decode their format";
    if planned.is_some() {
        verification.skip("the values of some weights", why, unreadable);
    } else {
        verification.problems.extend(about(&format!("tensors cannot be compared, since {why}"), unreadable));
    }
    take_apart_opaque(output, original);

    // Auxiliary tensors come and go with a quantisation.
    let is_auxiliary = |weight: &Weight| matches!(weight, Weight::Auxiliary(_));
    let is_kept = |name: &String| {
        !*may_quantize && planned.as_ref().is_some_and(|planned| planned.weights.contains_key(name))
    };
    let missing = original.weights.iter().filter(|(name, weight)| {
        !output.weights.contains_key(*name) && (!is_auxiliary(weight) || is_kept(name))
    });
    let extra = output
        .weights
        .iter()
        .filter(|(name, weight)| !original.weights.contains_key(*name) && !is_auxiliary(weight));
    let is_unplanned = |(name, weight): &(&String, &Weight)| match (
        weight,
        planned.as_ref().and_then(|planned| planned.tensor(name)),
    ) {
        (Weight::Plain(found), Some(wanted)) => found.spec != wanted.spec,
        (Weight::Quantized(_), Some(_)) => !*may_quantize,
        _ => false,
    };
    let unplanned = output.weights.iter().filter(is_unplanned);
    let problems = [
        about_absent(
            "tensors are missing (--against takes the direct source; for another tool's names, pass --map)",
            missing.map(|(name, _)| name),
            output.weights.keys(),
        ),
        about("tensors come from nothing in the source", extra.map(|(name, _)| name)),
        about("tensors have another dtype or shape than the recipe gives", unplanned.map(|(name, _)| name)),
    ];
    problems.into_iter().flatten().collect()
}

pub(super) fn conclude(
    verdicts: Verdicts,
    mut problems: Vec<String>,
    source: &Lossy,
    reference: &str,
    verification: &mut Verification,
) {
    let mut same = 0;
    let mut wrong: BTreeMap<String, Vec<&String>> = BTreeMap::new();
    let measured = verdicts.into_iter().filter_map(|(name, verdict)| {
        match verdict {
            Verdict::Same => same += 1,
            Verdict::Wrong(why) => wrong.entry(why).or_default().push(name),
            Verdict::Lossy(measured) => return Some(measured),
        }
        None
    });
    let mut lossy: Vec<Measured> = measured.collect();
    problems.extend(wrong.into_iter().filter_map(|(why, names)| about(&why, names)));
    verification
        .conclude(format!("{same} tensors equal {reference} bit for bit, and none is missing"), problems);

    lossy.sort_unstable_by(|a, b| {
        a.ok.cmp(&b.ok).then(b.relative_rms.total_cmp(&a.relative_rms)).then_with(|| a.name.cmp(&b.name))
    });
    let mut by_format: BTreeMap<(&str, &str), Vec<&Measured>> = BTreeMap::new();
    for measured in &lossy {
        by_format.entry((&measured.format, measured.budget)).or_default().push(measured);
    }
    for tensors in by_format.into_values() {
        conclude_lossy(&tensors, verification);
    }
    let secondhand = lossy.iter().map(|measured| &measured.name).filter(|name| source.includes(name));
    verification.skip(Lossy::UNKNOWN, Lossy::WHY, secondhand);
    verification.lossy = lossy;
}

/// `tensors` have one format and budget, and the worst comes first.
fn conclude_lossy(tensors: &[&Measured], verification: &mut Verification) {
    let Measured { format, budget, limit, relative_rms: worst, .. } = tensors[0];
    let describe = |measured: &&Measured| {
        format!(
            "{} (relative RMS {:.4}, {} stray values)",
            measured.name, measured.relative_rms, measured.strays
        )
    };
    let failed: Vec<String> = tensors.iter().filter(|measured| !measured.ok).map(describe).collect();
    if !failed.is_empty() {
        verification.problems.push(format!(
            "{format} tensors are beyond the {budget} budget of {limit:.4}: {}",
            some_of(&failed)
        ));
        return;
    }
    let weighted = describe_weighted(tensors);
    let saturated: u64 = tensors.iter().map(|measured| measured.saturated).sum();
    let values: u64 = tensors.iter().map(|measured| measured.values).sum();
    let share = 100.0 * saturated as f64 / values.max(1) as f64;
    let noun = if tensors.len() == 1 { "tensor is" } else { "tensors are" };
    let largest = tensors.iter().map(|measured| measured.largest_error).fold(0.0, f32::max);
    verification.checks.push(format!(
        "{} {format} {noun} within the {budget} budget: relative RMS at most {worst:.4} (limit {limit:.4}){weighted}, largest error {largest:.3e}, {share:.2}% of values saturated",
        tensors.len()
    ));
}
