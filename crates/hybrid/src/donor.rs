//! Kept experts that are copied from a ModelOpt NVFP4 checkpoint, byte for byte.

use ckptforge_codec::{Float, Loss};
use ckptforge_engine::{Input, PlanContext, Result, Tensor, names};
use ckptforge_formats::conventions::{kv_cache, modelopt};
use ckptforge_formats::decode::Decoder;
use ckptforge_formats::{Model, Purpose, Quantized, Weight, lift, roles};
use serde_json::{Map, Value, json};

use crate::error::DonorFault;
use crate::normalize::arranged;

pub struct Donor {
    model: Model,
    /// Whether the user named it. Otherwise it is the source, and gives what it can.
    pub is_named: bool,
}

impl Donor {
    /// The checkpoint that `input` names, or else `source`, which may be NVFP4 already.
    pub fn open(input: Option<&Input>, source: Model, context: &mut PlanContext) -> Result<Donor> {
        if let Some(input) = input {
            if let Some(path) = input.path() {
                // A recorded recipe says that there was a donor, but cannot hold it.
                input.contents_or(|_| Ok(json!({"recorded": false})))?;
                let (checkpoint, origin) = ckptforge_rename::ranks::open(&path, &[])?;
                let model = lift(checkpoint, &origin)?;
                model.require_understood("take experts from")?;
                return Ok(Donor { model: arranged(&model), is_named: true });
            }
            context.warn("this recipe was made with a donor, which it does not hold; the kept experts are quantised from the source");
        }
        let has_nvfp4 = source.layout_names().contains(modelopt::NVFP4.name);
        Ok(Donor { model: if has_nvfp4 { source } else { Model::default() }, is_named: false })
    }

    /// The donor's config block, whose other keys a hybrid keeps.
    pub fn block(&self) -> Map<String, Value> {
        modelopt::block(&self.model).cloned().unwrap_or_default()
    }

    /// The scales that go with what that block says of the KV cache.
    pub fn kv_cache_scales(&self) -> Vec<(String, Weight)> {
        kv_cache::scales(&self.model).map(|(name, scale)| (name.clone(), scale.clone())).collect()
    }

    /// Compares the first values of a few of the `taken` weights with those of `source`, which has them as floats.
    pub fn warn_if_foreign<'a>(
        &self,
        taken: impl ExactSizeIterator<Item = &'a String>,
        source: &Model,
        context: &mut PlanContext,
    ) -> Result<()> {
        const WEIGHTS: usize = 16;
        const VALUES: u64 = 4096;
        /// NVFP4 is about 0.1 from its own model, 0.25 from that model in NF3, and 1.4 from an unrelated one.
        const MOST_ERROR: f64 = 0.35;
        if !self.is_named {
            return Ok(());
        }
        let decoder = Decoder::new(&self.model, Default::default(), Default::default());
        let first_values = |tensor: &Tensor, float: Float| -> Result<Vec<f32>> {
            Ok(float.load(&tensor.prepared()?.read_values(0..tensor.spec.values().min(VALUES))?))
        };
        let step = taken.len().div_ceil(WEIGHTS).max(1);
        let mut loss = Loss::default();
        for name in taken.step_by(step) {
            let decoded = self.nvfp4(name).and_then(|weight| decoder.decode(name, weight, Float::F32).ok());
            let own = source.tensor(name).and_then(|tensor| Some((tensor, tensor.spec.float()?)));
            let (Some(decoded), Some((own, float))) = (decoded, own) else { continue };
            for (theirs, ours) in
                first_values(&decoded.values, Float::F32)?.into_iter().zip(first_values(own, float)?)
            {
                loss.squared_error += f64::from(theirs - ours).powi(2);
                loss.squared_original += f64::from(ours).powi(2);
            }
        }
        if loss.relative_rms() > MOST_ERROR {
            context.warn(format!(
                "the donor seems to be another model: its experts are a relative RMS of {:.2} from the source's, where NVFP4 alone gives about 0.1",
                loss.relative_rms()
            ));
        }
        Ok(())
    }

    fn nvfp4(&self, name: &str) -> Option<&Quantized> {
        self.model.weights.get(name)?.quantized().filter(|weight| weight.is_in(&modelopt::NVFP4))
    }

    /// The weight `name`, which must have `shape`.
    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<&Quantized, DonorFault> {
        let weight = self.nvfp4(name).ok_or(DonorFault::NotNvfp4)?;
        if *weight.shape != *shape {
            return Err(DonorFault::Shape);
        }
        for sibling in roles::siblings(names::module_of(name)).iter().map(|module| names::weight_of(module)) {
            let theirs = self.nvfp4(&sibling).and_then(|sibling| sibling.piece(Purpose::GlobalScale));
            if sibling != name
                && let Some((ours, theirs)) = weight.piece(Purpose::GlobalScale).zip(theirs)
                && !ours.is_known_to_equal(theirs)
            {
                return Err(DonorFault::GlobalScales);
            }
        }
        Ok(weight)
    }
}
