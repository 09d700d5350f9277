//! Two checkpoints that are to be compared, and their weights as floats.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use ckptforge_codec::compare::{Difference, Limit, compare, compare_coded};
use ckptforge_codec::decode::Coded;
use ckptforge_codec::{Float, Isa};
use ckptforge_df11::Decompress;
use ckptforge_engine::{Checkpoint, Executor, Origin, PlanContext, Result, RunDiagnostics, Tensor};
use ckptforge_formats::decode::{Decoded, Decoder, Undecodable};
use ckptforge_formats::shapes::Shapes;
use ckptforge_formats::{Model, Unknown, Weight, df11, lift};

use ckptforge_gguf::Opened;

use crate::gguf;
use crate::overlays::open_over;
use crate::report::Totals;

/// So many values take whole bytes, whatever their codes.
const CODED_UNIT: u64 = 32;

/// A checkpoint as its weights: merged if it has ranks, and decompressed if it is DF11.
pub(crate) struct Source {
    pub model: Model,
    pub origin: Origin,
    pub stored: Totals,
    /// Whether it has a config to compare with the other side's. The keys of two GGUFs count as their configs.
    pub has_config: bool,
}

/// Opens two checkpoints. Each gives the shapes that the other's DF11 groups may lack. An overlay is laid over one
/// of `bases`, or if there are none over the other checkpoint. Two GGUFs keep their own names, and one is imported.
pub(crate) fn open_both(a: &Path, b: &Path, bases: &[PathBuf], executor: Executor) -> Result<[Source; 2]> {
    let bases = if bases.is_empty() { vec![a, b] } else { bases.iter().map(PathBuf::as_path).collect() };
    let a_gguf = ckptforge_gguf::open(a)?;
    let b_gguf = ckptforge_gguf::open(b)?;
    let are_ggufs = a_gguf.is_some() && b_gguf.is_some();
    let open = |path, gguf: Option<Opened>| -> Result<_> {
        let Some(Opened { gguf, mut origin, .. }) = gguf else {
            let (checkpoint, origin) = open_over(path, &bases, executor)?;
            return Ok((Totals::as_stored(&checkpoint, &origin), checkpoint, origin));
        };
        let stored = gguf::totals(&gguf);
        let checkpoint = if are_ggufs { gguf::as_stored(gguf)? } else { gguf::imported(gguf, &mut origin)? };
        Ok((stored, checkpoint, origin))
    };
    let (a_stored, a, a_origin) = open(a, a_gguf)?;
    let (b_stored, b, b_origin) = open(b, b_gguf)?;
    let a = decompress_and_lift(a, &a_origin, || Ok(lift(b.clone(), &b_origin)?.shapes()))?;
    let b = decompress_and_lift(b, &b_origin, || Ok(a.shapes()))?;
    Ok([
        Source {
            model: a,
            has_config: are_ggufs || a_origin.folder.is_some(),
            origin: a_origin,
            stored: a_stored,
        },
        Source {
            model: b,
            has_config: are_ggufs || b_origin.folder.is_some(),
            origin: b_origin,
            stored: b_stored,
        },
    ])
}

/// `shapes` gives those of the members of another tool's DF11 groups.
pub(crate) fn decompress_and_lift(
    mut checkpoint: Checkpoint,
    origin: &Origin,
    shapes: impl FnOnce() -> Result<Shapes>,
) -> Result<Model> {
    if !df11::groups(&checkpoint.tensors).is_empty() {
        let shapes = shapes()?;
        let mut context = PlanContext::default();
        Decompress::with_shapes(&shapes).apply(&mut checkpoint, &mut context)?;
        context.check()?;
    }
    lift(checkpoint, origin)
}

/// An opaque weight can only be compared tensor by tensor, so it is taken apart on both sides.
pub(crate) fn take_apart_opaque(output: &mut Model, original: &mut Model) {
    let weights = output.weights.iter().chain(&original.weights);
    let opaque = weights.filter(|(_, weight)| matches!(weight, Weight::Opaque(_)));
    let names: HashSet<String> = opaque.flat_map(|(name, weight)| weight.tensor_names(name)).collect();
    if names.is_empty() {
        return;
    }
    for model in [output, original] {
        let touched = model
            .weights
            .extract_if(.., |name, weight| weight.tensor_names(name).iter().any(|name| names.contains(name)));
        let tensors: Vec<_> = touched.flat_map(|(name, weight)| weight.into_tensors(&name)).collect();
        model.weights.extend(tensors.into_iter().map(|(name, tensor)| (name, Weight::Plain(tensor))));
    }
}

/// One side of the comparison.
pub(crate) struct Side<'a> {
    pub model: &'a Model,
    decoder: Decoder<'a>,
    /// A marker that makes decoding this side a guess.
    unknown: Option<Unknown>,
}

/// A weight as floats.
pub(crate) struct Values {
    /// Its first tensor on disk.
    pub stored: Tensor,
    pub floats: Tensor,
    /// What to judge a quantised weight by.
    pub decoded: Option<Decoded>,
}

/// Why a weight has no values to compare.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Incomparable<'a> {
    #[error("its dtype differs from the source's")]
    Dtype,
    #[error(transparent)]
    Undecodable(Undecodable),
    #[error("{0}")]
    Unknown(&'a Unknown),
}

impl<'a> Side<'a> {
    /// `other` gives the shapes of packed weights.
    pub fn new(model: &'a Model, other: &Model) -> Result<Side<'a>> {
        let shapes = if Decoder::needs_shapes(model) { other.shapes() } else { BTreeMap::new() };
        let decoder = Decoder::new(model, shapes, RunDiagnostics::default());
        let unknown =
            model.unknown_markers()?.into_iter().find(|unknown| matches!(unknown, Unknown::Marker { .. }));
        Ok(Side { model, decoder, unknown })
    }

    pub fn values(&self, name: &str) -> Result<Values, Incomparable<'_>> {
        let weight = &self.model.weights[name];
        let stored = weight.tensors()[0].clone();
        let Weight::Quantized(weight) = weight else {
            let floats = ckptforge_quant::as_floats(name, &stored).ok_or(Incomparable::Dtype)?;
            return Ok(Values { stored, floats, decoded: None });
        };
        if let Some(unknown) = &self.unknown {
            return Err(Incomparable::Unknown(unknown));
        }
        let decoded = self.decoder.decode(name, weight, Float::F32).map_err(Incomparable::Undecodable)?;
        Ok(Values { stored, floats: decoded.values.clone(), decoded: Some(decoded) })
    }
}

impl Values {
    /// Both sides as the codes of this one hold them, if those are rotated or transposed. That is where they were rounded.
    pub fn unviewed(&self, original: &Values) -> Option<(Values, Values)> {
        let (view, decoded) = self.decoded.as_ref()?.unviewed.as_ref()?;
        let own = Values {
            stored: self.stored.clone(),
            floats: decoded.values.clone(),
            decoded: Some(Decoded::clone(decoded)),
        };
        let floats = view.apply(&original.floats);
        Some((own, Values { stored: floats.clone(), floats, decoded: None }))
    }

    /// The difference in each block of values, on the CPU.
    pub fn differences_from(
        &self,
        original: &Values,
        limit: Limit,
        executor: Executor,
    ) -> Result<Vec<Difference>> {
        let isa = Isa::current();
        let pair = [&self.floats, &original.floats];
        let value_bytes = original.float().size() as u64;
        let decoded = self.decoded.as_ref();
        let found_floats = executor.prepare(&self.floats)?;
        let original_floats = executor.prepare(&original.floats)?;
        let ceilings = decoded.map(|decoded| executor.prepare(&decoded.ceilings)).transpose()?;
        if let Some(coded) =
            decoded.and_then(|decoded| decoded.coded.as_ref()).filter(|coded| coded.zero_points.is_none())
        {
            let tensors = coded.prepare(executor)?;
            let reader = coded.arithmetic.reader(&tensors);
            let look = |values: Range<u64>| {
                let packed = reader.read_codes(values.clone())?;
                let runs = reader.runs(values.clone())?;
                let coded = Coded { number: coded.arithmetic.number, packed: &packed, runs: &runs };
                Ok(compare_coded(
                    isa,
                    coded,
                    (original.float(), &original_floats.read_values(values)?),
                    limit,
                ))
            };
            return executor.survey_pair(pair, CODED_UNIT, value_bytes, look, Difference::merge);
        }
        let look = |values: Range<u64>| {
            let ceilings =
                ceilings.as_ref().map(|ceilings| ceilings.read_values(values.clone())).transpose()?;
            let found_bytes = found_floats.read_values(values.clone())?;
            let original_bytes = original_floats.read_values(values)?;
            let limit = Limit { ceilings: ceilings.as_deref(), ..limit };
            Ok(compare(isa, (self.float(), &found_bytes), (original.float(), &original_bytes), limit))
        };
        executor.survey_pair(pair, 1, value_bytes, look, Difference::merge)
    }

    pub fn float(&self) -> Float {
        self.floats.spec.float().unwrap_or(Float::F32)
    }
}
