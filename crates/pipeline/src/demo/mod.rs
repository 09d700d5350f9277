//! The four stages on a small generated model, with a check of the result, and stand-ins for the guides.

mod decoder;
mod deepseek;
mod random;

use std::fs;
use std::path::{Path, PathBuf};

use ckptforge_engine::{self as engine, Checkpoint, Executor, Origin, Plan, PlanContext, Progress};
use ckptforge_store::Fault;
use serde::Serialize;
use serde_json::json;

use crate::convert::{Options, convert};
use crate::error::Error;
use crate::recipe::{Recipe, Settings};
use crate::report::Report;

const RECIPE_FILE: &str = "recipe.toml";
const RECIPE: &str = include_str!("recipe.toml");

/// The stand-ins' folders. The last is the demo's source, in the names and the FP8 of the release.
const STAND_INS: [&str; 3] = ["llama", "moe", "deepseek-v4"];
const AS_RELEASED: &str = r#"stage = [
    { kind = "quantize", format = "fp8-block", layout = "deepseek-v4", exclude = "experts" },
    { kind = "rename", map = "dsv4", to = "native" },
]"#;

/// The result of [`demo`].
#[derive(Clone, Debug, Serialize)]
pub struct Demo {
    #[serde(flatten)]
    pub report: Report,

    /// Where the files are, unless they were temporary.
    pub folder: Option<String>,
}

/// Writes a source, a recipe and the output in a temporary folder; or in `folder`, with the stand-ins.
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
    if kept.is_some() {
        write_stand_ins(folder, &source, options)?;
    }
    let options = Options { verify: true, ..options.clone() };
    let mut report =
        convert(&source, &output, &Recipe::from_file(recipe, &[])?.with(settings), &options, progress)?;
    // The mix of formats is the demo's point, and `loaders` says the same.
    report.warnings.retain(|warning| !warning.starts_with("only ckptforge"));
    Ok(Demo { report, folder: kept.map(|folder| folder.display().to_string()) })
}

/// Writes the source and the recipe, if nothing is in the way of the rest. Returns the recipe's path.
fn prepare(folder: &Path, source: &Path, output: &Path, options: &Options) -> engine::Result<PathBuf> {
    let recipe = folder.join(RECIPE_FILE);
    if recipe.exists() && fs::read(&recipe).ok().as_deref() != Some(RECIPE.as_bytes()) {
        return Err(Fault::Unsuitable("is not the demo's own; choose another folder").at(&recipe).into());
    }
    for path in [output.into()].into_iter().chain(STAND_INS.map(|name| folder.join(name))) {
        options.destination(&path, &[])?;
    }
    write(deepseek::generate(), source, options)?;
    ckptforge_store::write_whole(&recipe, RECIPE)?;
    Ok(recipe)
}

fn write_stand_ins(folder: &Path, source: &Path, options: &Options) -> Result<(), Error> {
    let [llama, moe, released] = STAND_INS.map(|name| folder.join(name));
    write(decoder::llama(), &llama, options).map_err(Error::new)?;
    write(decoder::mixture(), &moe, options).map_err(Error::new)?;
    convert(source, released, &Recipe::from_toml(AS_RELEASED)?, options, &Progress::default()).map(drop)
}

fn write(model: Checkpoint, path: &Path, options: &Options) -> engine::Result<()> {
    let destination = options.destination(path, &[])?;
    let plan = Plan::new(model, &destination, u64::MAX, json!({}), &mut PlanContext::default())?;
    options.on_threads(|| {
        Executor::new(&Progress::default())
            .write(&plan, &Origin::default(), &destination, |_| Ok(()))
            .map(drop)
    })
}
