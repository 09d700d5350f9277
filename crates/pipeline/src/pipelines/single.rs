//! One component of a pipeline, as the source of an output that is one model.

use std::path::Path;

use ckptforge_engine::Result;
use ckptforge_store::PipelineFolder;

use crate::components::choose;
use crate::gguf::Source;
use crate::recipe::Recipe;

/// The component that becomes a single file: the one that `words` name, or else the denoiser.
pub(crate) fn single_component(pipeline: &PipelineFolder, words: &[String]) -> Result<String> {
    choose::only(choose::named_or_denoisers(words, &pipeline.components)?, "a single file")
}

/// The component that the checkpoint at `output` was made from: the one in its recipe, or the one that its folder is
/// named after, or else the denoiser.
pub(crate) fn source_component(pipeline: &PipelineFolder, output: &Path) -> Result<String> {
    let recorded = || {
        let manifest = Source::open(output, &Recipe::default()).ok()?.1.manifest?;
        manifest.recipe["component"][0].as_str().map(str::to_owned)
    };
    let own_name = || {
        let name = output.file_name()?.to_str()?;
        pipeline.components.iter().find(|component| *component == name).cloned()
    };
    single_component(pipeline, recorded().or_else(own_name).as_slice())
}
