//! Checks a pipeline: each converted component as a checkpoint, and the copied files by their checksums.

use std::collections::BTreeMap;
use std::path::Path;

use ckptforge_engine::{Checkpoint, Checksum, Error, Executor, Manifest, Progress, Result};
use ckptforge_formats::diffusion::is_denoiser;
use ckptforge_merge::Lora;
use ckptforge_store::{Boundary, PipelineFolder, is_file};
use serde_json::{Value, json};

use super::adapters::Adapters;
use super::checks::Checks;
use super::findings::{Verification, about};
use crate::components::{ComponentError, in_component};
use crate::report::Totals;

/// `verify_one` checks one checkpoint.
pub(super) fn check(
    pipeline: &PipelineFolder,
    checks: &Checks,
    verify_one: impl Fn(&Path, &Checks, Adapters) -> Result<Verification>,
) -> Result<Verification> {
    if checks.base.is_some() {
        return Err(Error::rejected(ComponentError::NotForPipeline("--base")));
    }
    let open =
        |path| PipelineFolder::open(path)?.ok_or_else(|| Error::rejected(ComponentError::AgainstOneModel));
    let source = checks.against.as_deref().map(open).transpose()?;
    let mut whole = Verification { warnings: pipeline.warnings.clone(), ..Verification::default() };
    let Some(manifest) = whole.blame(Manifest::find_in(&pipeline.folder))? else { return Ok(whole) };

    // An adapter keeps its checksum once it has been read, and so do its clones.
    let loras: BTreeMap<_, _> = checks.lora.iter().zip(Adapters::parse(&checks.lora)?.0).collect();
    let takers = loras.iter().map(|(argument, lora)| Ok((*argument, recorded_by(pipeline, lora)?)));
    let takers: BTreeMap<_, _> = takers.collect::<Result<_>>()?;
    let mut carried = Vec::new();
    for name in &pipeline.components {
        let path = pipeline.path_of(name);
        if let Some(files) = manifest.as_ref().and_then(|manifest| carried_files(manifest, name)) {
            if let Ok((checkpoint, origin)) = Checkpoint::open_unmerged(&path) {
                whole.input.extend(Totals::as_stored(&checkpoint, &origin));
            }
            carried.extend(files);
            continue;
        }
        let against = source.as_ref().filter(|source| source.components.contains(name));
        let mut own = Checks { against: against.map(|source| source.path_of(name)), ..checks.clone() };
        if !is_taken_by(name, pipeline, |stage| stage["kind"] == "merge") {
            own.lora.clear();
        }
        // An adapter that no component records stays, so that it is reported.
        own.lora.retain(|argument| takers[argument].is_empty() || takers[argument].contains(&name));
        if !is_taken_by(name, pipeline, |stage| stage.get("importance").is_some()) {
            own.importance.clear();
        }
        let adapters = Adapters(own.lora.iter().map(|argument| loras[argument].clone()).collect());
        whole.take_in(name, verify_one(&path, &own, adapters).map_err(|error| in_component(name, error))?);
    }
    match &manifest {
        Some(manifest) => check_files(&pipeline.folder, manifest, &mut whole)?,
        None => whole.skip("the pipeline's own files", "no manifest lists them", [PipelineFolder::INDEX]),
    }
    if let Some(source) = &source {
        compare(pipeline, source, &carried, &mut whole)?;
    }
    whole.lossy.sort_by(|a, b| a.ok.cmp(&b.ok).then(b.relative_rms.total_cmp(&a.relative_rms)));
    Ok(whole)
}

/// Whether a file that the user gave, such as an adapter, is for the component `name`. It is for those whose recipes have
/// a stage that `takes` one, or else for the denoisers.
fn is_taken_by(name: &str, pipeline: &PipelineFolder, takes: fn(&Value) -> bool) -> bool {
    let has_stage = |name: &str| stages_of(name, pipeline).iter().any(takes);
    has_stage(name) || (is_denoiser(name) && !pipeline.components.iter().any(|other| has_stage(other)))
}

/// The components into which `lora` was merged.
fn recorded_by<'a>(pipeline: &'a PipelineFolder, lora: &Lora) -> Result<Vec<&'a String>> {
    let crc32 = json!(lora.record(Executor::new(&Progress::default()))?.crc32);
    let has_it =
        |stage: &Value| stage["lora"].as_array().into_iter().flatten().any(|own| own["crc32"] == crc32);
    Ok(pipeline.components.iter().filter(|name| stages_of(name, pipeline).iter().any(has_it)).collect())
}

/// The stages that the manifest of the component `name` records.
fn stages_of(name: &str, pipeline: &PipelineFolder) -> Vec<Value> {
    let manifest = Manifest::find_in(&pipeline.path_of(name)).ok().flatten();
    manifest.and_then(|manifest| manifest.recipe["stage"].as_array().cloned()).unwrap_or_default()
}

/// The files of the component `name` with their checksums, if it was copied whole. The weights files of a converted
/// one have none here, since its own manifest has their tensors'.
fn carried_files<'a>(manifest: &'a Manifest, name: &str) -> Option<Vec<(&'a String, Checksum)>> {
    let prefix = format!("{name}/");
    let files = manifest.files.iter().filter(|file| file.starts_with(&prefix));
    let files: Option<Vec<_>> = files.map(|file| Some((file, *manifest.file_crc32.get(file)?))).collect();
    files.filter(|files| !files.is_empty())
}

fn check_files(folder: &Path, manifest: &Manifest, verification: &mut Verification) -> Result<()> {
    let mut missing = Vec::new();
    let mut differing = Vec::new();
    for name in &manifest.files {
        if !is_file(&folder.join(name)) {
            missing.push(name);
        } else if let Some(recorded) = manifest.file_crc32.get(name)
            && Checksum::of_file(&Boundary::file_in(folder, name)?)? != *recorded
        {
            differing.push(name);
        }
    }
    let problems = [
        about("files in the manifest are missing", missing),
        about("files differ from their checksums", differing),
    ];
    let claim = format!("{} files of the pipeline match their checksums", manifest.file_crc32.len());
    verification.conclude(claim, problems.into_iter().flatten().collect());
    Ok(())
}

/// Checks that the two have the same components, and that the `carried` files are the source's.
fn compare(
    pipeline: &PipelineFolder,
    source: &PipelineFolder,
    carried: &[(&String, Checksum)],
    verification: &mut Verification,
) -> Result<()> {
    let mut differing = Vec::new();
    for (name, recorded) in carried {
        let is_there = is_file(&source.folder.join(name));
        if !is_there || Checksum::of_file(&Boundary::file_in(&source.folder, name)?)? != *recorded {
            differing.push(name);
        }
    }
    let only_in = |own: &'_ PipelineFolder, other: &PipelineFolder| -> Vec<String> {
        own.components.iter().filter(|name| !other.components.contains(name)).cloned().collect()
    };
    let problems = [
        about("components of the source are missing", only_in(source, pipeline)),
        about("components come from nothing in the source", only_in(pipeline, source)),
        about("carried files differ from the source's", differing),
    ];
    let claim =
        format!("no component is missing, and {} carried files have the source's checksums", carried.len());
    verification.conclude(claim, problems.into_iter().flatten().collect());
    Ok(())
}

impl Verification {
    /// Adds the findings on the component `name`.
    fn take_in(&mut self, name: &str, mut own: Verification) {
        let skipped = own.not_checked.iter_mut().map(|skipped| &mut skipped.what);
        let lines =
            own.checks.iter_mut().chain(&mut own.problems).chain(&mut own.warnings).chain(&mut own.on_cpu);
        for line in lines.chain(skipped) {
            *line = format!("{name}: {line}");
        }
        for measured in &mut own.lossy {
            measured.name = format!("{name}/{}", measured.name);
        }
        self.input.extend(own.input);
        for (format, totals) in own.formats {
            self.formats.entry(format).or_default().extend(totals);
        }
        self.checks.extend(own.checks);
        self.not_checked.extend(own.not_checked);
        self.lossy.extend(own.lossy);
        self.device = self.device.take().or(own.device);
        self.on_cpu.extend(own.on_cpu);
        self.problems.extend(own.problems);
        self.warnings.extend(own.warnings);
    }
}
