//! Checks a checkpoint against itself: its weights, its declarations and its checksums.

use std::collections::BTreeMap;

use ckptforge_codec::Float;
use ckptforge_engine::{
    Checkpoint, Checksum, Config, Executor, Manifest, Origin, Result, RunDiagnostics, Tensor,
};
use ckptforge_formats::decode::Decoder;
use ckptforge_formats::{Element, Model, Unknown, lift};
use ckptforge_store::{Boundary, is_file, release_freed_memory};
use rayon::prelude::*;

use super::data::{Checksums, DataChecks, Groups};
use super::declarations;
use super::findings::{Verification, about};
use crate::report::NotChecked;

/// Returns the checkpoint lifted, and the checks of its data, which the caller must finish.
pub(super) fn check(
    checkpoint: Checkpoint,
    origin: &Origin,
    executor: Executor,
    verification: &mut Verification,
) -> Result<(Model, DataChecks)> {
    // Lifting uses the checkpoint up. So the checks that need it run first, though they are reported later.
    let mut of_declarations = Verification::default();
    declarations::check(&checkpoint, origin, &mut of_declarations)?;
    let mut of_files = Verification::default();
    let checksums = check_record(&checkpoint, origin, executor, &mut of_files)?;
    let groups = Groups::of(&checkpoint);
    release_freed_memory();
    let model = lift(checkpoint, origin)?;

    let mut problems = origin.index_faults.clone();
    problems.extend(check_weights(&model, verification)?);
    let claim = if verification.not_checked.is_empty() {
        "the headers and the index agree, and every quantised weight is whole"
    } else {
        "the headers and the index agree"
    };
    verification.conclude(claim.into(), problems);
    verification.warnings.extend(about("FP8 with no scale", model.unscaled()));
    verification.append(of_declarations);
    let data = DataChecks::new(groups, checksums, verification);
    verification.append(of_files);
    Ok((model, data))
}

/// Checks the files against the manifest, and starts on the tensors' checksums, if it has any.
fn check_record(
    checkpoint: &Checkpoint,
    origin: &Origin,
    executor: Executor,
    verification: &mut Verification,
) -> Result<Option<Checksums>> {
    let manifest = origin.manifest.as_ref().filter(|manifest| !manifest.crc32.is_empty());
    let files =
        if origin.ranks.is_empty() { std::slice::from_ref(&checkpoint.tensors) } else { &origin.ranks };
    let checksums = manifest.map(|manifest| Checksums::start(files, manifest));
    match manifest {
        Some(manifest) => check_files(checkpoint, origin, manifest, verification)?,
        None => {
            check_copies(checkpoint, origin, executor, verification)?;
            verification.lack_checksums("no manifest lists them");
            verification.skip(
                "side files' checksums",
                "no manifest lists them",
                checkpoint.side_files.keys(),
            );
        }
    }
    Ok(checksums)
}

/// Reads each tensor that the ranks hold whole, which compares their copies of it.
fn check_copies(
    checkpoint: &Checkpoint,
    origin: &Origin,
    executor: Executor,
    verification: &mut Verification,
) -> Result<()> {
    let [first, second, ..] = &origin.ranks[..] else { return Ok(()) };
    let is_copied = |(name, tensor): &(&String, &Tensor)| {
        second.contains_key(*name)
            && first.get(*name).is_some_and(|copy| copy.spec.bytes() == tensor.spec.bytes())
    };
    let copied: Vec<_> = checkpoint.tensors.iter().filter(is_copied).collect();
    executor.progress.expect(copied.iter().map(|(_, tensor)| tensor.spec.bytes()).sum());
    let read = copied.par_iter().try_for_each(|(_, tensor)| executor.checksum(tensor).map(drop));
    if verification.blame(read)?.is_some() {
        verification.checks.push(format!("the ranks' copies of {} tensors are equal", copied.len()));
    }
    Ok(())
}

/// Returns the problems with the quantised weights, and lists those that could not be checked.
fn check_weights(model: &Model, verification: &mut Verification) -> Result<Vec<String>> {
    let decoder = Decoder::new(model, BTreeMap::new(), RunDiagnostics::default());
    let mut unreadable: BTreeMap<String, Vec<&String>> = BTreeMap::new();
    for (name, weight) in
        model.quantized().filter(|(_, weight)| !matches!(weight.scheme.element, Element::Unsigned { .. }))
    {
        if let Err(why) = decoder.decode(name, weight, Float::F32) {
            unreadable.entry(why.to_string()).or_default().push(name);
        }
    }
    let mut problems: Vec<String> = unreadable
        .into_iter()
        .filter_map(|(why, names)| about(&format!("a weight cannot be read, since {why}"), names))
        .collect();

    // Under a method or setting that ckptforge does not know, tensors may fit each other in ways that it cannot see.
    let is_unknown = |unknown: &Unknown| !matches!(unknown, Unknown::Contradiction { .. });
    let may_be_foreign = model.unknown_declarations().iter().any(is_unknown);
    let mut incomplete: Vec<String> = model.bare_codes().into_iter().cloned().collect();
    for unknown in model.unknown_markers()?.into_iter().chain(model.unknown_weights()).filter(is_unknown) {
        match unknown {
            Unknown::Incomplete(names) => incomplete.extend(names),
            unknown => {
                verification.not_checked.push(NotChecked::new("whether some weights are whole", unknown))
            }
        }
    }
    if may_be_foreign {
        verification.skip(
            "whether these tensors are whole weights",
            "the config is not understood",
            incomplete,
        );
    } else {
        problems.extend(about(
            "parts of quantised weights whose companions are missing or do not fit",
            incomplete,
        ));
    }
    Ok(problems)
}

/// Checks that the folder has the manifest's files, and that those without tensors are unchanged.
fn check_files(
    checkpoint: &Checkpoint,
    origin: &Origin,
    manifest: &Manifest,
    verification: &mut Verification,
) -> Result<()> {
    let Some(folder) = &origin.folder else { return Ok(()) };
    let missing = manifest.files.iter().filter(|name| !is_file(&folder.join(name)));
    let mut problems = Vec::from_iter(about("files in the manifest are missing", missing));
    let mut differing = Vec::new();
    for (name, recorded) in manifest
        .file_crc32
        .iter()
        .filter(|(name, _)| manifest.files.contains(*name) && is_file(&folder.join(name)))
    {
        if Checksum::of_file(&Boundary::file_in(folder, name)?)? != *recorded {
            differing.push(name);
        }
    }
    problems.extend(about("files differ from their checksums", differing));
    if manifest.file_crc32.is_empty() {
        verification.problems.extend(problems);
    } else {
        verification.conclude("the config and side files match their checksums".into(), problems);
    }

    let config = manifest.files.get(Config::FILE);
    let in_folder = checkpoint.side_files.keys().filter(|name| is_file(&folder.join(name)));
    let unlisted =
        config.into_iter().chain(in_folder).filter(|name| !manifest.file_crc32.contains_key(*name));
    verification.skip("side files' checksums", "the manifest has none for them", unlisted);
    Ok(())
}
