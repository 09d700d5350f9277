//! Whether every declaration and tensor of a model is accounted for.

use std::collections::BTreeMap;

use ckptforge_engine::{Error, Result, clipped, names};

use crate::block::{Block, METHOD_KEY};
use crate::conventions;
use crate::conventions::compressed_tensors::integers;
use crate::error::{FormatError, Unknown};
use crate::model::Model;
use crate::scheme::{Element, Scheme};
use crate::weight::{Cause, Quantized, Weight};

impl Model {
    /// Everything that ckptforge does not understand about the model, its declarations first.
    /// It reads the tensors that are markers.
    pub fn unknowns(&self) -> Result<Vec<Unknown>> {
        let mut unknowns = self.unknown_declarations();
        unknowns.extend(self.unknown_markers()?);
        unknowns.extend(self.unknown_weights());
        Ok(unknowns)
    }

    /// What is unknown or untrue in the markers and maps. It reads the tensors that are markers.
    pub fn unknown_markers(&self) -> Result<Vec<Unknown>> {
        let mut unknowns = Vec::new();
        for convention in conventions::ALL {
            unknowns.extend(convention.unknowns(self)?);
        }
        Ok(unknowns)
    }

    /// Fails, with every cause, unless the model may be decoded and encoded. `verb` is what the user asked for.
    pub fn require_understood(&self, verb: &'static str) -> Result<()> {
        refuse(verb, self.unknowns()?)
    }

    /// Fails unless the plain tensors are known to be no parts of quantised weights. Where weights were
    /// recognised as integers, such as GPTQ's, no setting can make them so.
    pub fn require_plain_is_plain(&self, verb: &'static str) -> Result<()> {
        let mut unknowns = self.unknowns()?;
        let is_unread = |unknown: &Unknown| matches!(unknown, Unknown::Layout { .. });
        if unknowns.iter().any(is_unread) || self.quantized().any(|(_, weight)| has_integers(weight)) {
            unknowns.retain(|unknown| !is_unread(unknown) && !matches!(unknown, Unknown::Settings { .. }));
        }
        refuse(verb, unknowns)
    }

    /// The `quant_method` of the block that loaders prefer.
    pub fn quant_method(&self) -> Option<&str> {
        let block = self.declarations.blocks.first()?;
        block.method().or_else(|| Some(self.declared_convention()?.name()))
    }

    /// What is unknown or untrue in the config blocks. It reads no tensor data.
    pub fn unknown_declarations(&self) -> Vec<Unknown> {
        let mut unknowns = Vec::new();
        let mut schemes = Vec::new();
        for block in &self.declarations.blocks {
            let Some((_, mut reading)) = conventions::read(block) else {
                unknowns.push(unknown_block(block));
                continue;
            };
            if !reading.unknown.is_empty() {
                reading.unknown.sort();
                reading.unknown.dedup();
                unknowns.push(Unknown::Settings { home: block.home.to_string(), settings: reading.unknown });
            }
            schemes.extend(reading.schemes);
        }
        schemes.sort();
        schemes.dedup();
        if unknowns.is_empty() && !schemes.is_empty() {
            unknowns = self.contradictions(&schemes);
        }
        unknowns
    }

    /// The weights whose tensors fit none of the `declared` schemes.
    fn contradictions(&self, declared: &[Scheme]) -> Vec<Unknown> {
        let is_declared = |weight: &Quantized| {
            let scales = &weight.scales().spec;
            let fits = |scheme: &Scheme| {
                let is_packed_so =
                    weight.unpacker.is_some() && scheme.granularity == weight.scheme.granularity;
                scales.values() == 1
                    || is_packed_so
                    || scheme.granularity.admits(&weight.shape, &scales.shape)
            };
            declared.iter().any(|scheme| scheme.element == weight.scheme.element && fits(scheme))
        };
        if self.declarations.is_own_output && self.quantized().any(|(_, weight)| is_declared(weight)) {
            return Vec::new();
        }
        let mut by_layout: BTreeMap<&str, Vec<&String>> = BTreeMap::new();
        for (name, weight) in self.quantized().filter(|(_, weight)| !is_declared(weight)) {
            by_layout.entry(weight.layout.name).or_default().push(name);
        }
        let home = self.declarations.blocks[0].home.to_string();
        let contradiction = |(layout, weights)| Unknown::Contradiction {
            home: home.clone(),
            layout,
            weights: names::fold(weights),
        };
        by_layout.into_iter().map(contradiction).collect()
    }

    /// The opaque weights, by cause. It reads no tensor data.
    pub fn unknown_weights(&self) -> Vec<Unknown> {
        let mut unread: BTreeMap<(&str, &String), Vec<&String>> = BTreeMap::new();
        let mut marked: BTreeMap<&String, Vec<&String>> = BTreeMap::new();
        let mut companions = Vec::new();
        let mut incomplete = Vec::new();
        for (name, weight) in &self.weights {
            let Weight::Opaque(opaque) = weight else { continue };
            match &opaque.cause {
                Cause::Unread(why) => {
                    unread.entry((weight.layout_name().unwrap_or_default(), why)).or_default().push(name)
                }
                Cause::Marker(marker) => marked.entry(marker).or_default().push(name),
                Cause::Companions(names) => companions.extend(names),
                Cause::Incomplete(names) => incomplete.extend(names),
            }
        }
        let mut unknowns = Vec::new();
        for ((layout, why), weights) in unread {
            unknowns.push(Unknown::Layout { layout, why: why.clone(), weights: names::fold(weights) });
        }
        for (marker, weights) in marked {
            unknowns.push(Unknown::Marker { marker: marker.clone(), weights: names::fold(weights) });
        }
        if !companions.is_empty() {
            unknowns.push(Unknown::Companions(names::fold(companions)));
        }
        if !incomplete.is_empty() {
            unknowns.push(Unknown::Incomplete(names::fold(incomplete)));
        }
        unknowns
    }
}

/// Whether the codes are integers or levels, in a layout that is not quanto's.
fn has_integers(weight: &Quantized) -> bool {
    matches!(weight.scheme.element, Element::Integer { .. } | Element::Level)
        || *weight.layout == integers::INT8
}

fn unknown_block(block: &Block) -> Unknown {
    let home = block.home.to_string();
    match block.object.get(METHOD_KEY) {
        Some(method) => {
            Unknown::Method { home, method: clipped(block.method().unwrap_or(&method.to_string())) }
        }
        None if block.object.is_empty() => Unknown::Unreadable { home },
        None => Unknown::Nameless { home, keys: block.object.keys().map(|key| clipped(key)).collect() },
    }
}

fn refuse(verb: &'static str, unknowns: Vec<Unknown>) -> Result<()> {
    if unknowns.is_empty() {
        return Ok(());
    }
    let errors =
        unknowns.into_iter().map(|cause| Error::rejected(FormatError::NotUnderstood { verb, cause }));
    Err(Error::Several(errors.collect()))
}
