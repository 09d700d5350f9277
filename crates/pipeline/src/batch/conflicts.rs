//! Finds the jobs that would write where another job writes or reads, however the paths are spelled.

use std::collections::BTreeSet;

use ckptforge_formats::conventions::quanto;
use ckptforge_store::{Destination, Guard};

use super::error::Conflict;
use super::job::Job;

/// A job, with its paths made absolute.
struct Resolved<'a> {
    job: &'a Job,
    /// Absent if the path cannot be written. Planning reports that for the job alone.
    destination: Option<Destination>,
    guard: Guard,
}

/// At most one conflict for each job's destination.
pub(super) fn find(jobs: &[Job]) -> Vec<Conflict> {
    let resolved: Vec<Resolved> = jobs.iter().map(Resolved::new).collect();
    let conflict_of = |(index, writer): (usize, &Resolved)| {
        let mut others = resolved.iter().enumerate().filter(|(other_index, _)| *other_index != index);
        others.find_map(|(other_index, other)| writer.conflict_with(other, index < other_index))
    };
    resolved.iter().enumerate().filter_map(conflict_of).collect()
}

impl Resolved<'_> {
    fn new(job: &Job) -> Resolved<'_> {
        Resolved {
            job,
            destination: Destination::unchecked(&job.destination, false, BTreeSet::new(), &[]).ok(),
            guard: Guard::new(&job.inputs()),
        }
    }

    /// Two jobs with one destination are reported once, by the one that `is_first` in the file.
    fn conflict_with(&self, other: &Resolved, is_first: bool) -> Option<Conflict> {
        let destination = self.destination.as_ref()?;
        let dst = || self.job.destination.clone();
        let other_source = || other.job.source.clone();
        match other.destination.as_ref().map(Destination::path) {
            Some(path) if path == destination.path() => is_first.then(|| Conflict::SameDestination {
                first: self.job.source.clone(),
                second: other_source(),
                dst: dst(),
            }),
            Some(path) if path.starts_with(destination.path()) => {
                Some(Conflict::NestedDestination { source_path: other_source(), dst: dst() })
            }
            _ => {
                // A single file's quanto map is written beside it.
                let map = destination
                    .file_stem()
                    .map(|stem| destination.path().with_file_name(quanto::map_beside(stem)));
                let map = map.filter(|map| other.guard.inputs().any(|input| input == map));
                let input = destination.overlapped_input(&other.guard).or(map.as_deref())?;
                Some(Conflict::InputWritten { input: input.to_owned(), dst: dst() })
            }
        }
    }
}
