//! The GGUF container: typed keys, tensor types, headers and splits. What the keys mean is no concern of this crate.

mod model;
mod read;
mod record;
pub(crate) mod splits;
mod tensor_type;
mod value;
mod write;

pub use self::model::StoredGguf;
pub use self::read::{GgufFile, GgufTensor};
pub use self::record::Record;
pub use self::tensor_type::TensorType;
pub use self::value::{Array, Keys, Value, ValueType};
pub use self::write::Description;
