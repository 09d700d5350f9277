//! A weight is one value, however many tensors store it.

use std::sync::Arc;

use ckptforge_engine::{Shape, Tensor};

use crate::decode::{Canonical, Undecodable};
use crate::layout::{Layout, Purpose};
use crate::scheme::Scheme;

#[derive(Clone)]
pub enum Weight {
    /// One tensor that holds its own values.
    Plain(Tensor),
    Quantized(Quantized),
    /// Tensors that belong together in a way that ckptforge does not understand. They can be copied
    /// and renamed, and nothing else.
    Opaque(Box<Opaque>),
    /// A tensor that serves the quantisation and is no parameter, such as a KV cache's scale.
    Auxiliary(Tensor),
}

#[derive(Clone)]
pub struct Quantized {
    pub layout: &'static Layout,
    pub scheme: Scheme,
    /// The shape that the weight has unquantised, or that of its codes if they do not keep its rows.
    pub shape: Shape,
    /// The unquantised shape, where the codes do not tell it and a manifest or the encoder does.
    pub unpacked_shape: Option<Shape>,
    /// The codes, their scales, then any others. The layout has a name for each.
    pub pieces: Vec<Piece>,
    /// Absent if the pieces hold plain rows of codes and scales, as the scheme describes them.
    pub unpacker: Option<Unpacker>,
}

/// Brings the pieces of a weight into plain order. A convention makes it, with whatever the file said of the weight.
/// Every weight has room for one, and the box halves that room.
#[derive(Clone)]
pub struct Unpacker(pub(crate) Arc<Box<Unpack>>);

/// It takes the weight's name, for errors.
pub(crate) type Unpack = dyn Fn(&str, &Quantized) -> Result<Canonical, Undecodable> + Send + Sync;

impl PartialEq for Unpacker {
    fn eq(&self, other: &Unpacker) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// One tensor of a quantised weight.
#[derive(Clone)]
pub struct Piece {
    pub purpose: Purpose,
    pub tensor: Tensor,
}

#[derive(Clone)]
pub struct Opaque {
    /// The layout that the names resemble, if any.
    pub layout: Option<&'static Layout>,
    pub shape: Vec<usize>,
    /// By their full names, with the codes first.
    pub tensors: Vec<(String, Tensor)>,
    pub cause: Cause,
}

/// Why a weight is opaque.
#[derive(Clone)]
pub enum Cause {
    /// It has a known layout's tensors, and cannot be decoded for this reason.
    Unread(String),
    /// These tensors lie beside it, and no layout accounts for them.
    Companions(Vec<String>),
    /// These tensors are named like parts of a layout, but the other parts are missing or do not fit.
    Incomplete(Vec<String>),
    /// The file says this of the weight, and ckptforge does not know what it means.
    Marker(String),
}

impl Weight {
    /// The shape that the weight has unquantised, as far as its tensors tell.
    pub fn shape(&self) -> &[usize] {
        match self {
            Weight::Plain(tensor) | Weight::Auxiliary(tensor) => &tensor.spec.shape,
            Weight::Quantized(weight) => &weight.shape,
            Weight::Opaque(weight) => &weight.shape,
        }
    }

    pub fn plain(&self) -> Option<&Tensor> {
        match self {
            Weight::Plain(tensor) => Some(tensor),
            _ => None,
        }
    }

    pub fn quantized(&self) -> Option<&Quantized> {
        match self {
            Weight::Quantized(weight) => Some(weight),
            _ => None,
        }
    }

    /// The name of the weight's layout in reports and manifests.
    pub fn layout_name(&self) -> Option<&'static str> {
        match self {
            Weight::Plain(_) | Weight::Auxiliary(_) => None,
            Weight::Quantized(weight) => Some(weight.layout.name),
            Weight::Opaque(weight) => match (&weight.cause, weight.layout) {
                (Cause::Unread(_), Some(layout)) => Some(layout.name),
                _ => Some("unknown"),
            },
        }
    }

    /// The tensors that store the weight, with the codes first.
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Weight::Plain(tensor) | Weight::Auxiliary(tensor) => vec![tensor],
            Weight::Quantized(weight) => weight.pieces.iter().map(|piece| &piece.tensor).collect(),
            Weight::Opaque(weight) => weight.tensors.iter().map(|(_, tensor)| tensor).collect(),
        }
    }

    /// The names of those tensors, for a weight called `name`.
    pub fn tensor_names(&self, name: &str) -> Vec<String> {
        match self {
            Weight::Plain(_) | Weight::Auxiliary(_) => vec![name.into()],
            Weight::Quantized(weight) => {
                weight.pieces.iter().map(|piece| piece.name(weight.layout, name)).collect()
            }
            Weight::Opaque(weight) => weight.tensors.iter().map(|(name, _)| name.clone()).collect(),
        }
    }

    /// The tensors under their names, for a weight called `name`.
    pub fn into_tensors(self, name: &str) -> Vec<(String, Tensor)> {
        match self {
            Weight::Plain(tensor) | Weight::Auxiliary(tensor) => vec![(name.into(), tensor)],
            Weight::Quantized(Quantized { layout, pieces, .. }) => {
                pieces.into_iter().map(|piece| (piece.name(layout, name), piece.tensor)).collect()
            }
            Weight::Opaque(weight) => weight.tensors,
        }
    }

    pub fn bytes(&self) -> u64 {
        match self {
            Weight::Plain(tensor) | Weight::Auxiliary(tensor) => tensor.spec.bytes(),
            _ => self.tensors().iter().map(|tensor| tensor.spec.bytes()).sum(),
        }
    }
}

impl Quantized {
    pub(crate) fn new(layout: &'static Layout, shape: impl AsRef<[usize]>, pieces: Vec<Piece>) -> Quantized {
        let shape = Shape::new(shape);
        Quantized { layout, scheme: layout.scheme, shape, unpacked_shape: None, pieces, unpacker: None }
    }

    pub(crate) fn unpack_by(
        &mut self,
        unpack: impl Fn(&str, &Quantized) -> Result<Canonical, Undecodable> + Send + Sync + 'static,
    ) {
        self.unpacker = Some(Unpacker(Arc::new(Box::new(unpack))));
    }

    pub(crate) fn tensors_are_empty(&self) -> bool {
        self.codes().spec.values() == 0 || self.scales().spec.values() == 0
    }

    /// The shape that the weight has unquantised, as far as that is known.
    pub fn full_shape(&self) -> &[usize] {
        self.unpacked_shape.as_deref().unwrap_or(&self.shape)
    }

    /// The first bytes of a small piece, such as a marker.
    pub(crate) fn read_small(&self, purpose: Purpose) -> ckptforge_engine::Result<Option<Vec<u8>>> {
        /// Such a piece holds a shape or a small JSON object, so no more than this is read.
        const MAX_BYTES: u64 = 4096;
        let read =
            |piece: &Tensor| Ok(piece.prepared()?.read(0..piece.spec.bytes().min(MAX_BYTES))?.to_vec());
        self.piece(purpose).map(read).transpose()
    }

    /// Whether it is stored as `layout` says, with that layout's usual size of block or group.
    pub fn is_in(&self, layout: &Layout) -> bool {
        self.layout == layout && self.scheme == layout.scheme && self.piece(Purpose::ColumnScales).is_none()
    }

    pub fn codes(&self) -> &Tensor {
        &self.pieces[0].tensor
    }

    pub fn scales(&self) -> &Tensor {
        &self.pieces[1].tensor
    }

    pub fn piece(&self, purpose: Purpose) -> Option<&Tensor> {
        self.pieces.iter().find(|piece| piece.purpose == purpose).map(|piece| &piece.tensor)
    }

    pub fn push(&mut self, purpose: Purpose, tensor: Tensor) {
        self.pieces.reserve_exact(1);
        self.pieces.push(Piece { purpose, tensor });
    }

    /// Whether the module's inputs have a scale of their own, which only calibration can give.
    pub fn is_calibrated(&self) -> bool {
        self.piece(Purpose::InputScale).is_some()
    }
}

impl Piece {
    fn name(&self, layout: &Layout, weight: &str) -> String {
        layout
            .tensor_name(self.purpose, weight)
            .expect("a weight is only given pieces that its layout can name")
    }
}
