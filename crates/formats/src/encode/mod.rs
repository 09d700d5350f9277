//! Plain weights as the lazy tensors that store them quantised.

mod affine;
mod amax;
mod grouped;
mod scaled;
mod source;

use std::collections::BTreeMap;
use std::sync::Arc;

use ckptforge_codec::grouped::Grouped;
use ckptforge_codec::scaled::Rule;
use ckptforge_engine::Spec;
use ckptforge_engine::names::module_of;

pub(crate) use self::affine::{GROUP_SIZES, group_size};
use self::amax::Amax;
pub(crate) use self::amax::split_at_spans;
use self::grouped::SharedScale;
pub(crate) use self::source::BYTE_CODES;
pub use self::source::{Source, Unencoded, refuse_to_encode};
use crate::conventions;
use crate::layout::{Layout, ScaleUse};
use crate::roles::{self, Stack};
use crate::scheme::{Element, Granularity};
use crate::weight::{Piece, Quantized, Weight};

/// What one weight is quantised to: a codec, and the layout that stores its output.
#[derive(Clone, Copy, Debug)]
pub struct Encoding {
    pub codec: Codec,
    pub layout: &'static Layout,
    /// The name in the summary.
    pub name: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codec {
    /// One byte for each value, with a float scale at the layout's granularity.
    Scaled(Rule),
    /// Unsigned integers, with a scale and a shift for each group.
    Affine {
        bits: u32,
    },
    Grouped(Grouped),
    /// Grouped, with a global scale that a scan finds.
    Nvfp4,
}

impl Encoding {
    /// Why a tensor cannot be stored in this way, if it cannot. `stack` is set for a stack of experts.
    pub fn objection(self, spec: &Spec, stack: Option<&Stack>) -> Option<&'static str> {
        /// A band of blocks is held in memory whole.
        const MAX_BAND_WIDTH: usize = 1 << 16;
        let width = spec.shape.last().copied().unwrap_or(0);
        let granularity = self.layout.scheme.granularity;
        let is_quanto = matches!(self.codec, Codec::Affine { .. } | Codec::Scaled(Rule::Quanto(_)));
        match (self.codec, granularity) {
            _ if spec.values() == 0 => Some("it is empty"),
            _ if is_quanto && ![2, 4].contains(&spec.shape.len()) => {
                Some("quanto takes only the 2-D weight of a Linear or the 4-D weight of a Conv2d")
            }
            (Codec::Affine { bits }, _) => affine::objection(spec, bits),
            _ if is_quanto => None,
            _ if matches!(stack, Some(Stack::Transposed)) => {
                Some("this family's experts are stored transposed; rename them with --map experts first")
            }
            _ if spec.shape.len() != 2 && (stack.is_none() || granularity == Granularity::Tensor) => {
                Some("this format takes only the matrix of a Linear")
            }
            (_, Granularity::Group(16)) if width % 16 != 0 => {
                Some("this format needs a width that is a multiple of 16")
            }
            (_, Granularity::Group(32)) if width % 32 != 0 => {
                Some("this format needs a width that is a multiple of 32")
            }
            (_, Granularity::Block(_)) if width > MAX_BAND_WIDTH => Some("it is wider than 65,536"),
            _ => None,
        }
    }
}

/// Quantises weights to which their encodings have no objection. They come together, because a server
/// that fuses siblings keeps one global scale for them all.
pub fn encode(weights: Vec<(Unencoded, Encoding)>) -> Vec<(String, Weight)> {
    let mut siblings: BTreeMap<String, (Vec<Arc<Amax>>, ScaleUse)> = BTreeMap::new();
    for (weight, encoding) in weights.iter().filter(|(_, encoding)| encoding.codec == Codec::Nvfp4) {
        let (scans, _) =
            siblings.entry(first_sibling(weight)).or_insert((Vec::new(), encoding.layout.scale_use));
        scans.push(Arc::new(Amax::new(weight, weight.tensor.spec.values())));
    }
    let share = |(module, (scans, scale_use)): (String, (Vec<_>, _))| {
        (module, SharedScale::new(scans.into(), scale_use))
    };
    let global_scales = siblings.into_iter().map(share).collect();
    let encode = |(weight, encoding): (Unencoded, Encoding)| {
        let name = weight.source.name.to_string();
        (name, Weight::Quantized(encode_one(weight, encoding, &global_scales)))
    };
    weights.into_iter().map(encode).collect()
}

/// The first of the modules that a server fuses `weight` with, which stands for them all.
fn first_sibling(weight: &Unencoded) -> String {
    roles::siblings(module_of(&weight.source.name)).remove(0)
}

/// `global_scales` has those of the NVFP4 weights, by [`first_sibling`].
fn encode_one(
    weight: Unencoded,
    encoding: Encoding,
    global_scales: &BTreeMap<String, SharedScale>,
) -> Quantized {
    let layout = encoding.layout;
    let float = weight.source.float;
    let shape = weight.tensor.spec.shape.clone();
    let tensors = match encoding.codec {
        Codec::Scaled(rule) => scaled::encode(weight, rule, layout.scheme.granularity).into(),
        Codec::Grouped(format) => grouped::encode(weight, format),
        Codec::Affine { bits } => affine::encode(weight, bits),
        Codec::Nvfp4 => {
            let global = global_scales[&first_sibling(&weight)].clone();
            grouped::encode_nvfp4(weight, global)
        }
    };
    let pieces =
        layout.slots.iter().zip(tensors).map(|(slot, tensor)| Piece { purpose: slot.purpose, tensor });
    let mut quantized =
        Quantized { layout, scheme: layout.scheme, shape, unpacked_shape: None, pieces: pieces.collect() };
    if let Codec::Affine { bits } = encoding.codec {
        let packed_shape = quantized.codes().spec.shape.clone();
        quantized.scheme.element = Element::Unsigned { bits };
        quantized.unpacked_shape = Some(std::mem::replace(&mut quantized.shape, packed_shape).into());
    }
    conventions::of(layout).complete(&mut quantized, float);
    quantized
}
