//! Why a weight cannot be decoded.

use ckptforge_engine::Dtype;
use ckptforge_engine::limits::Exceeded;

#[derive(Debug, thiserror::Error)]
pub enum Undecodable {
    #[error("it is empty")]
    Empty,
    #[error("ckptforge does not read {0}")]
    Dtype(Dtype),
    #[error("its global scale is neither one number, nor one for each matrix")]
    GlobalScale,
    #[error("its pre_quant_scale is not one float for each column")]
    ColumnScales,
    #[error("its scales do not fit blocks of {0:?}, and no config gives another size")]
    BlockSize([usize; 2]),
    #[error("it has {0}")]
    TooWide(Exceeded),
    #[error("its shifts are not floats like its scales")]
    Shifts,
    #[error("its codes and its scales do not fit each other")]
    Mismatch,
    #[error("quanto does not store the shape of a packed weight; pass the original model as --shapes")]
    UnknownShape,
}
