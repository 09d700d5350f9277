//! Plain weights as the lazy tensors that store them quantised.

mod affine;
mod amax;
mod grouped;
mod int4;
mod moved;
mod scaled;
mod source;
mod transposed;

use std::sync::Arc;

use ckptforge_codec::Float;
use ckptforge_codec::grouped::Grouped;
use ckptforge_codec::integer::Int4Rule;
use ckptforge_codec::scaled::Rule;
use ckptforge_engine::{Shape, Spec};

pub(crate) use self::affine::{GROUP_SIZES, group_size};
use self::amax::Amax;
use self::grouped::SharedScale;
pub use self::moved::move_codes;
pub use self::source::{BYTE_CODES, Source, Unencoded, refuse_to_encode};
use crate::convention::Made;
use crate::conventions::{self, comfy};
use crate::decode::View;
use crate::layout::Layout;
use crate::modules::Modules;
use crate::scheme::{Element, Granularity, Scheme};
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
    Int4(Int4Rule),
    /// INT8 with a scale for each row, after each run of so many values is rotated.
    RotatedInt8(usize),
}

impl Encoding {
    /// Whether importance can choose better scales for it.
    pub fn takes_importance(self) -> bool {
        matches!(
            self.codec,
            Codec::Nvfp4 | Codec::Int4(_) | Codec::Grouped(Grouped::Mxfp4(_) | Grouped::Nf3(_))
        )
    }

    pub fn scheme(self) -> Scheme {
        match self.codec {
            Codec::Int4(Int4Rule { group, is_symmetric }) => {
                Scheme::new(Element::Integer { bits: 4, is_symmetric }, Granularity::Group(group))
            }
            Codec::Affine { bits } => Scheme { element: Element::Unsigned { bits }, ..self.layout.scheme },
            _ => self.layout.scheme,
        }
    }

    /// Why a tensor cannot be stored in this way, if it cannot. `stack` is set for a stack of experts.
    pub fn objection(self, spec: &Spec, stack: Option<&Stack>) -> Option<&'static str> {
        /// A band of rows is held in memory whole.
        const MAX_BAND_WIDTH: usize = 1 << 16;
        let is_interleaved = matches!(stack, Some(Stack::Interleaved));
        let is_transposed = matches!(stack, Some(Stack::Divisible(division)) if division.is_transposed);
        let width = spec.shape.iter().rev().nth(usize::from(is_transposed)).copied().unwrap_or(0);
        let granularity = self.scheme().granularity;
        let is_int4 = matches!(self.codec, Codec::Int4(_));
        let is_tiled = comfy::is_tiled(self.layout);
        let is_comfy = self.layout.convention == comfy::NAME;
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
            _ if spec.shape.len() != 2
                && (stack.is_none() || is_comfy || (is_int4 && matches!(stack, Some(Stack::Whole)))) =>
            {
                Some("this format takes only the matrix of a Linear")
            }
            (Codec::Int4(rule), _) if width % rule.group != 0 => {
                Some("its width is no multiple of the --group-size")
            }
            (Codec::RotatedInt8(size), _) if width % size != 0 => {
                Some("its width is no multiple of the --group-size")
            }
            (_, Granularity::Group(size)) if is_tiled && !spec.shape[0].is_multiple_of(size) => {
                Some("ComfyUI would pad its rows, and the file could not say how many it had")
            }
            (_, Granularity::Group(16)) if width % 16 != 0 => {
                Some("this format needs a width that is a multiple of 16")
            }
            (_, Granularity::Group(32)) if width % 32 != 0 => {
                Some("this format needs a width that is a multiple of 32")
            }
            _ if width > MAX_BAND_WIDTH && (granularity.block().is_some() || is_int4 || is_tiled) => {
                Some("it is wider than 65,536")
            }
            _ => None,
        }
    }
}

/// Quantises weights to which their encodings have no objection. They come together, because a server
/// that fuses siblings keeps one global scale for them all.
pub fn encode(
    mut weights: Vec<(Unencoded, Encoding)>,
    modules: &Modules,
) -> impl Iterator<Item = (Arc<str>, Weight)> + use<> {
    /// After so many weights, the list gives back the memory that they took.
    const STEP: usize = 1 << 12;
    let mut global_scales = global_scales(&weights, modules);
    weights.reverse();
    std::iter::from_fn(move || {
        let (weight, encoding) = weights.pop()?;
        let global_scale = if encoding.codec == Codec::Nvfp4 { global_scales.pop() } else { None };
        if weights.len().is_multiple_of(STEP) {
            weights.shrink_to_fit();
            global_scales.shrink_to_fit();
        }
        Some((weight.source.name.clone(), Weight::Quantized(encode_one(weight, encoding, global_scale))))
    })
}

/// The global scale of each NVFP4 weight, the last weight's first.
fn global_scales(weights: &[(Unencoded, Encoding)], modules: &Modules) -> Vec<SharedScale> {
    let weights = Vec::from_iter(weights.iter().rev().filter(|(_, encoding)| encoding.codec == Codec::Nvfp4));
    let group_of = |(weight, encoding): &&(Unencoded, Encoding)| {
        let name = &weight.source.name;
        // ComfyUI fuses nothing.
        if *encoding.layout == comfy::NVFP4 { name.to_string() } else { modules.scale_group(name) }
    };
    let mut groups: Vec<(String, usize)> = weights.iter().map(group_of).zip(0..).collect();
    groups.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
    let mut scales = vec![None; weights.len()];
    for siblings in groups.chunk_by(|a, b| a.0 == b.0) {
        let scan =
            |(_, at): &(String, usize)| Amax::new(&weights[*at].0, weights[*at].0.tensor.spec.values());
        let scale_use = weights[siblings[0].1].1.layout.scale_use;
        let scale = SharedScale::new(siblings.iter().map(scan).collect(), scale_use);
        for (_, at) in siblings {
            scales[*at] = Some(scale.clone());
        }
    }
    scales.into_iter().map(|scale| scale.expect("each weight is in a group")).collect()
}

fn encode_one(weight: Unencoded, encoding: Encoding, global_scale: Option<SharedScale>) -> Quantized {
    let layout = encoding.layout;
    let mut made = Made { float: weight.source.float, view: View::Plain };
    let spec = weight.tensor.spec.clone();
    let tensors: Vec<_> = match encoding.codec {
        Codec::Scaled(rule) => scaled::encode(weight, rule, layout).into(),
        Codec::Grouped(format) if layout.scheme.element == Element::Fp4Transposed => {
            transposed::encode(&weight, format)
                .unwrap_or_else(|| grouped::encode_transposed(weight, format, layout))
        }
        Codec::Grouped(format) => grouped::encode(weight, format, layout),
        Codec::Affine { bits } => affine::encode(weight, bits),
        Codec::Nvfp4 => {
            grouped::encode_nvfp4(weight, global_scale.expect("one for each NVFP4 weight"), layout)
        }
        Codec::Int4(rule) => int4::encode(weight, rule),
        Codec::RotatedInt8(size) => {
            made.view = View::Rotated(size);
            let source = Source { float: Float::F32, ..weight.source };
            scaled::encode(
                Unencoded { source, tensor: made.view.apply(&weight.tensor) },
                Rule::ComfyInt8,
                layout,
            )
            .into()
        }
    };
    let mut pieces = Vec::with_capacity(tensors.len());
    pieces.extend(
        layout.slots.iter().zip(tensors).map(|(slot, tensor)| Piece { purpose: slot.purpose, tensor }),
    );
    let mut quantized =
        Quantized { scheme: encoding.scheme(), ..Quantized::new(layout, &spec.shape, pieces) };
    if let Codec::Affine { .. } = encoding.codec {
        quantized.unpacked_shape = Some(quantized.shape.clone());
        quantized.shape = Shape::new(&quantized.codes().spec.shape);
    }
    conventions::of(layout).complete(&mut quantized, made);
    quantized
}
