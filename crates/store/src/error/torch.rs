//! What can be wrong with a PyTorch file.

use crate::limits::RANK;

const RESAVE: &str = "which is not supported; load it in PyTorch and save it as safetensors";

/// Why a PyTorch file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TorchFault {
    #[error("not a PyTorch file, or a damaged one: {0}; download or copy it again")]
    Damaged(String),
    #[error("it is big-endian, {RESAVE}")]
    BigEndian,
    #[error("it was compressed after PyTorch saved it, {RESAVE}")]
    Recompressed,
    #[error("a storage is of an unknown type, {RESAVE}")]
    UnknownStorage,
    #[error(
        "tensor `{tensor}` {kind}; save it again as an ordinary tensor, or leave it out with `rename --drop`"
    )]
    Tensor { tensor: String, kind: UnsupportedTensor },
    #[error("holds no dictionary of tensors; for a whole model or TorchScript, save its state_dict()")]
    NoTensors,
    #[error(
        "`{0}` is a whole object, such as an nn.Module, whose tensors only its own code can name; save its state_dict(), \
         or leave it out with `rename --drop`"
    )]
    WholeObject(String),
    #[error("two tensors are called `{0}` once their nested keys are joined; save a flat state_dict()")]
    SameName(String),
}

/// Each message continues a sentence that begins with the tensor's name.
#[derive(Debug, thiserror::Error)]
pub enum UnsupportedTensor {
    #[error("is made by {0}")]
    Constructor(String),
    #[error("is sparse")]
    Sparse,
    #[error("is on the meta device, so the file has no values for it")]
    Meta,
    #[error("is described in an unknown way")]
    Arguments,
    #[error("is a negated or conjugated view")]
    LazyView,
    #[error("has more than {} dimensions", RANK.most)]
    Rank,
    #[error("has the type {0}")]
    Dtype(String),
}
