//! The demo's diffusion samples: a pipeline, and an all-in-one file of the same two models. Neither has a VAE or CLIP.

use ckptforge_engine::{
    Checkpoint, Contents, Naming, Origin, Plan, PlanContext, Result, SideFile, parse_value,
};
use ckptforge_formats::{lift, lower};
use ckptforge_rename::Rename;
use ckptforge_store::{Destination, PipelineFolder};
use serde_json::json;

use super::random;

pub(super) const PIPELINE: &str = "pipeline";
pub(super) const ALL_IN_ONE: &str = "all-in-one.safetensors";

const FLUX: &str = include_str!("../../../../mappings/demo/flux.toml");
const T5: &str = include_str!("../../../../mappings/demo/t5.toml");

pub(super) struct Samples {
    denoiser: Checkpoint,
    encoder: Checkpoint,
}

impl Samples {
    pub fn generate() -> Samples {
        let naming = Naming::of("diffusion_pytorch_model.safetensors");
        Samples { denoiser: Checkpoint { naming, ..random::generate(FLUX) }, encoder: random::generate(T5) }
    }

    pub fn pipeline(&self, destination: &Destination) -> Result<Plan> {
        let plan = |name: &str, checkpoint: &Checkpoint| {
            let contents = Contents { checkpoint: checkpoint.clone(), ..Contents::default() };
            Plan::new(contents, destination, u64::MAX, json!({})).map(|plan| (name.to_owned(), plan))
        };
        let index = json!({
            "_class_name": "FluxPipeline",
            "text_encoder_2": ["transformers", "T5EncoderModel"],
            "transformer": ["diffusers", "FluxTransformer2DModel"],
        });
        let side_files = [(PipelineFolder::INDEX.into(), SideFile::Text(format!("{index:#}\n")))].into();
        let plans = vec![plan("text_encoder_2", &self.encoder)?, plan("transformer", &self.denoiser)?];
        Ok(Plan::nest(plans, side_files, json!({})))
    }

    pub fn all_in_one(&self) -> Result<Checkpoint> {
        let renamed = |checkpoint: &Checkpoint, options| {
            let rename: Rename = parse_value(&options).expect("valid built-in options");
            let mut model = lift(checkpoint.clone(), &Origin::default())?;
            model.run(&rename, &mut PlanContext::default())?;
            lower(model, None).map(|contents| contents.checkpoint.tensors)
        };
        let options = json!({"map": "flux", "to": "native", "add-prefix": "model.diffusion_model."});
        let mut tensors = renamed(&self.denoiser, options)?;
        tensors.extend(renamed(&self.encoder, json!({"add-prefix": "text_encoders.t5xxl.transformer."}))?);
        Ok(Checkpoint { tensors, ..Checkpoint::default() })
    }
}
