//! The errors of the CUDA driver and of the kernels' inputs.

use std::path::PathBuf;

use ckptforge_engine::Error;

use crate::api::{LoadError, Status};

#[derive(Debug, thiserror::Error)]
pub(crate) enum GpuError {
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(
        "libcuda.so.1 is the toolkit's stub, and no CUDA driver: take its `stubs` folder out of LD_LIBRARY_PATH"
    )]
    Stub,
    #[error("the CUDA driver finds no device: check nvidia-smi and CUDA_VISIBLE_DEVICES")]
    NoDevice,
    #[error("CUDA is out of memory while {0}: free some, or choose another GPU with CUDA_VISIBLE_DEVICES")]
    OutOfMemory(String),
    #[error(
        "CUDA cannot load the kernels ({0}): they need a driver for CUDA 12.1, and a GPU of sm_70 or later"
    )]
    Unloadable(Status),
    #[error("CUDA failed while {doing}: {status}")]
    Failed { doing: String, status: Status },
    #[error("{}: {problem}; --official-ptx takes decode.ptx from the dfloat11 package", path.display())]
    NotOfficial { path: PathBuf, problem: PtxProblem },
    #[error("the device cannot take {0}")]
    Unsuitable(&'static str),
}

/// Why a file cannot serve as dfloat11's kernel.
#[derive(Debug, thiserror::Error)]
pub(crate) enum PtxProblem {
    #[error(transparent)]
    Unreadable(std::io::Error),
    #[error("it is not PTX with the DF11 kernel's entry")]
    NoEntry,
    #[error("the driver cannot compile it")]
    Uncompilable,
}

impl From<GpuError> for Error {
    fn from(error: GpuError) -> Error {
        match error {
            GpuError::NotOfficial { .. } | GpuError::Unsuitable(_) => Error::rejected(error),
            _ => Error::System(error.into()),
        }
    }
}

pub(crate) trait Doing<T> {
    /// Turns a driver's error into one that says what the call was for, such as "allocating device memory".
    fn doing(self, doing: &str) -> Result<T, GpuError>;
}

impl<T> Doing<T> for Result<T, Status> {
    fn doing(self, doing: &str) -> Result<T, GpuError> {
        self.map_err(|status| match status {
            Status::NO_DEVICE => GpuError::NoDevice,
            Status::STUB_LIBRARY => GpuError::Stub,
            Status::OUT_OF_MEMORY => GpuError::OutOfMemory(doing.into()),
            _ => GpuError::Failed { doing: doing.into(), status },
        })
    }
}
