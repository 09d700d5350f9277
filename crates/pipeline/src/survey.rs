//! Commands that read a checkpoint and write a small file for `hybrid`.

use std::path::Path;

use ckptforge_engine::{self as engine, Executor, PlanContext, Progress};
use ckptforge_formats::Model;
use ckptforge_formats::conventions::modelopt::tier::render_entries;
use ckptforge_formats::imatrix::Imatrix;
use ckptforge_hybrid::{HEURISTIC, TierOptions, score_by_energy};
use ckptforge_rename::ranks;
use ckptforge_store::Guard;
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::Error;
use crate::options::Options;
use crate::recipe::Recipe;
use crate::report::Totals;
use crate::stages;

/// The result of [`tier`] or [`score`].
#[derive(Clone, Debug, Serialize)]
pub struct Survey {
    pub input: Totals,
    #[serde(flatten)]
    pub contents: Value,
    #[serde(skip)]
    pub text: String,
    pub warnings: Vec<String>,
}

/// The file that a survey makes, as data for `--json` and as the text to write.
struct SurveyFile {
    contents: Value,
    text: String,
}

/// The tier file for `source`, also written to `output` if that is given.
pub fn tier(
    source: &Path,
    output: Option<&Path>,
    choice: &TierOptions,
    options: &Options,
) -> Result<Survey, Error> {
    survey(source, None, output, options, |model, context| {
        let entries = choice.entries(model, context)?;
        Ok(SurveyFile { contents: json!({"module_prefixes": entries}), text: render_entries(&entries) })
    })
}

/// The scores of the experts of `source`, also written to `output` if that is given. They come from the imatrix at
/// `importance`, or else from a heuristic.
pub fn score(
    source: &Path,
    importance: Option<&Path>,
    allow_unmatched: bool,
    output: Option<&Path>,
    options: &Options,
    progress: &Progress,
) -> Result<Survey, Error> {
    survey(source, importance, output, options, |mut model, context| {
        context.allow_unmatched = allow_unmatched;
        if model.quantized().any(|(name, _)| name.contains(".experts.")) {
            context.warn(
                "the source's experts are quantised, so the scores measure against their decoded values",
            );
        }
        ckptforge_hybrid::normalize(&mut model, context)?;
        let executor = Executor::new(progress);
        let contents = match importance.map(Imatrix::open).transpose()? {
            Some(imatrix) => {
                context.progress = progress.clone();
                score_by_energy(&model, &imatrix.fit(&model, context)?, context)?
            }
            None => json!({"heuristic": HEURISTIC, "scores": ckptforge_hybrid::score(&model, executor)?}),
        };
        let text = format!("{contents}\n");
        Ok(SurveyFile { contents, text })
    })
}

fn survey(
    source: &Path,
    other_input: Option<&Path>,
    output: Option<&Path>,
    options: &Options,
    make: impl FnOnce(Model, &mut PlanContext) -> engine::Result<SurveyFile> + Send,
) -> Result<Survey, Error> {
    let run = || {
        let mut context = PlanContext::default();
        let (checkpoint, origin) = ranks::open(source, &[])?;
        let input = Totals::of(&checkpoint);
        let guard = Guard::new(&[origin.paths(), Vec::from_iter(other_input.map(Path::to_owned))].concat());
        let output = output.map(|output| guard.file(output, options.force)).transpose()?;
        let model = stages::open(&mut Recipe::default(), checkpoint, &origin, &mut PlanContext::default())?;
        let SurveyFile { contents, text } = make(model, &mut context)?;
        if let Some(output) = output {
            output.write(&text)?;
        }
        Ok(Survey { input, contents, text, warnings: context.warnings })
    };
    options.on_threads(run).map_err(Error::new)
}
