//! What can go wrong with a file, and what to do about it.

mod dcp;
mod fault;
mod hub;
mod names;
mod tensor;
mod torch;

pub use self::dcp::{DcpFault, ShardFault};
pub use self::fault::{Error, Fault, Result};
pub(crate) use self::fault::{changed, failed, unreadable};
pub use self::hub::HubFault;
pub use self::names::{clipped, clipped_to, some_of};
pub use self::tensor::TensorFault;
pub use self::torch::{TorchFault, UnsupportedTensor};
