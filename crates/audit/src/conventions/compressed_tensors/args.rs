//! `QuantizationArgs`, with the defaults and the rules of compressed-tensors 0.20.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::findings::Fault;
use crate::granularity::Granularity;

pub(super) const KEYS: [&str; 12] = [
    "num_bits",
    "type",
    "symmetric",
    "group_size",
    "strategy",
    "block_structure",
    "dynamic",
    "actorder",
    "scale_dtype",
    "zp_dtype",
    "observer",
    "observer_kwargs",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strategy {
    Tensor,
    Channel,
    Group,
    TensorGroup,
    Block,
    Token,
}

#[derive(Debug, Deserialize)]
#[serde(default)]
pub(super) struct Args {
    pub num_bits: usize,
    #[serde(rename = "type")]
    pub element: String,
    pub symmetric: bool,
    pub group_size: Option<i64>,
    pub strategy: Option<String>,
    /// `[rows, columns]`, or the older `"128x128"`.
    pub block_structure: Value,
    /// A boolean, or `"local"`.
    pub dynamic: Value,
    pub scale_dtype: Option<String>,
}

impl Default for Args {
    fn default() -> Args {
        Args {
            num_bits: 8,
            element: "int".into(),
            symmetric: true,
            group_size: None,
            strategy: None,
            block_structure: Value::Null,
            dynamic: false.into(),
            scale_dtype: None,
        }
    }
}

impl Args {
    pub fn is_float(&self) -> bool {
        self.element.eq_ignore_ascii_case("float")
    }

    pub fn is_dynamic(&self) -> bool {
        self.dynamic != false
    }

    /// The strategy, which the library infers from `group_size` if it is not stated.
    pub fn strategy(&self) -> Result<Strategy, Fault> {
        let stated = self.strategy.as_ref().map(|name| name.to_ascii_lowercase());
        match (stated.as_deref(), self.group_size) {
            (Some("tensor"), _) | (None, None) => Ok(Strategy::Tensor),
            (Some("channel"), _) | (None, Some(-1)) => Ok(Strategy::Channel),
            (Some("group"), _) | (None, Some(_)) => Ok(Strategy::Group),
            (Some("tensor_group"), _) => Ok(Strategy::TensorGroup),
            (Some("block"), _) => Ok(Strategy::Block),
            (Some("token"), _) => Ok(Strategy::Token),
            (Some(other), _) => {
                Err(Fault::wrong_value("strategy", other, "a strategy of compressed-tensors"))
            }
        }
    }

    /// Applies the rules by which the library refuses a config, and returns which values share a scale.
    pub fn validate(&self) -> Result<Granularity, Fault> {
        if !self.is_float() && !self.element.eq_ignore_ascii_case("int") {
            return Err(Fault::wrong_value("type", &self.element, "int or float"));
        }
        if self.is_float() && ![4, 6, 8].contains(&self.num_bits) {
            return Err(Fault::wrong_value("num_bits", self.num_bits, "4, 6 or 8 for floats"));
        }
        let strategy = self.strategy()?;
        let is_local = self.dynamic == "local" && strategy == Strategy::TensorGroup;
        if !self.dynamic.is_boolean() && !is_local {
            return Err(Fault::wrong_value("dynamic", &self.dynamic, "a boolean, or local for tensor_group"));
        }
        if strategy == Strategy::Token && !self.is_dynamic() {
            return Err(Fault::wrong_value("dynamic", false, "true for the strategy token"));
        }
        let is_grouped = matches!(strategy, Strategy::Group | Strategy::TensorGroup);
        let group_size = self.group_size.and_then(|size| usize::try_from(size).ok()).filter(|size| *size > 0);
        if is_grouped != group_size.is_some() {
            let expected = "a positive size for the group strategies, and none for the others";
            return Err(Fault::wrong_value("group_size", json!(self.group_size), expected));
        }
        match (strategy, self.block_sides(), group_size) {
            (Strategy::Block, Some([rows, columns]), _) => Ok(Granularity::Block { rows, columns }),
            _ if strategy == Strategy::Block || !self.block_structure.is_null() => {
                let expected = "two sizes for the strategy block, and none for the others";
                Err(Fault::wrong_value("block_structure", &self.block_structure, expected))
            }
            (_, _, Some(size)) => Ok(Granularity::Group(size)),
            (Strategy::Tensor, ..) => Ok(Granularity::Tensor),
            _ => Ok(Granularity::Channel),
        }
    }

    fn block_sides(&self) -> Option<[usize; 2]> {
        match self.block_structure.as_str().and_then(|text| text.split_once('x')) {
            Some((rows, columns)) => Some([rows.parse().ok()?, columns.parse().ok()?]),
            None => Deserialize::deserialize(&self.block_structure).ok(),
        }
    }
}
