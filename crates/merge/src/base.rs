//! The model's weights as floats, while adapters are added to them.

use std::collections::BTreeMap;

use ckptforge_codec::Float;
use ckptforge_engine::{RunDiagnostics, Spec, Tensor};
use ckptforge_formats::decode::{Decoder, Output};
use ckptforge_formats::{Model, Weight, config};

use crate::edit::converted;
use crate::error::Fault;

pub(crate) struct Base<'a> {
    pub model: &'a Model,
    decoder: Decoder<'a>,
    /// The type in which a quantised weight is decoded.
    decoded: Float,
    diagnostics: RunDiagnostics,
    /// A tied head that the model does not store, and the embedding that it shares.
    pub absent_head: Option<(String, &'a str)>,
    /// The weights that adapters have changed so far. Until the last adapter they may be in F32.
    pub changed: BTreeMap<String, Tensor>,
}

impl<'a> Base<'a> {
    pub fn new(model: &'a Model, diagnostics: RunDiagnostics) -> Base<'a> {
        let stated = config::stated_dtype(&model.config).and_then(|dtype| Spec::new(dtype, []).float());
        Base {
            model,
            decoder: Decoder::new(model, Default::default(), diagnostics.clone()),
            decoded: stated.unwrap_or(Float::Bf16),
            diagnostics,
            absent_head: model.tied_head().map(|tied| (tied.weight, tied.embedding.as_str())),
            changed: BTreeMap::new(),
        }
    }

    /// The names of the parameters, among them a tied head that is not stored.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let stored = self.model.weights.iter().filter(|(_, weight)| !matches!(weight, Weight::Auxiliary(_)));
        stored.map(|(name, _)| name).chain(self.absent_head.iter().map(|(head, _)| head)).map(String::as_str)
    }

    fn weight(&self, name: &str) -> &Weight {
        match &self.absent_head {
            Some((head, embedding)) if head == name => &self.model.weights[*embedding],
            _ => &self.model.weights[name],
        }
    }

    /// The values that the weight `name` has now.
    pub fn values(&self, name: &str) -> Result<Tensor, Fault> {
        self.changed.get(name).cloned().map_or_else(|| self.original(name), Ok)
    }

    /// The values that the weight `name` had before any adapter.
    pub fn original(&self, name: &str) -> Result<Tensor, Fault> {
        match self.weight(name) {
            Weight::Quantized(weight) => match self.decoder.decode(name, weight, self.decoded) {
                Ok(decoded) => Ok(decoded.values),
                Err(why) => Err(Fault::Undecodable(why.to_string())),
            },
            weight => Ok(weight.tensors()[0].clone()),
        }
    }

    /// The name and the type that the weight `name` is written in.
    pub fn output(&self, name: &str) -> Output {
        let stored = self.weight(name).plain().and_then(|tensor| tensor.spec.float());
        self.output_in(name, stored.unwrap_or(self.decoded))
    }

    pub fn output_in(&self, name: &str, float: Float) -> Output {
        Output { name: name.into(), float, diagnostics: self.diagnostics.clone() }
    }

    /// The changed weights, each rounded to its type.
    pub fn finish(self) -> Vec<(String, Tensor)> {
        self.changed
            .iter()
            .map(|(name, tensor)| (name.clone(), converted(tensor, &self.output(name))))
            .collect()
    }
}
