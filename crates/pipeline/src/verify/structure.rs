//! What a checkpoint must say about itself.

use std::collections::BTreeMap;

use ckptforge_codec::Float;
use ckptforge_engine::layout::{self, Code, Quantised};
use ckptforge_engine::{
    Checkpoint, Error, Executor, Manifest, Origin, Result, RunDiagnostics, names, some_of,
};
use ckptforge_quant::Decoder;
use ckptforge_store::is_file;
use rayon::prelude::*;

use super::Verification;

/// A message about `names`, if there are any.
pub(super) fn about(message: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> Option<String> {
    let folded = names::fold(names);
    (!folded.is_empty()).then(|| format!("{message}: {}", some_of(&folded)))
}

/// Returns whether the checkpoint's values can be read at all.
pub(super) fn check(
    checkpoint: &Checkpoint,
    origin: &Origin,
    executor: Executor,
    verification: &mut Verification,
) -> Result<bool> {
    let weights = layout::recognise(&checkpoint.tensors);
    let problems = origin.index_faults.iter().cloned().chain(check_weights(checkpoint, &weights)).collect();
    verification
        .conclude("the headers and the index agree, and every quantised weight is whole".into(), problems);
    verification.warnings.extend(about("FP8 with no scale", layout::unscaled(&checkpoint.tensors, &weights)));
    if origin.folder.is_some() || !checkpoint.quanto_map.is_empty() {
        verification.conclude(
            "the config and maps tell the truth about the tensors".into(),
            layout::audit(checkpoint, &weights, origin.folder.is_some()),
        );
    }

    let (groups, faults) =
        (layout::df11_groups(&checkpoint.tensors).len(), ckptforge_df11::check_groups(checkpoint));
    let is_readable = faults.is_empty();
    if !is_readable {
        verification.blame::<()>(Err(Error::Several(faults)))?;
    } else if groups > 0 {
        verification.checks.push(format!("{groups} DF11 groups have sound tables and streams"));
    }
    match origin.manifest.as_ref().filter(|manifest| !manifest.crc32.is_empty()) {
        Some(manifest) => {
            let problems = check_manifest(checkpoint, origin, manifest, executor)?;
            verification
                .conclude(format!("{} tensors match their checksums", manifest.crc32.len()), problems);
        }
        None => verification
            .warnings
            .push("there are no checksums to check, so only --against can show damage to the data".into()),
    }
    Ok(is_readable)
}

fn check_weights(checkpoint: &Checkpoint, weights: &[Quantised]) -> Vec<String> {
    let (decoder, mut unreadable) = (
        Decoder::new(checkpoint, &[], BTreeMap::new(), RunDiagnostics::default()),
        BTreeMap::<String, Vec<&String>>::new(),
    );
    for weight in weights.iter().filter(|weight| weight.layout.code != Code::Opaque) {
        if let Err(why) = decoder.decode(weight, Float::F32) {
            unreadable.entry(why).or_default().push(&weight.name);
        }
    }
    let strays = about(
        "parts of quantised weights whose companions are missing or do not fit",
        layout::strays(&checkpoint.tensors, weights),
    );
    unreadable
        .into_iter()
        .filter_map(|(why, names)| about(&format!("a weight cannot be read, since {why}"), names))
        .chain(strays)
        .collect()
}

fn check_manifest(
    checkpoint: &Checkpoint,
    origin: &Origin,
    manifest: &Manifest,
    executor: Executor,
) -> Result<Vec<String>> {
    executor.progress.expect(checkpoint.bytes());
    let listed: Vec<_> = checkpoint
        .tensors
        .iter()
        .filter_map(|(name, tensor)| Some((name, tensor, manifest.crc32.get(name)?)))
        .collect();
    let differing = listed
        .par_iter()
        .map(|(name, tensor, recorded)| Ok((executor.checksum(tensor)? != **recorded).then_some(name)));
    let is_absent =
        |file: &&String| origin.folder.as_ref().is_some_and(|folder| !is_file(&folder.join(file)));
    let problems = [
        about(
            "tensors differ from their checksums",
            differing.collect::<Result<Vec<_>>>()?.into_iter().flatten(),
        ),
        about(
            "tensors in the manifest are missing",
            manifest.crc32.keys().filter(|name| !checkpoint.tensors.contains_key(*name)),
        ),
        about(
            "tensors are not in the manifest",
            checkpoint.tensors.keys().filter(|name| !manifest.crc32.contains_key(*name)),
        ),
        about("files in the manifest are missing", manifest.files.iter().filter(is_absent)),
    ];
    Ok(problems.into_iter().flatten().collect())
}

/// What is missing from `found`, what is too much, and what is not `alike`.
pub(super) fn compare_lists<T>(
    found: &BTreeMap<String, T>,
    wanted: &BTreeMap<String, T>,
    alike: impl Fn(&T, &T) -> bool,
) -> Vec<String> {
    let differing =
        found.iter().filter(|(name, found)| wanted.get(*name).is_some_and(|wanted| !alike(found, wanted)));
    let problems = [
        about(
            "tensors are missing (--against takes the direct source; for another tool's names, pass --map)",
            wanted.keys().filter(|name| !found.contains_key(*name)),
        ),
        about(
            "tensors come from nothing in the source",
            found.keys().filter(|name| !wanted.contains_key(*name)),
        ),
        about("tensors have another dtype or shape than the recipe gives", differing.map(|(name, _)| name)),
    ];
    problems.into_iter().flatten().collect()
}
