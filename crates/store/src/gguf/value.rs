//! The typed values of a GGUF's keys.

use std::fmt;

/// A file's keys, in its order.
pub type Keys = indexmap::IndexMap<String, Value>;

/// Defines the types of values, so that the numbers are listed only once.
macro_rules! values {
    ($($variant:ident($number:ty) = $id:literal),*) => {
        /// The type of a value, with its number in the file. Arrays do not nest, so an array has no type here.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ValueType {
            $($variant = $id,)*
            Bool = 7,
            String = 8,
        }

        /// llama.cpp checks the type of each key, so `U32(1)` is not `I32(1)`.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $($variant($number),)*
            Bool(bool),
            String(String),
            Array(Array),
        }

        $(impl From<$number> for Value {
            fn from(number: $number) -> Value {
                Value::$variant(number)
            }
        })*

        impl ValueType {
            pub(super) fn of_id(id: u32) -> Option<ValueType> {
                [$(ValueType::$variant,)* ValueType::Bool, ValueType::String].into_iter().find(|kind| *kind as u32 == id)
            }

            /// The bytes of one value. A string has its length in eight bytes, and then so many.
            pub(super) fn size(self) -> Option<usize> {
                match self {
                    $(ValueType::$variant => Some(size_of::<$number>()),)*
                    ValueType::Bool => Some(1),
                    ValueType::String => None,
                }
            }

            /// The value that has these `bytes`. Those of a string are without its length.
            pub(super) fn decode(self, bytes: &[u8]) -> Value {
                match self {
                    $(ValueType::$variant => Value::$variant(<$number>::from_le_bytes(bytes.as_chunks().0[0])),)*
                    ValueType::Bool => Value::Bool(bytes[0] != 0),
                    ValueType::String => Value::String(String::from_utf8_lossy(bytes).into_owned()),
                }
            }
        }

        impl Value {
            /// The value's type, or `None` for an array.
            pub fn kind(&self) -> Option<ValueType> {
                match self {
                    $(Value::$variant(_) => Some(ValueType::$variant),)*
                    Value::Bool(_) => Some(ValueType::Bool),
                    Value::String(_) => Some(ValueType::String),
                    Value::Array(_) => None,
                }
            }

            /// Any number as a float.
            pub fn as_f64(&self) -> Option<f64> {
                match self {
                    $(Value::$variant(number) => Some(*number as f64),)*
                    _ => None,
                }
            }

            /// Appends the value as a file has it, without its type.
            fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Value::$variant(number) => out.extend(number.to_le_bytes()),)*
                    Value::Bool(flag) => out.push(u8::from(*flag)),
                    Value::String(text) => encode_text(text, out),
                    Value::Array(array) => {
                        out.extend((array.kind as u32).to_le_bytes());
                        out.extend((array.len as u64).to_le_bytes());
                        out.extend(array.bytes.iter());
                    }
                }
            }
        }

        impl fmt::Display for Value {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                match self {
                    $(Value::$variant(number) => number.fmt(formatter),)*
                    Value::Bool(flag) => flag.fmt(formatter),
                    Value::String(text) => text.fmt(formatter),
                    Value::Array(array) => write!(formatter, "{array:?}"),
                }
            }
        }
    };
}

values!(
    U8(u8) = 0,
    I8(i8) = 1,
    U16(u16) = 2,
    I16(i16) = 3,
    U32(u32) = 4,
    I32(i32) = 5,
    F32(f32) = 6,
    U64(u64) = 10,
    I64(i64) = 11,
    F64(f64) = 12
);

/// The number that marks an array in a file.
pub(super) const ARRAY: u32 = 9;

pub(super) fn encode_text(text: &str, out: &mut Vec<u8>) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

impl Value {
    /// Appends the value as a key has it.
    pub(super) fn encode_with_type(&self, out: &mut Vec<u8>) {
        out.extend(self.kind().map_or(ARRAY, |kind| kind as u32).to_le_bytes());
        self.encode(out);
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Value::String(text) = self { Some(text) } else { None }
    }

    pub fn as_bool(&self) -> Option<bool> {
        if let Value::Bool(flag) = self { Some(*flag) } else { None }
    }

    pub fn as_array(&self) -> Option<&Array> {
        if let Value::Array(array) = self { Some(array) } else { None }
    }

    /// An integer of any width that is not negative.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Value::U64(number) => Some(number),
            Value::I64(number) => number.try_into().ok(),
            Value::F32(_) | Value::F64(_) => None,
            _ => self.as_f64().filter(|number| *number >= 0.0).map(|number| number as u64),
        }
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Value {
        Value::Bool(flag)
    }
}

impl From<String> for Value {
    fn from(text: String) -> Value {
        Value::String(text)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Value {
        Value::String(text.into())
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Value {
        Value::Array(array)
    }
}

/// Values of one type. They are held as a file has them, since a vocabulary has hundreds of thousands, and a clone
/// shares them.
#[derive(Clone, PartialEq)]
pub struct Array {
    pub(super) kind: ValueType,
    pub(super) len: usize,
    pub(super) bytes: std::sync::Arc<Vec<u8>>,
}

impl Array {
    /// Panics if one of `values` is not of the type `kind`.
    pub fn new(kind: ValueType, values: impl IntoIterator<Item = impl Into<Value>>) -> Array {
        let mut bytes = Vec::new();
        let mut len = 0;
        for value in values {
            let value = value.into();
            assert_eq!(value.kind(), Some(kind), "an array holds one type");
            value.encode(&mut bytes);
            len += 1;
        }
        bytes.shrink_to_fit();
        Array { kind, len, bytes: bytes.into() }
    }

    pub fn kind(&self) -> ValueType {
        self.kind
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = Value> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let size = match self.kind.size() {
                Some(size) => size,
                None => u64::from_le_bytes(rest.split_off(..8)?.as_chunks().0[0]) as usize,
            };
            Some(self.kind.decode(rest.split_off(..size)?))
        })
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "[{} of {:?}]", self.len, self.kind)
    }
}
