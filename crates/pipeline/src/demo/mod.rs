//! The four stages on a small generated model, with a check of the result.

mod check;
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
    /// What was found true of the output.
    pub checks: Vec<String>,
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
    let report =
        convert(&source, &output, &Recipe::from_file(recipe, &[])?.with(settings), options, progress)?;
    let checks = if options.dry_run {
        Vec::new()
    } else {
        options.on_threads(|| check::check(&output)).map_err(Error::new)?
    };
    Ok(Demo { report, checks, folder: kept.map(|folder| folder.display().to_string()) })
}

/// Writes the source, and the recipe with its key map. Returns the recipe's path.
fn prepare(folder: &Path, source: &Path, output: &Path, options: &Options) -> engine::Result<PathBuf> {
    let (checkpoint, key_map) = model::generate();
    let texts = [
        (folder.join(RECIPE_FILE), RECIPE.to_owned()),
        (folder.join("key_map.json"), format!("{:#}\n", json!(key_map))),
    ];
    if let Some((path, _)) = texts
        .iter()
        .find(|(path, text)| path.exists() && fs::read(path).ok().as_deref() != Some(text.as_bytes()))
    {
        return Err(Fault::Unsuitable("is not the demo's own; choose another folder").at(path).into());
    }
    options.destination(output, &[])?;
    let destination = options.destination(source, &[])?;
    let plan = Plan::new(checkpoint, &destination, u64::MAX, json!({}), &mut Notes::default())?;
    options
        .on_threads(|| Executor::new(&Progress::default()).write(&plan, &Origin::default(), &destination))?;
    for (path, text) in texts {
        fs::write(&path, text).map_err(|source| ckptforge_store::Error::Io {
            action: "write",
            path,
            source,
        })?;
    }
    Ok(folder.join(RECIPE_FILE))
}
