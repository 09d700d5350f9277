//! A plain weight on its way through a codec.

use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::grouped::Unencodable;
use ckptforge_codec::ruin::{Encoded, RuinCheck};
use ckptforge_codec::{Float, Number};
use ckptforge_engine::{Buffer, Dtype, Error, Prepared, Result, RunDiagnostics, Tensor};

use crate::error::FormatError;
use crate::imatrix::Columns;

/// Codes take at most half the bytes of their values, so an encoder reads blocks twice the usual size. Small writes
/// cost more for each byte.
pub(super) const BLOCK_FACTOR: u64 = 2;

/// The dtypes whose elements are one code each.
pub const BYTE_CODES: [(Dtype, Number); 4] = [
    (Dtype::F8_E4M3, Number::E4m3),
    (Dtype::F8_E5M2, Number::E5m2),
    (Dtype::F8_E4M3FNUZ, Number::E4m3Fnuz),
    (Dtype::I8, Number::Int8),
];

/// What every block of a weight's encoding needs to know about it.
#[derive(Clone)]
pub struct Source {
    pub name: Arc<str>,
    pub float: Float,
    /// How many values the whole weight has.
    pub values: u64,
    pub diagnostics: RunDiagnostics,
    /// The statistics that choose its scales, if there are any.
    pub importance: Option<Arc<Columns>>,
}

/// A weight and the tensor that holds its values.
pub struct Unencoded {
    pub source: Source,
    pub tensor: Tensor,
}

impl Source {
    /// Records what one block's encoding shows of harm to the weight.
    pub(super) fn report(&self, check: RuinCheck) {
        self.diagnostics.add_ruin_check(&self.name, "quantising", self.values, check);
    }

    pub(super) fn block<'a>(&self, values: &'a [u8], codes: &'a [u8]) -> Encoded<'a> {
        Encoded { float: self.float, values, codes }
    }

    pub(super) fn refuse(&self, why: impl Into<Unencodable>) -> Error {
        refuse_to_encode(&self.name, why.into())
    }
}

/// The bytes of the units in `range`, which have `unit` values each.
pub(super) fn read_units(values: &Prepared, range: Range<u64>, unit: usize) -> Result<Buffer> {
    values.read_values(range.start * unit as u64..range.end * unit as u64)
}

pub fn refuse_to_encode(name: &str, why: Unencodable) -> Error {
    Error::rejected(FormatError::Unencodable { name: name.into(), why })
}

/// Codes narrower than a byte are packed into U8.
pub(super) fn dtype_of_codes(number: Number) -> Dtype {
    BYTE_CODES.iter().find(|(_, known)| *known == number).map_or(Dtype::U8, |(dtype, _)| *dtype)
}
