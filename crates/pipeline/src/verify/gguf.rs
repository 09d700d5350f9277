//! Checks a GGUF against itself, and against what its source gives under GGUF's names.

use std::collections::BTreeMap;
use std::path::Path;

use ckptforge_engine::{Error, Executor, Origin, PlanContext, Result};
use ckptforge_formats::Lossy;
use ckptforge_gguf::{Entry, Gguf, Opened, STALE_RECORD};
use ckptforge_merge::Merge;
use rayon::prelude::*;

use super::adapters::Adapters;
use super::against::conclude;
use super::checks::{Checks, Device};
use super::data::{Checksums, DataChecks, Groups};
use super::findings::{Verification, about, about_absent};
use super::gguf_values::Comparison;
use super::importance::Given;
use crate::gguf::{GgufError, Source, totals, unencoded};
use crate::recipe::Recipe;
use crate::report::NotChecked;
use crate::step::Step;

pub(super) fn check(
    opened: Opened,
    checks: &Checks,
    adapters: Adapters,
    executor: Executor,
) -> Result<Verification> {
    if checks.base.is_some() || checks.map.is_some() || checks.device == Device::Cuda {
        return Err(Error::rejected(GgufError::WithSource("--base, --map or --device cuda")));
    }
    let mut verification = Verification { input: totals(&opened.gguf), ..Verification::default() };
    for entry in opened.gguf.tensors.values() {
        verification.formats.entry(entry.kind.to_string()).or_default().add(&entry.data.spec);
    }
    verification
        .conclude("the headers are sound, and every tensor is whole".into(), token_problems(&opened.gguf));
    let checksums = check_record(&opened, &mut verification);
    let data = DataChecks::new(Groups::default(), checksums, &verification);
    if let Some(source) = &checks.against {
        compare(&opened, source, checks, adapters, executor, &mut verification)?;
    }
    data.finish(executor, &mut verification)?;
    Ok(verification)
}

/// llama.cpp refuses a file whose lists of tokens differ in length from each other or from the embedding.
fn token_problems(gguf: &Gguf) -> Vec<String> {
    let length = |name: &str| Some(gguf.keys.get(&format!("tokenizer.ggml.{name}"))?.as_array()?.len());
    let Some(tokens) = length("tokens") else { return Vec::new() };
    let rows = gguf.tensors.get("token_embd.weight").and_then(|entry| entry.shape().first().copied());
    let counts = [
        ("token types", length("token_type")),
        ("scores", length("scores")),
        ("rows of the embedding", rows),
    ];
    let differing =
        counts.into_iter().filter_map(|(what, count)| Some((what, count.filter(|count| *count != tokens)?)));
    differing.map(|(what, count)| format!("there are {tokens} tokens, and {count} {what}")).collect()
}

fn check_record(opened: &Opened, verification: &mut Verification) -> Option<Checksums> {
    let Some(manifest) = &opened.origin.manifest else {
        let why = if opened.has_stale_record { STALE_RECORD } else { "no manifest lists them" };
        verification.lack_checksums(why);
        return None;
    };
    let changed = about(
        "the keys, names or shapes have changed since ckptforge wrote them, in",
        &opened.changed_headers,
    );
    verification.conclude("the keys match their checksum".into(), Vec::from_iter(changed));
    let tensors =
        opened.gguf.tensors.iter().map(|(name, entry)| (name.clone(), entry.data.clone())).collect();
    Some(Checksums::start(&[tensors], manifest))
}

fn compare(
    opened: &Opened,
    source: &Path,
    checks: &Checks,
    adapters: Adapters,
    executor: Executor,
    verification: &mut Verification,
) -> Result<()> {
    let found = &opened.gguf;
    let Some(recipe) = recipe_of(&opened.origin, checks, adapters, executor, verification)? else {
        return Ok(());
    };
    let has_importance = opened.origin.manifest.as_ref().is_some_and(|manifest| {
        manifest.recipe["stage"]
            .as_array()
            .and_then(|stages| stages.last())
            .is_some_and(|last| !last["importance"].is_null())
    });
    let (source, mut origin) = Source::open(source, &recipe)?;
    let has_record = opened.origin.manifest.is_some();
    let expected = unencoded(recipe, source, &mut origin);
    // If its own recipe does not fit this source, the output was not made from it.
    let Some(expected) = (if has_record { verification.blame(expected)? } else { Some(expected?) }) else {
        return Ok(());
    };
    compare_keys(found, &expected, has_record, verification);

    // An NVFP4 weight that was plain has a scale beside it, which belongs to its values.
    let mut found = found.clone();
    let mut global_scales = BTreeMap::new();
    for (name, _) in expected.tensors.iter().filter(|(_, original)| !original.is_in_blocks()) {
        let scales = found.take_global_scales(name, &mut PlanContext::default());
        global_scales.extend(verification.blame(scales)?.flatten().map(|scales| (name, scales)));
    }
    let missing = expected.tensors.keys().filter(|name| !found.tensors.contains_key(*name));
    let extra = found.tensors.keys().filter(|name| !expected.tensors.contains_key(*name));
    let problems = [
        about_absent("tensors are missing", missing, found.tensors.keys()),
        about("tensors come from nothing in the source", extra),
    ];
    let pairs =
        found.tensors.iter().filter_map(|(name, entry)| Some((name, entry, expected.tensors.get(name)?)));
    let pairs: Vec<(&String, &Entry, &Entry)> = pairs.collect();
    executor.progress.expect(pairs.iter().map(|(_, _, original)| original.data.spec.bytes()).sum());
    let has_importance = has_importance || found.keys.contains_key("quantize.imatrix.entries_count");
    let comparison = Comparison { global_scales, has_importance, max_error: checks.max_error, executor };
    let verdicts = pairs
        .into_par_iter()
        .with_max_len(4)
        .map(|(name, found, original)| Ok((name, comparison.judge(name, found, original)?)));
    let verdicts = verdicts.collect::<Result<Vec<_>>>()?;
    conclude(
        verdicts,
        problems.into_iter().flatten().collect(),
        &Lossy::default(),
        "the source's",
        verification,
    );
    Ok(())
}

/// The recorded recipe with its adapters and imatrices, or for another tool's file one that only merges the user's
/// adapters. `None` if it cannot be run again, and then `verification` has the reason.
fn recipe_of(
    origin: &Origin,
    checks: &Checks,
    adapters: Adapters,
    executor: Executor,
    verification: &mut Verification,
) -> Result<Option<Recipe>> {
    let Some(manifest) = &origin.manifest else {
        let merge = (!checks.lora.is_empty()).then(|| Step::Merge(Merge { lora: adapters.0 }));
        if !checks.importance.is_empty() {
            verification.not_checked.push(NotChecked::new("the imatrix", "no recipe is recorded"));
        }
        return Ok(Some(Recipe { steps: Vec::from_iter(merge), ..Recipe::default() }));
    };
    let Some(mut recipe) =
        verification.blame(Recipe::from_record(&manifest.recipe, &mut PlanContext::default()))?
    else {
        return Ok(None);
    };
    if !adapters.supply(&mut recipe, executor, verification)? {
        return Ok(None);
    }
    let is_lossy = |step: &Step| matches!(step, Step::Quantize(_) | Step::Cast(_) | Step::Hybrid(_));
    let replayed = recipe.steps.len() - usize::from(recipe.steps.last().is_some_and(is_lossy));
    if recipe.steps[..replayed].iter().any(is_lossy) {
        let why = "they run again, and the file is compared with their result";
        verification.not_checked.push(NotChecked::new("what the lossy stages before the last one cost", why));
    }
    Given::read(&checks.importance, executor)?.supply(&mut recipe, replayed, verification)?;
    Ok(Some(recipe))
}

/// Converters differ in which keys they write, and llama.cpp has defaults for most. So only a file that `is_ours` must
/// have them all.
fn compare_keys(found: &Gguf, expected: &Gguf, is_ours: bool, verification: &mut Verification) {
    let (compared, absent): (Vec<_>, Vec<_>) =
        expected.decisive_keys().partition(|(name, _)| is_ours || found.keys.contains_key(*name));
    verification.skip("some keys", "the file lacks them", absent.into_iter().map(|(name, _)| name));
    let others =
        found.decisive_keys().map(|(name, _)| name).filter(|name| !expected.keys.contains_key(*name));
    verification.skip("some keys", "the source gives no value for them", others);
    let differing = compared.iter().filter(|(name, value)| found.keys.get(*name) != Some(value));
    let problem = about("keys differ from what the source gives", differing.map(|(name, _)| name));
    verification.conclude(
        format!("{} keys equal those that the source gives", compared.len()),
        Vec::from_iter(problem),
    );
}
