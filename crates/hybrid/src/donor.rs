//! Kept experts that are copied from a ModelOpt NVFP4 checkpoint, byte for byte.

use std::collections::BTreeMap;

use ckptforge_engine::layout::{self, BLOCK_KEY, NVFP4_MODELOPT, Quantised};
use ckptforge_engine::{Checkpoint, Input, PlanContext, Result, Tensor, names, roles};
use serde_json::{Map, Value, json};

pub struct Donor {
    checkpoint: Checkpoint,
    weights: BTreeMap<String, Quantised>,
}

impl Donor {
    pub fn new(checkpoint: Checkpoint) -> Donor {
        let weights = layout::recognise(&checkpoint.tensors)
            .into_iter()
            .filter(|weight| *weight.layout == NVFP4_MODELOPT);
        Donor { weights: weights.map(|weight| (weight.name.clone(), weight)).collect(), checkpoint }
    }

    /// `None` for a recorded recipe, which says that there was a donor but cannot hold it.
    pub fn open(input: &Input, context: &mut PlanContext) -> Result<Option<Donor>> {
        let Some(path) = input.path() else {
            context.warn("this recipe was made with a donor, which it does not hold; the kept experts are quantised from the source");
            return Ok(None);
        };
        input.contents_or(|_| Ok(json!({"recorded": false})))?;
        Ok(Some(Donor::new(Checkpoint::open(&path)?.0)))
    }

    /// Its config block, whose other keys a hybrid keeps.
    pub fn block(&self) -> Map<String, Value> {
        self.checkpoint
            .config
            .get(BLOCK_KEY)
            .and_then(Value::as_object)
            .filter(|_| !self.weights.is_empty())
            .cloned()
            .unwrap_or_default()
    }

    /// The tensors that store the weight `name`, which has `shape`.
    pub fn tensors(&self, name: &str, shape: &[usize]) -> Result<Vec<(String, Tensor)>, &'static str> {
        let weight = self.weights.get(name).ok_or("it does not hold them as ModelOpt NVFP4")?;
        let global = |weight: &Quantised| weight.tensor(2, &self.checkpoint);
        let mut siblings = roles::siblings(weight.module())
            .into_iter()
            .filter_map(|sibling| self.weights.get(&names::weight_of(&sibling)));
        if weight.shape != shape {
            Err("their shapes are not the source's")
        } else if !siblings
            .all(|sibling| sibling.name == name || global(sibling).is_known_to_equal(global(weight)))
        {
            Err("their gate and up have different global scales, and the loaders apply gate's to both")
        } else {
            Ok(weight
                .tensor_names()
                .map(|part| (part.clone(), self.checkpoint.tensors[&part].clone()))
                .collect())
        }
    }
}
