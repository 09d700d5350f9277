//! Hands a checkpoint's config, header and side files to the audit, and words what it finds.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ckptforge_audit::{
    DF11_RECORDS_KEY, Findings, Problem, SIDE_FILES, SideFile, Subject, TensorInfo, audit,
};
use ckptforge_engine::{self as engine, Checkpoint, Origin, Result, names};
use ckptforge_formats::conventions::quanto;
use ckptforge_store::header::Metadata;
use ckptforge_store::{document, is_file};
use serde_json::json;

use super::findings::{Verification, about};
use crate::report::NotChecked;

const CLAIM: &str = "the config and maps agree with the tensors";

/// Judges what `checkpoint` declares. It must be as it was opened: no stage may have run on it.
pub(super) fn check(checkpoint: &Checkpoint, origin: &Origin, verification: &mut Verification) -> Result<()> {
    let read_error = OnceCell::new();
    let read = |name: &str| {
        let bytes = checkpoint.tensors.get(name)?.prepared().and_then(|tensor| tensor.to_vec());
        bytes.map_err(|error| read_error.set(error)).ok()
    };
    let tensors = checkpoint.tensors.iter().map(|(name, tensor)| {
        (name.as_str(), TensorInfo { dtype: tensor.spec.dtype, shape: &tensor.spec.shape })
    });
    // An emptied config.json has no values either, but it still renders.
    let has_config = !checkpoint.config.values.is_empty() || checkpoint.config.render().is_some();
    let findings = audit(&Subject {
        tensors: tensors.collect(),
        read: &read,
        metadata: &stored_metadata(checkpoint),
        config: has_config.then_some(&checkpoint.config.values),
        side_files: read_side_files(checkpoint, origin, verification)?,
        is_lone_file: origin.folder.is_none(),
        has_manifest: origin.manifest.is_some(),
    });
    if let Some(error) = read_error.into_inner() {
        return Err(error);
    }
    report(&findings, verification);
    Ok(())
}

/// The headers' metadata, with the entry that `Checkpoint::open` takes out of it.
fn stored_metadata(checkpoint: &Checkpoint) -> Metadata {
    let mut metadata = checkpoint.metadata.clone();
    if !checkpoint.group_records.is_empty() {
        metadata.insert(DF11_RECORDS_KEY.into(), json!(checkpoint.group_records).to_string());
    }
    metadata
}

/// Reads the side files that declare something. They are parsed strictly, as loaders parse them.
fn read_side_files(
    checkpoint: &Checkpoint,
    origin: &Origin,
    verification: &mut Verification,
) -> Result<BTreeMap<String, SideFile>> {
    let mut files = BTreeMap::new();
    for (name, path) in side_file_paths(checkpoint, origin) {
        if let Some(text) = verification.blame(document::read_text(&path).map_err(Into::into))? {
            files.insert(name, serde_json::from_str(&text));
        }
    }
    // An overlay holds the side files that its conversion wrote as texts, not as files.
    for name in SIDE_FILES {
        if let Some(engine::SideFile::Text(text)) = checkpoint.side_files.get(name) {
            files.insert(name.into(), serde_json::from_str(text));
        }
    }
    Ok(files)
}

fn side_file_paths(checkpoint: &Checkpoint, origin: &Origin) -> Vec<(String, PathBuf)> {
    if origin.folder.is_none() {
        return origin.files.first().and_then(|file| map_beside(file.path())).into_iter().collect();
    }
    let locate = |name: &str| Some((name.to_owned(), checkpoint.side_files.get(name)?.path()?.clone()));
    SIDE_FILES.into_iter().filter_map(locate).collect()
}

/// The only side file of a lone `X.safetensors` is its quanto map, `X_map.json`.
fn map_beside(file: &Path) -> Option<(String, PathBuf)> {
    let name = quanto::map_beside(file.file_stem()?.to_str()?);
    let path = file.with_file_name(&name);
    is_file(&path).then_some((name, path))
}

fn report(findings: &Findings, verification: &mut Verification) {
    let problems: Vec<String> = findings.problems().map(describe).collect();
    if findings.compared().next().is_some() || !problems.is_empty() {
        verification.conclude(CLAIM.into(), problems);
    }
    for skipped in findings.not_checked() {
        let names = names::fold(skipped.names);
        verification.not_checked.push(NotChecked { names, ..NotChecked::new(skipped.what, skipped.why) });
    }
}

fn describe(Problem { declaration, fault, names }: Problem) -> String {
    let message = format!("{declaration} {fault}");
    about(&message, names).unwrap_or(message)
}
