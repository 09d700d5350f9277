//! Which jobs of a batch run.

use ckptforge_engine::{Error, Result, some_of};

use super::job::Job;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Selection {
    /// Run the other jobs when one fails
    #[arg(long)]
    pub keep_going: bool,
    /// Take only the jobs whose name this is, matches as a glob, or has as its last segment
    #[arg(long, value_name = "PAT")]
    pub only: Vec<String>,
    /// Run jobs even if nothing has changed
    #[arg(long)]
    pub redo: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("--only {pattern} picks no job; they are called {}", some_of(names))]
struct NoJob {
    pattern: String,
    names: Vec<String>,
}

impl Selection {
    /// For each job, whether it is picked. Fails for a pattern that picks none.
    pub(super) fn pick(&self, jobs: &[Job]) -> Result<Vec<bool>> {
        let mut picked = vec![self.only.is_empty(); jobs.len()];
        for pattern in &self.only {
            let glob = glob::Pattern::new(pattern).ok();
            let matches =
                |name: &str| name == pattern || glob.as_ref().is_some_and(|glob| glob.matches(name));
            let mut has_matched = false;
            for (job, is_picked) in jobs.iter().zip(&mut picked) {
                if matches(&job.name) || job.name.rsplit('/').next().is_some_and(matches) {
                    *is_picked = true;
                    has_matched = true;
                }
            }
            if !has_matched {
                let names = jobs.iter().map(|job| job.name.clone()).collect();
                return Err(Error::rejected(NoJob { pattern: pattern.clone(), names }));
            }
        }
        Ok(picked)
    }
}
