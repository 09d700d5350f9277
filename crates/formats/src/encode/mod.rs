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

pub(crate) use self::affine::{GROUP_SIZES, group_size};
use self::amax::Amax;
use self::grouped::SharedScale;
pub(crate) use self::source::BYTE_CODES;
pub use self::source::{Source, Unencoded, refuse_to_encode};
use crate::conventions;
use crate::layout::{Layout, ScaleUse};
use crate::modules::Modules;
use crate::scheme::{Element, Granularity};
use crate::stacks::Stack;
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
    /// Whether importance can choose better scales for it.
    pub fn takes_importance(self) -> bool {
        matches!(self.codec, Codec::Nvfp4 | Codec::Grouped(Grouped::Mxfp4(_) | Grouped::Nf3(_)))
    }

    /// Why a tensor cannot be stored in this way, if it cannot. `stack` is set for a stack of experts.
    pub fn objection(self, spec: &Spec, stack: Option<&Stack>) -> Option<&'static str> {
        /// A band of blocks is held in memory whole.
        const MAX_BAND_WIDTH: usize = 1 << 16;
        let is_interleaved = matches!(stack, Some(Stack::Interleaved));
        let is_transposed = matches!(stack, Some(Stack::Divisible(division)) if division.is_transposed);
        let width = spec.shape.iter().rev().nth(usize::from(is_transposed)).copied().unwrap_or(0);
        let granularity = self.layout.scheme.granularity;
        let is_quanto = matches!(self.codec, Codec::Affine { .. } | Codec::Scaled(Rule::Quanto(_)));
        match (self.codec, granularity) {
            _ if spec.values() == 0 => Some("it is empty"),
            _ if is_quanto && ![2, 4].contains(&spec.shape.len()) => {
                Some("quanto takes only the 2-D weight of a Linear or the 4-D weight of a Conv2d")
            }
            (Codec::Affine { bits }, _) => affine::objection(spec, bits),
            _ if is_quanto => None,
            (_, Granularity::ColumnGroup(_)) if !is_interleaved => {
                Some("this layout is only for the experts of the architectures that are released in it")
            }
            (_, Granularity::ColumnGroup(size)) if spec.shape[1].is_multiple_of(size) => None,
            (_, Granularity::ColumnGroup(_)) => Some("this format needs a width that is a multiple of 32"),
            _ if is_interleaved => Some("loaders read these experts quantised only from --format mxfp4"),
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
pub fn encode(weights: Vec<(Unencoded, Encoding)>, modules: &Modules) -> Vec<(String, Weight)> {
    let group_of = |(weight, encoding): &(Unencoded, Encoding)| {
        (encoding.codec == Codec::Nvfp4).then(|| modules.scale_group(&weight.source.name))
    };
    let groups: Vec<Option<String>> = weights.iter().map(group_of).collect();
    let mut siblings: BTreeMap<&String, (Vec<Arc<Amax>>, ScaleUse)> = BTreeMap::new();
    for ((weight, encoding), group) in weights.iter().zip(&groups) {
        if let Some(group) = group {
            let (scans, _) = siblings.entry(group).or_insert((Vec::new(), encoding.layout.scale_use));
            scans.push(Arc::new(Amax::new(weight, weight.tensor.spec.values())));
        }
    }
    let share =
        |(group, (scans, scale_use)): (_, (Vec<_>, _))| (group, SharedScale::new(scans.into(), scale_use));
    let global_scales: BTreeMap<&String, SharedScale> = siblings.into_iter().map(share).collect();
    let encode = |((weight, encoding), group): ((Unencoded, Encoding), &Option<String>)| {
        let name = weight.source.name.to_string();
        let global_scale = group.as_ref().map(|group| global_scales[group].clone());
        (name, Weight::Quantized(encode_one(weight, encoding, global_scale)))
    };
    weights.into_iter().zip(&groups).map(encode).collect()
}

fn encode_one(weight: Unencoded, encoding: Encoding, global_scale: Option<SharedScale>) -> Quantized {
    let layout = encoding.layout;
    let float = weight.source.float;
    let shape = weight.tensor.spec.shape.clone();
    let tensors = match encoding.codec {
        Codec::Scaled(rule) => scaled::encode(weight, rule, layout).into(),
        Codec::Grouped(format) if layout.scheme.element == Element::Fp4Transposed => {
            grouped::encode_transposed(weight, format)
        }
        Codec::Grouped(format) => grouped::encode(weight, format),
        Codec::Affine { bits } => affine::encode(weight, bits),
        Codec::Nvfp4 => grouped::encode_nvfp4(weight, global_scale.expect("one for each NVFP4 weight")),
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
