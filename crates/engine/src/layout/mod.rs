//! A quantised weight is one thing, however many tensors store it. The table says which they are.

mod audit;
mod config;
mod table;

use std::collections::{BTreeMap, BTreeSet};

use ckptforge_store::Dtype;

pub use self::audit::audit;
pub use self::config::{BLOCK_KEY, DEFAULT_BLOCK, MODELOPT, block_size, family_of};
pub(crate) use self::config::{is_dispensable, render_block};
pub use self::table::*;
use crate::checkpoint::Checkpoint;
use crate::names;
use crate::tensor::Tensor;

/// One way to store a quantised weight.
#[derive(Debug)]
pub struct Layout {
    pub name: &'static str,
    pub family: Family,
    pub code: Code,
    pub tile: Tile,
    /// The codes, their scales, then any others.
    pub parts: &'static [Part],
    /// What opens a model whose quantised weights all have this layout.
    pub loaders: &'static str,
}

/// Layouts that one config or map can describe together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    Quanto,
    CompressedTensors,
    FineGrained,
    ModelOpt,
    Comfy,
    /// Recognised, so that it moves whole and is never quantised again, but not read or written.
    Foreign,
}

/// How the values of a row are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// One in each element, as its dtype says.
    Byte,
    /// E2M1, two in a byte.
    Fp4,
    /// Eight in three bytes.
    Nf3,
    /// Packed so that the stored shape does not give the weight's.
    Opaque,
}

/// Which values share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tile {
    Whole,
    Row,
    /// So many neighbours in a row.
    Group(usize),
    /// A rectangle, whose size the config gives.
    Block,
    Unknown,
}

/// One of the tensors of a layout.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub spelling: Spelling,
    /// Empty for any.
    pub dtypes: &'static [Dtype],
    pub is_required: bool,
}

/// How a part's name follows from the weight's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    /// After the weight's name: `P.weight` and `_scale` give `P.weight_scale`.
    Suffix(&'static str),
    /// Beside it: `P.weight` and `scale` give `P.scale`.
    Sibling(&'static str),
}

impl Spelling {
    /// `None` for a sibling of something that is not called `weight`.
    pub fn name_for(self, weight: &str) -> Option<String> {
        match self {
            Spelling::Suffix(suffix) => Some([weight, suffix].concat()),
            Spelling::Sibling(sibling) => Some([names::module_of_weight(weight)?, ".", sibling].concat()),
        }
    }

    /// The weight that a part called `part` would belong to.
    pub fn weight_for(self, part: &str) -> Option<String> {
        match self {
            Spelling::Suffix(suffix) => part.strip_suffix(suffix).map(str::to_owned),
            Spelling::Sibling(sibling) => {
                Some(names::weight_of(part.strip_suffix(sibling)?.strip_suffix('.')?))
            }
        }
    }
}

impl Part {
    fn admits(&self, tensor: &Tensor) -> bool {
        self.dtypes.is_empty() || self.dtypes.contains(&tensor.spec.dtype)
    }
}

/// A quantised weight in a checkpoint.
#[derive(Clone, Debug)]
pub struct Quantised {
    /// The name that the weight has when it is not quantised.
    pub name: String,
    pub layout: &'static Layout,
    /// Its shape then; for opaque codes, theirs.
    pub shape: Vec<usize>,
    /// A bit for each of the layout's parts that is there.
    present: u32,
}

impl Quantised {
    pub fn module(&self) -> &str {
        names::module_of(&self.name)
    }

    /// The names of its tensors, with their places among the layout's parts: the codes, their scales, then any others.
    pub fn parts(&self) -> impl Iterator<Item = (usize, String)> {
        let present =
            self.layout.parts.iter().enumerate().filter(|(place, _)| self.present >> place & 1 == 1);
        present.filter_map(|(place, part)| Some((place, part.spelling.name_for(&self.name)?)))
    }

    pub fn tensor_names(&self) -> impl Iterator<Item = String> {
        self.parts().map(|(_, name)| name)
    }

    /// The tensor at `place` among the layout's parts, which must be a required one.
    pub fn tensor<'a>(&self, place: usize, checkpoint: &'a Checkpoint) -> &'a Tensor {
        &checkpoint.tensors[&self.layout.parts[place].spelling.name_for(&self.name).unwrap_or_default()]
    }

    /// The bytes of all its tensors.
    pub fn bytes(&self, checkpoint: &Checkpoint) -> u64 {
        self.tensor_names().map(|name| checkpoint.tensors[&name].spec.bytes()).sum()
    }
}

impl PartialEq for Layout {
    fn eq(&self, other: &Layout) -> bool {
        self.name == other.name
    }
}

impl Layout {
    /// Names `tensors`, which follow the order of the parts, for storing the weight `name`.
    pub fn name_parts(
        &self,
        name: &str,
        tensors: impl IntoIterator<Item = Tensor>,
    ) -> Option<Vec<(String, Tensor)>> {
        self.parts
            .iter()
            .zip(tensors)
            .map(|(part, tensor)| Some((part.spelling.name_for(name)?, tensor)))
            .collect()
    }

    /// The weight of this layout whose codes are `codes`, if the other parts are there and fit.
    fn recognise(
        &'static self,
        name: &str,
        codes: &Tensor,
        tensors: &BTreeMap<String, Tensor>,
    ) -> Option<Quantised> {
        let name = self.parts.first().filter(|part| part.admits(codes))?.spelling.weight_for(name)?;
        let shape = self.code.weight_shape(&codes.spec.shape)?;
        let mut present = 1;
        for (place, part) in self.parts.iter().enumerate().skip(1) {
            let tensor = part.spelling.name_for(&name).and_then(|name| tensors.get(&name));
            match tensor.filter(|tensor| part.admits(tensor)) {
                Some(scales) if place == 1 && !self.tile.fits(&shape, &scales.spec.shape) => return None,
                Some(_) => present |= 1 << place,
                None if part.is_required => return None,
                None => {}
            }
        }
        Some(Quantised { name, layout: self, shape, present })
    }
}

impl Code {
    /// So many values take so many elements.
    pub fn packing(self) -> (usize, usize) {
        match self {
            Code::Byte | Code::Opaque => (1, 1),
            Code::Fp4 => (2, 1),
            Code::Nf3 => (8, 3),
        }
    }

    fn weight_shape(self, stored: &[usize]) -> Option<Vec<usize>> {
        let ((values, elements), (width, rest)) = (self.packing(), stored.split_last()?);
        width.is_multiple_of(elements).then_some([rest, &[(width / elements).checked_mul(values)?]].concat())
    }
}

impl Tile {
    fn fits(self, weight: &[usize], scales: &[usize]) -> bool {
        let pairs = || weight.iter().zip(scales);
        let same_rank = weight.len() == scales.len();
        let is_single = scales.iter().all(|size| *size == 1);
        match self {
            Tile::Whole => is_single,
            Tile::Row => {
                let kept = pairs().take_while(|(weight, scales)| weight == scales).count();
                (weight[0] == 1 && is_single)
                    || (kept > usize::from(weight.len() == 3) && scales[kept..].iter().all(|size| *size == 1))
            }
            Tile::Group(size) => {
                let last = weight.len() - 1;
                same_rank
                    && weight[..last] == scales[..last]
                    && Some(weight[last]) == scales[last].checked_mul(size)
            }
            Tile::Block => same_rank && weight.len() >= 2 && pairs().all(|(weight, scales)| scales <= weight),
            Tile::Unknown => true,
        }
    }
}

/// The quantised weights among `tensors`, told by names, dtypes and shapes together.
pub fn recognise(tensors: &BTreeMap<String, Tensor>) -> Vec<Quantised> {
    let candidates = tensors.iter().filter(|(_, tensor)| tensor.spec.float().is_none());
    candidates
        .filter_map(|(name, codes)| LAYOUTS.iter().find_map(|layout| layout.recognise(name, codes, tensors)))
        .collect()
}

/// The tensors that are no part of any of `weights`.
pub fn plain<'a>(
    tensors: &'a BTreeMap<String, Tensor>,
    weights: &[Quantised],
) -> Vec<(&'a String, &'a Tensor)> {
    let stored = weights.iter().flat_map(Quantised::tensor_names).filter_map(|name| tensors.get(&name));
    let mut parts: Vec<*const Tensor> = stored.map(std::ptr::from_ref).collect();
    parts.sort_unstable();
    tensors.iter().filter(|(_, tensor)| parts.binary_search(&std::ptr::from_ref(*tensor)).is_err()).collect()
}

/// Names and shapes as they would be with nothing quantised.
pub fn logical_shapes(tensors: &BTreeMap<String, Tensor>) -> BTreeMap<String, Vec<usize>> {
    let weights = recognise(tensors);
    let plain =
        plain(tensors, &weights).into_iter().map(|(name, tensor)| (name.clone(), tensor.spec.shape.clone()));
    plain.chain(weights.into_iter().map(|weight| (weight.name, weight.shape))).collect()
}

/// Tensors that look like parts of a quantised weight, but belong to none of `weights`.
pub fn strays<'a>(tensors: &'a BTreeMap<String, Tensor>, weights: &[Quantised]) -> Vec<&'a String> {
    let suffixes = LAYOUTS.iter().flat_map(|layout| layout.parts).filter_map(|part| match part.spelling {
        Spelling::Suffix(suffix) if part.is_required && !suffix.is_empty() => {
            Some(format!(".weight{suffix}"))
        }
        _ => None,
    });
    let endings: BTreeSet<String> =
        suffixes.chain(["_scale_inv", ".scale_weight", ".qweight"].map(String::from)).collect();
    let has_codes = |name: &str| {
        tensors
            .get(name)
            .is_some_and(|tensor| tensor.spec.dtype.bitsize() == 8 && tensor.spec.shape.len() > 1)
    };
    let is_stray = |name: &&String| {
        endings.iter().any(|ending| name.ends_with(ending))
            || name.strip_suffix(".scale").is_some_and(|module| has_codes(&names::weight_of(module)))
            || (name.ends_with(".weight") && has_codes(name) && !tensors[*name].spec.is_fp8())
    };
    plain(tensors, weights).into_iter().map(|(name, _)| name).filter(is_stray).collect()
}

/// FP8 tensors with no scale.
pub fn unscaled<'a>(tensors: &'a BTreeMap<String, Tensor>, weights: &[Quantised]) -> Vec<&'a String> {
    let is_unscaled = |(name, tensor): &(&String, &Tensor)| {
        tensor.spec.is_fp8() && !name.ends_with(COMFY_MARKER) && !name.ends_with("_scale")
    };
    plain(tensors, weights).into_iter().filter(is_unscaled).map(|(name, _)| name).collect()
}

/// The name that quanto's map gives to the codes of a quanto weight.
pub fn quanto_qtype(weight: &Quantised, checkpoint: &Checkpoint) -> &'static str {
    let [codes, scales] = [0, 1].map(|part| &weight.tensor(part, checkpoint).spec);
    match codes.dtype {
        Dtype::F8_E4M3 => "qfloat8_e4m3fn",
        Dtype::F8_E5M2 => "qfloat8_e5m2",
        Dtype::F8_E4M3FNUZ => "qfloat8_e4m3fnuz",
        Dtype::I8 => "qint8",
        // One row of codes holds one or two of scales either way, so only the map can tell.
        _ if codes.shape.first() == Some(&1)
            && checkpoint.quanto_map.get(weight.module()).is_some_and(|entry| entry.weights == "qint2") =>
        {
            "qint2"
        }
        // Each row of scales has a row of codes, and those are packed along axis 0.
        _ if scales.shape.first().map(|rows| rows.div_ceil(2)) == codes.shape.first().copied() => "qint4",
        _ => "qint2",
    }
}

/// The tensor that tells ComfyUI of its legacy layout, after the model's prefix.
pub const COMFY_MARKER: &str = "scaled_fp8";
/// The key in a file's metadata under which ComfyUI may find its layers' formats.
pub const COMFY_KEY: &str = "_quantization_metadata";
/// ModelOpt's older home for its block.
pub const MODELOPT_FILE: &str = "hf_quant_config.json";

/// What marks a DF11 group, after its name.
pub const DF11_MARK: &str = ".encoded_exponent";

/// The names of the DF11 groups among `tensors`. A group is no layout: it holds many weights.
pub fn df11_groups(tensors: &BTreeMap<String, Tensor>) -> Vec<&str> {
    let marks = [DF11_MARK, ".sign_mantissa"];
    let groups = tensors.keys().filter_map(|name| marks.iter().find_map(|mark| name.strip_suffix(mark)));
    groups.collect::<BTreeSet<_>>().into_iter().collect()
}
