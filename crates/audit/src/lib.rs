//! Judges a checkpoint's configs and side files against its tensors, by reading them as a loader would.
//!
//! This crate shares no code with the crates that write checkpoints, so that a mistake in the writer is
//! not repeated in the check. It does no I/O.
//!
//! Internal to ckptforge: this API may change in any release.

mod block;
mod config;
mod conventions;
mod findings;
mod granularity;
mod locate;
mod matcher;
mod model;
mod records;
mod roles;
mod subject;
mod weight;

pub use findings::{Fault, Findings, NotChecked, Problem, Reason};
pub use safetensors::Dtype;
pub use subject::{DF11_RECORDS_KEY, SIDE_FILES, SideFile, Subject, TensorInfo};

/// Returns each way in which `subject` would mislead a loader, and what could not be judged.
pub fn audit(subject: &Subject) -> Findings {
    let mut findings = Findings::default();
    let compressed = records::matrices(subject);
    let model = model::Model::read(subject, &compressed, &mut findings);
    config::check(&model, &mut findings);
    conventions::check(&model, &mut findings);
    findings
}
