//! Runs four stages on a small generated model and verifies the result. It also writes the sample models
//! that the guides use.

mod diffusion;
mod random;
mod tokenizer;

use std::path::{Path, PathBuf};

use ckptforge_engine::{
    self as engine, Checkpoint, Contents, Executor, Naming, Origin, Plan, Progress, SideFile,
};
use ckptforge_store::{Destination, FileKind, Guard};
use serde::Serialize;
use serde_json::json;

use crate::convert::convert;
use crate::error::Error;
use crate::options::Options;
use crate::recipe::{Recipe, Settings};
use crate::report::Report;

const RECIPE_FILE: &str = "recipe.toml";
const RECIPE: &str = include_str!("../../../../mappings/demo/recipe.toml");
const RECIPE_KIND: FileKind = FileKind { name: "the demo's own recipe", matches: |text| text == RECIPE };

const SOURCE: &str = include_str!("../../../../mappings/demo/source.toml");

/// A sample model: its folder, and its file in `mappings/demo`.
macro_rules! sample {
    ($name:literal) => {
        ($name, include_str!(concat!("../../../../mappings/demo/", $name, ".toml")))
    };
}

/// The samples that are generated.
const MODELS: [(&str, &str); 2] = [sample!("llama"), sample!("moe")];
/// The sample adapter, for the first of those.
const ADAPTER: (&str, &str) = sample!("adapter");
/// The sample that a recipe makes from the demo's source.
const CONVERTED: (&str, &str) = sample!("deepseek-v4");

/// The result of [`demo`].
#[derive(Clone, Debug, Serialize)]
pub struct Demo {
    #[serde(flatten)]
    pub report: Report,

    /// Where the files are, unless they were temporary.
    pub folder: Option<String>,
}

/// Writes a source, a recipe and the output in a temporary folder; or in `folder`, with the sample models.
pub fn demo(
    folder: Option<&Path>,
    settings: Settings,
    options: &Options,
    progress: &Progress,
) -> Result<Demo, Error> {
    if let Some(folder) = folder {
        Destination::check_name(folder)?;
    }
    let scratch = tempfile::tempdir().map_err(|error| Error::new(engine::Error::System(error.into())))?;
    let kept = folder.filter(|_| !options.dry_run);
    let folder = kept.unwrap_or(scratch.path());
    let source = folder.join("source");
    let output = folder.join("output");
    let recipe_path = folder.join(RECIPE_FILE);

    // Every path is checked before the first is written, so that a refusal leaves the folder as it was.
    let inputs: Vec<PathBuf> = settings.config.iter().filter_map(|config| config.path()).collect();
    let recipe_file = Guard::new(&inputs).report(&recipe_path, RECIPE_KIND)?;
    let samples = [MODELS[0], MODELS[1], ADAPTER, CONVERTED].map(|(name, _)| folder.join(name));
    let diffusion = [diffusion::PIPELINE, diffusion::ALL_IN_ONE].map(|name| folder.join(name));
    for path in [&source, &output].into_iter().chain(&samples).chain(&diffusion) {
        options.destination(path, &inputs).map_err(Error::new)?;
    }

    write_model(random::generate(SOURCE), &source, options).map_err(Error::new)?;
    recipe_file.write(RECIPE)?;
    if kept.is_some() {
        write_samples(folder, &source, options)?;
    }
    let recipe = Recipe::from_file(recipe_path, &[])?.with(settings);
    let options = Options { verify: true, ..options.clone() };
    let mut report = convert(&source, &output, &recipe, &options, progress)?;
    // The demo mixes formats on purpose, and the report's `loaders` already says that no other tool opens it.
    report.warnings.retain(|warning| !warning.starts_with("only ckptforge"));
    Ok(Demo { report, folder: kept.map(|folder| folder.display().to_string()) })
}

fn write_samples(folder: &Path, source: &Path, options: &Options) -> Result<(), Error> {
    for (name, description) in MODELS {
        let mut model = random::generate(description);
        model.side_files.insert(tokenizer::FILE.into(), SideFile::Text(tokenizer::of_bytes()));
        write_model(model, &folder.join(name), options).map_err(Error::new)?;
    }
    let (name, description) = ADAPTER;
    write_model(as_adapter(random::generate(description)), &folder.join(name), options)
        .map_err(Error::new)?;
    let (name, recipe) = CONVERTED;
    convert(source, folder.join(name), &Recipe::from_toml(recipe)?, options, &Progress::default())?;
    write_diffusion_samples(folder, options).map_err(Error::new)
}

fn write_diffusion_samples(folder: &Path, options: &Options) -> engine::Result<()> {
    let samples = diffusion::Samples::generate();
    let destination = options.destination(&folder.join(diffusion::PIPELINE), &[])?;
    write(&samples.pipeline(&destination)?, &destination, options)?;
    write_model(samples.all_in_one()?, &folder.join(diffusion::ALL_IN_ONE), options)
}

/// Gives the weights and the config the file names of a PEFT folder.
fn as_adapter(mut checkpoint: Checkpoint) -> Checkpoint {
    let config = std::mem::take(&mut checkpoint.config).render().unwrap_or_default();
    checkpoint.side_files.insert(ckptforge_merge::CONFIG_FILE.into(), SideFile::Text(config));
    Checkpoint { naming: Naming::with_base(ckptforge_merge::WEIGHTS_STEM, &checkpoint.naming), ..checkpoint }
}

fn write_model(model: Checkpoint, path: &Path, options: &Options) -> engine::Result<()> {
    let destination = options.destination(path, &[])?;
    let plan =
        Plan::new(Contents { checkpoint: model, ..Contents::default() }, &destination, u64::MAX, json!({}))?;
    write(&plan, &destination, options)
}

fn write(plan: &Plan, destination: &Destination, options: &Options) -> engine::Result<()> {
    options.on_threads(|| {
        Executor::new(&Progress::default()).write(plan, &Origin::default(), destination, |_, _| Ok(()))?;
        Ok(())
    })
}
