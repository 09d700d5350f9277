//! `--lora`: gives a recorded recipe its adapters again.

use std::collections::BTreeSet;
use std::path::PathBuf;

use ckptforge_engine::{Checksum, Error, Executor, PlanContext, Result};
use ckptforge_formats::Model;
use ckptforge_merge::{Lora, Merge, Record};

use super::findings::Verification;
use crate::recipe::Recipe;
use crate::step::Step;

#[derive(Debug, thiserror::Error)]
#[error(
    "the output was made with an adapter (CRC-32 {0}), so comparing its values takes that file; give it to `verify` with --lora"
)]
struct Needed(Checksum);

/// The adapters that the user gave.
pub(super) struct Adapters(pub Vec<Lora>);

impl Adapters {
    /// Each of `arguments` is `FILE[:STRENGTH]`.
    pub fn parse(arguments: &[PathBuf]) -> Result<Adapters> {
        let parse = |argument: &PathBuf| Lora::parse(argument.into()).map_err(Error::rejected);
        Ok(Adapters(arguments.iter().map(parse).collect::<Result<_>>()?))
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().filter_map(|lora| lora.file.path())
    }

    /// Names the files in the steps that recorded them. Returns whether the recipe can now be replayed, and otherwise
    /// `verification` has the reason.
    pub fn supply(
        &self,
        recipe: &mut Recipe,
        executor: Executor,
        verification: &mut Verification,
    ) -> Result<bool> {
        let given: Vec<Record> = self.0.iter().map(|lora| lora.record(executor)).collect::<Result<_>>()?;
        let mut recorded = Vec::new();
        let mut missing = None;
        for step in &mut recipe.steps {
            let Step::Merge(merge) = step else { continue };
            for lora in &mut merge.lora {
                let record = lora.record(executor)?;
                recorded.push((record, lora.strength()));
                match given.iter().position(|given| *given == record) {
                    Some(index) => lora.file = self.0[index].file.clone(),
                    None => missing = Some(record.crc32),
                }
            }
        }

        let problems_before = verification.problems.len();
        for (lora, record) in self.0.iter().zip(given) {
            let path = lora.file.path().unwrap_or_default();
            let path = path.display();
            let crc32 = record.crc32;
            let strengths: Vec<f64> =
                recorded.iter().filter(|(own, _)| *own == record).map(|(_, strength)| *strength).collect();
            let problem = match (strengths.first(), lora.strength) {
                (None, _) if recorded.iter().any(|(own, _)| own.crc32 == crc32) => {
                    Some(format!("{path} has another adapter_config.json than the output was made with"))
                }
                (None, _) => {
                    Some(format!("{path} (CRC-32 {crc32}) is no adapter that the output was made with"))
                }
                (Some(used), Some(stated)) if !strengths.contains(&stated) => {
                    Some(format!("{path} was merged at strength {used}, and not at {stated}"))
                }
                _ => None,
            };
            let claim = format!("the adapter is one that the recipe records, with CRC-32 {crc32}");
            verification.conclude(claim, Vec::from_iter(problem));
        }
        match missing {
            _ if verification.problems.len() > problems_before => Ok(false),
            Some(crc32) => Err(Error::rejected(Needed(crc32))),
            None => Ok(true),
        }
    }

    /// For another tool's output, which records no recipe. Returns the names of the weights that have changed.
    pub fn merge_into(
        &self,
        source: &mut Model,
        verification: &mut Verification,
    ) -> Result<BTreeSet<String>> {
        if self.0.is_empty() {
            return Ok(BTreeSet::new());
        }
        let mut context = PlanContext::default();
        let changed = Merge { lora: self.0.clone() }.run(source, &mut context)?;
        verification.warnings.append(&mut context.warnings);
        Ok(changed.into_iter().collect())
    }
}
