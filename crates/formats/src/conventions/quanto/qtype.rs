//! quanto's names for the types of its codes.

use ckptforge_engine::Dtype::{F8_E4M3, F8_E4M3FNUZ, F8_E5M2};

use crate::scheme::Element;
use crate::weight::Quantized;

pub const NAME: &str = "quanto";

/// The qtype of what is not quantised.
pub const NONE: &str = "none";

/// The name that a map gives to the codes of a quanto weight.
pub(crate) fn qtype(weight: &Quantized) -> &'static str {
    match (weight.scheme.element, weight.codes().spec.dtype) {
        (Element::Unsigned { bits: 2 }, _) => "qint2",
        (Element::Unsigned { .. }, _) => "qint4",
        (_, F8_E4M3) => "qfloat8_e4m3fn",
        (_, F8_E5M2) => "qfloat8_e5m2",
        (_, F8_E4M3FNUZ) => "qfloat8_e4m3fnuz",
        _ => "qint8",
    }
}
