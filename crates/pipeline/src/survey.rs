//! Commands that read a checkpoint and write a small file for `hybrid`.

use std::path::Path;

use ckptforge_df11::Decompress;
use ckptforge_engine::{self as engine, Checkpoint, Executor, PlanContext, Progress, Stage, layout};
use ckptforge_hybrid::{HEURISTIC, TierOptions};
use serde::Serialize;
use serde_json::{Value, json};

use crate::convert::Options;
use crate::error::Error;
use crate::report::Totals;

/// A small file's contents.
#[derive(Clone, Debug, Serialize)]
pub struct Survey {
    pub input: Totals,
    #[serde(flatten)]
    pub contents: Value,
    #[serde(skip)]
    pub text: String,
    pub warnings: Vec<String>,
}

/// The tier file for `source`, also written to `output` if that is given.
pub fn tier(
    source: &Path,
    output: Option<&Path>,
    choice: &TierOptions,
    options: &Options,
) -> Result<Survey, Error> {
    survey(source, output, options, |checkpoint, context| {
        let entries = choice.entries(checkpoint, context)?;
        Ok((json!({"module_prefixes": entries}), engine::tier::render_entries(&entries)))
    })
}

/// The heuristic scores of the experts of `source`, also written to `output` if that is given.
pub fn score(
    source: &Path,
    output: Option<&Path>,
    options: &Options,
    progress: &Progress,
) -> Result<Survey, Error> {
    survey(source, output, options, |mut checkpoint, context| {
        ckptforge_hybrid::normalise(&mut checkpoint, context)?;
        let contents = json!({"heuristic": HEURISTIC, "scores": ckptforge_hybrid::score(&checkpoint, Executor::new(progress))?});
        Ok((contents.clone(), format!("{contents}\n")))
    })
}

fn survey(
    source: &Path,
    output: Option<&Path>,
    options: &Options,
    make: impl FnOnce(Checkpoint, &mut PlanContext) -> engine::Result<(Value, String)> + Send,
) -> Result<Survey, Error> {
    let run = || {
        let ((mut checkpoint, origin), mut context) = (Checkpoint::open(source)?, PlanContext::default());
        let input = Totals { tensors: checkpoint.tensors.len(), bytes: checkpoint.bytes(), estimate: false };
        if let Some(output) = output {
            let side_files = checkpoint
                .side_files
                .values()
                .cloned()
                .chain(origin.folder.iter().map(|folder| folder.join(engine::Config::FILE)));
            ckptforge_store::check_replaceable(
                output,
                options.force,
                &origin.paths().into_iter().chain(side_files).collect::<Vec<_>>(),
            )?;
        }
        if !layout::df11_groups(&checkpoint.tensors).is_empty() {
            Decompress::default().apply(&mut checkpoint, &mut context)?;
        }
        let (contents, text) = make(checkpoint, &mut context)?;
        output.map_or(Ok(()), |output| ckptforge_store::write_whole(output, &text))?;
        Ok(Survey { input, contents, text, warnings: context.warnings })
    };
    options.on_threads(run).map_err(Error::new)
}
