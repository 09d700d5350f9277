//! The GGUF container: typed keys, tensor types, headers and splits. What the keys mean is no concern of this crate.

mod read;
mod tensor_type;
mod value;

pub use self::read::{GgufFile, GgufTensor};
pub use self::tensor_type::TensorType;
pub use self::value::{Array, Keys, Value, ValueType};
