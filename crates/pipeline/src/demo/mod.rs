//! The four stages on a small generated model, with a check of the result.

mod model;

use std::fs;
use std::path::{Path, PathBuf};

use ckptforge_engine::{self as engine, Executor, Notes, Origin, Plan, Progress};
use ckptforge_store::Fault;
use serde::Serialize;
use serde_json::json;

use crate::convert::{Options, convert};
use crate::error::Error;
use crate::recipe::{Recipe, Settings};
use crate::report::Report;

const RECIPE_FILE: &str = "recipe.toml";
const RECIPE: &str = include_str!("recipe.toml");

/// The result of [`demo`].
#[derive(Clone, Debug, Serialize)]
pub struct Demo {
    #[serde(flatten)]
    pub report: Report,

    /// Where the files are, unless they were temporary.
    pub folder: Option<String>,
}

/// Writes a source, a recipe and the output in `folder`, or in a temporary one.
pub fn demo(
    folder: Option<&Path>,
    settings: Settings,
    options: &Options,
    progress: &Progress,
) -> Result<Demo, Error> {
    let scratch = tempfile::tempdir().map_err(|error| Error::new(engine::Error::System(error.into())))?;
    let kept = folder.filter(|_| !options.dry_run);
    let folder = kept.unwrap_or(scratch.path());
    let (source, output) = (folder.join("source"), folder.join("output"));

    let recipe = prepare(folder, &source, &output, options).map_err(Error::new)?;
    let options = Options { verify: true, ..options.clone() };
    let report =
        convert(&source, &output, &Recipe::from_file(recipe, &[])?.with(settings), &options, progress)?;
    Ok(Demo { report, folder: kept.map(|folder| folder.display().to_string()) })
}

/// Writes the source and the recipe. Returns the recipe's path.
fn prepare(folder: &Path, source: &Path, output: &Path, options: &Options) -> engine::Result<PathBuf> {
    let recipe = folder.join(RECIPE_FILE);
    if recipe.exists() && fs::read(&recipe).ok().as_deref() != Some(RECIPE.as_bytes()) {
        return Err(Fault::Unsuitable("is not the demo's own; choose another folder").at(&recipe).into());
    }
    options.destination(output, &[])?;
    let destination = options.destination(source, &[])?;
    let plan = Plan::new(model::generate(), &destination, u64::MAX, json!({}), &mut Notes::default())?;
    options.on_threads(|| {
        Executor::new(&Progress::default()).write(&plan, &Origin::default(), &destination, |_| Ok(()))
    })?;
    ckptforge_store::write_whole(&recipe, RECIPE)?;
    Ok(recipe)
}
