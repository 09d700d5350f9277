//! llama.cpp's imatrix files: for each weight and each expert, the sum of squares of every input column.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use ckptforge_codec::Float;
use ckptforge_engine::{Error, Gguf, Result, Tensor};
use serde::Deserialize;

const SUMS: &str = ".in_sum2";
const LAYER: &str = "{layer}";

#[derive(Deserialize)]
struct Names {
    experts: ExpertNames,
}

#[derive(Deserialize)]
struct ExpertNames {
    gate: String,
    down: String,
}

static NAMES: LazyLock<Names> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../mappings/imatrix.toml")).expect("a valid built-in table")
});

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
struct Unfit {
    path: PathBuf,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("this is no GGUF file; llama.cpp's older imatrix format has no token counts to rank experts by")]
    NotGguf,
    #[error("this GGUF file is no imatrix; `llama-imatrix` writes one")]
    NotImatrix,
    #[error("it is of another model: `{name}` has the shape {found:?}, where this model needs {expected:?}")]
    Shape { name: String, found: Vec<usize>, expected: [usize; 2] },
    #[error("it is of another model: it has experts in layer {0}, and this model has none there")]
    Layer(u32),
    #[error("it has no statistics of routed experts, such as `{0}`")]
    NoExperts(String),
    #[error("`{0}` has a sum of squares that is negative or not finite")]
    Value(String),
}

/// An imatrix, of which only the header has been read.
pub struct Imatrix {
    path: PathBuf,
    tensors: BTreeMap<String, Tensor>,
}

/// The sizes of one layer's routed experts.
pub struct ExpertSizes {
    pub count: usize,
    pub hidden: usize,
    /// The columns of each down projection.
    pub width: usize,
}

fn sums_name(template: &str, layer: u32) -> String {
    template.replace(LAYER, &layer.to_string()) + SUMS
}

impl Imatrix {
    pub fn open(path: &Path) -> Result<Imatrix> {
        let refuse = |problem| Error::rejected(Unfit { path: path.into(), problem });
        let gguf = Gguf::open(path)?.ok_or_else(|| refuse(Problem::NotGguf))?;
        if gguf.texts.get("general.type").is_none_or(|kind| kind != "imatrix") {
            return Err(refuse(Problem::NotImatrix));
        }
        let tensors = gguf.tensors.into_iter().map(|(name, stored)| (name, stored.into())).collect();
        Ok(Imatrix { path: path.into(), tensors })
    }

    fn refuse(&self, problem: Problem) -> Error {
        Error::rejected(Unfit { path: self.path.clone(), problem })
    }

    /// The layers whose down projections it has statistics for.
    pub fn expert_layers(&self) -> Vec<u32> {
        let (before, after) = NAMES.experts.down.split_once(LAYER).expect("a layer in each name");
        let layer =
            |name: &String| name.strip_suffix(SUMS)?.strip_suffix(after)?.strip_prefix(before)?.parse().ok();
        self.tensors.keys().filter_map(layer).filter(|layer| self.down(*layer).is_some()).collect()
    }

    fn down(&self, layer: u32) -> Option<&Tensor> {
        self.tensors.get(&sums_name(&NAMES.experts.down, layer))
    }

    /// Fails unless the file can be of a model that has these `layers` of experts.
    pub fn check_experts(&self, layers: &BTreeMap<u32, ExpertSizes>) -> Result<()> {
        let own = self.expert_layers();
        if own.is_empty() {
            return Err(self.refuse(Problem::NoExperts(sums_name(&NAMES.experts.down, 0))));
        }
        for layer in own {
            let sizes = layers.get(&layer).ok_or_else(|| self.refuse(Problem::Layer(layer)))?;
            for (template, columns) in
                [(&NAMES.experts.down, sizes.width), (&NAMES.experts.gate, sizes.hidden)]
            {
                let name = sums_name(template, layer);
                let expected = [sizes.count, columns];
                if let Some(tensor) = self.tensors.get(&name).filter(|tensor| tensor.spec.shape != expected) {
                    return Err(self.refuse(Problem::Shape {
                        found: tensor.spec.shape.clone(),
                        name,
                        expected,
                    }));
                }
            }
        }
        Ok(())
    }

    /// Each input column's sum of squares, for the down projection of an expert that has passed the check.
    pub fn down_sums(&self, layer: u32, expert: usize) -> Result<Option<Vec<f32>>> {
        let Some(tensor) = self.down(layer) else { return Ok(None) };
        let width = tensor.spec.shape[1] as u64;
        let start = expert as u64 * width;
        let sums = Float::F32.load(&tensor.prepared()?.read_values(start..start + width)?);
        if sums.iter().all(|sum| sum.is_finite() && *sum >= 0.0) {
            return Ok(Some(sums));
        }
        Err(self.refuse(Problem::Value(sums_name(&NAMES.experts.down, layer))))
    }
}
