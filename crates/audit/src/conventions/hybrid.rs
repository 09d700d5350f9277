//! A ModelOpt block with a `hybrid_bit_map`, as the NF3 loaders read it.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::json;

use super::modelopt::{self, Scheme};
use crate::block::{Block, Declared, parse, skip_unknown_keys};
use crate::findings::{Fault, Findings, clipped};
use crate::model::{Model, Module};
use crate::roles::Expert;
use crate::weight::{Layout, Weight};

const BIT_MAP: &str = "hybrid_bit_map";
const NF3_BITS: u8 = 3;
const KEPT_BITS: u8 = 4;
const KEPT_MXFP4: &str = "mxfp4_e8m0k32";

#[derive(Deserialize)]
struct Config<'a> {
    /// For each layer, the bits of each expert.
    #[serde(borrow)]
    hybrid_bit_map: BTreeMap<&'a str, Vec<u8>>,
    kept_format: Option<&'a str>,
}

/// What the loader expects of a quantised module.
#[derive(Clone, Copy)]
enum Expected {
    /// The module is in `ignore`, and the loader tells its MXFP8 from the dtypes alone.
    DenseTier,
    /// The bit map gives its expert this many bits.
    Bits(u8),
    /// The bit map does not cover the module, so it is NVFP4 whatever the kept format.
    Unmapped,
}

pub(super) fn is_hybrid(block: &Block) -> bool {
    !block.value[BIT_MAP].is_null()
}

pub(super) fn check(block: &Block, model: &Model) -> Result<Findings, Fault> {
    let config: Config = parse(&block.value)?;
    config.validate(parse(&block.value)?)?;
    let skipped = modelopt::skip_list(block)?;
    let declared = |module: &Module| {
        let is_dense_tier = |weight: &Weight| matches!(weight.layout, Layout::Mxfp8 | Layout::EarlyHybrid);
        let expert = Expert::of(module.name);
        match skipped.declared(module, model) {
            Some(Declared::Plain)
                if expert.is_none() && module.weight.as_ref().is_some_and(is_dense_tier) =>
            {
                Declared::ByName(Expected::DenseTier)
            }
            Some(declared) => declared,
            None => Declared::IfLinear(
                expert.and_then(|expert| config.bits(expert)).map_or(Expected::Unmapped, Expected::Bits),
            ),
        }
    };
    let compared = block.compare(model, declared, |expected, weight| config.fits(expected, weight));
    let mut findings = block.unless_given_up(skipped.has_given_up(), compared);
    skip_unknown_keys(&block.value, &modelopt::KEYS, &block.place, &mut findings);

    let counts = expert_counts(model);
    for (layer, bits) in &config.hybrid_bit_map {
        if counts.get(layer) != Some(&bits.len()) {
            findings.fault_in(&block.place, Fault::ExpertCount, &clipped(layer));
        }
    }
    Ok(findings)
}

fn expert_counts<'a>(model: &Model<'a>) -> HashMap<&'a str, usize> {
    let mut counts = HashMap::new();
    for expert in model.modules.iter().filter_map(|module| Expert::of(module.name)) {
        if let Some(layer) = expert.layer {
            let count: &mut usize = counts.entry(layer).or_default();
            *count = expert.number.saturating_add(1).max(*count);
        }
    }
    counts
}

impl Config<'_> {
    fn validate(&self, scheme: Scheme) -> Result<(), Fault> {
        if scheme.quant_algo != Some("NVFP4") {
            return Err(Fault::wrong_value("quant_algo", json!(scheme.quant_algo), "NVFP4 in a hybrid"));
        }
        if let Some(size) = scheme.group_size.filter(|size| *size != 16) {
            return Err(Fault::wrong_value("group_size", size, "16 in a hybrid"));
        }
        if let Some(format) = self.kept_format.filter(|format| !["nvfp4", KEPT_MXFP4].contains(format)) {
            return Err(Fault::wrong_value("kept_format", format, "nvfp4 or mxfp4_e8m0k32"));
        }
        if self.hybrid_bit_map.is_empty() {
            return Err(Fault::wrong_value(BIT_MAP, "{}", "at least one layer"));
        }
        match self.hybrid_bit_map.values().flatten().find(|bits| ![NF3_BITS, KEPT_BITS].contains(bits)) {
            Some(bits) => Err(Fault::wrong_value(BIT_MAP, bits, "3 or 4 for each expert")),
            None => Ok(()),
        }
    }

    fn bits(&self, expert: Expert) -> Option<u8> {
        self.hybrid_bit_map.get(expert.layer?)?.get(expert.number).copied()
    }

    fn fits(&self, expected: Expected, weight: &Weight) -> Result<(), Fault> {
        let kept =
            if self.kept_format == Some(KEPT_MXFP4) { Layout::ModelOptMxfp4 } else { Layout::ModelOptNvfp4 };
        match expected {
            Expected::DenseTier => Ok(()),
            Expected::Bits(NF3_BITS) => weight.require(weight.layout == Layout::Nf3, BIT_MAP, NF3_BITS),
            Expected::Bits(bits) => {
                weight.require(weight.layout != Layout::Nf3, BIT_MAP, bits)?;
                weight.require(weight.layout == kept, "kept_format", self.kept_format.unwrap_or("nvfp4"))
            }
            Expected::Unmapped => {
                weight.require(weight.layout == Layout::ModelOptNvfp4, "quant_algo", "NVFP4")
            }
        }
    }
}
