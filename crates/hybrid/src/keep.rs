//! Which experts are kept in the better format.

use std::collections::BTreeMap;

use ckptforge_engine::{Checkpoint, Error, Executor, Input, PlanContext, Result};
use serde_json::json;

use crate::error::HybridError;
use crate::experts::Layer;
use crate::options::{Hybrid, KeptFormat};
use crate::score::{HEURISTIC, Scores, score_layers};

pub const KEPT: u8 = 4;
pub const NF3: u8 = 3;

/// For each layer that it has, [`KEPT`] or [`NF3`] for each expert.
pub type BitMap = BTreeMap<u32, Vec<u8>>;

impl Hybrid {
    /// `checkpoint` must have its tier as it will be stored, since that counts towards `--fit`.
    pub(crate) fn bit_map(
        &self,
        layers: &[Layer],
        checkpoint: &Checkpoint,
        context: &mut PlanContext,
    ) -> Result<BitMap> {
        let ranked: BTreeMap<u32, &Layer> =
            layers.iter().filter_map(|layer| Some((layer.number?, layer))).collect();
        let most = ranked.values().map(|layer| layer.experts.len()).min().unwrap_or(0);
        match (&self.bit_map, self.keep_experts, self.fit) {
            (Some(_), None, None) if self.scores.is_some() => {
                Err(Error::rejected(HybridError::ScoresWithBitMap))
            }
            (Some(input), None, None) => read_bit_map(input, &ranked, context),
            (None, Some(wanted), None) if !(1..=most).contains(&wanted) => {
                Err(Error::rejected(HybridError::KeepOutOfRange { wanted, most }))
            }
            (None, Some(wanted), None) => {
                Ok(keep(&self.queue(layers, checkpoint, context)?, |rank, _, _| rank < wanted))
            }
            (None, None, Some(size)) => {
                let is_mxfp4 = self.kept_format == Some(KeptFormat::Mxfp4);
                let sum = |weights: &[String], bytes: &dyn Fn(u64) -> u64| {
                    weights.iter().map(|name| bytes(checkpoint.tensors[name].spec.values())).sum::<u64>()
                };
                // Codes and scales, and for NVFP4 two scalars.
                let (nf3, nvfp4) = (|values| values * 13 / 32, |values| values * 9 / 16 + 8);
                let extra = |weights: &[String]| {
                    sum(
                        weights,
                        &|values| if is_mxfp4 { values * 17 / 32 } else { nvfp4(values) } - nf3(values),
                    )
                };
                let mut smallest = checkpoint.bytes();
                for (layer, weights) in
                    layers.iter().flat_map(|layer| layer.experts.iter().map(move |weights| (layer, weights)))
                {
                    smallest += sum(weights, if layer.number.is_some() { &nf3 } else { &nvfp4 });
                    smallest -= weights.iter().map(|name| checkpoint.tensors[name].spec.bytes()).sum::<u64>();
                }
                smallest += ranked
                    .values()
                    .map(|layer| layer.experts.iter().map(|weights| extra(weights)).max().unwrap_or(0))
                    .sum::<u64>();
                let mut room = size
                    .0
                    .checked_sub(smallest)
                    .ok_or_else(|| Error::rejected(HybridError::TooSmall { wanted: size.0, smallest }))?;
                let fits = |rank, layer, expert: usize| {
                    rank == 0
                        || room
                            .checked_sub(extra(&ranked[&layer].experts[expert]))
                            .map(|left| room = left)
                            .is_some()
                };
                Ok(keep(&self.queue(layers, checkpoint, context)?, fits))
            }
            _ => Err(Error::rejected(HybridError::NeedsOneChoice)),
        }
    }

    /// Every expert as (rank in its layer, layer, expert): each layer's best, then each one's second.
    fn queue(
        &self,
        layers: &[Layer],
        checkpoint: &Checkpoint,
        context: &mut PlanContext,
    ) -> Result<Vec<(usize, u32, usize)>> {
        let scores = self.scores(layers, checkpoint, context)?;
        let mut queue = Vec::new();
        for (layer, scores) in &scores {
            let mut order: Vec<usize> = (0..scores.len()).collect();
            order.sort_by(|a, b| scores[*b].total_cmp(&scores[*a]));
            queue.extend(order.into_iter().enumerate().map(|(rank, expert)| (rank, *layer, expert)));
        }
        queue.sort_by(|a, b| a.0.cmp(&b.0).then(scores[&b.1][b.2].total_cmp(&scores[&a.1][a.2])));
        Ok(queue)
    }

    fn scores(&self, layers: &[Layer], checkpoint: &Checkpoint, context: &mut PlanContext) -> Result<Scores> {
        let sizes = layers.iter().filter_map(|layer| Some((layer.number?, layer.experts.len())));
        if let Some(input) = &self.scores {
            let contents = input.contents(context)?;
            input.check_version(contents)?;
            if contents.get("heuristic").is_some() {
                context.warn(format!("the kept experts were chosen by {HEURISTIC}"));
            }
            let given: Scores = input.parse(
                contents.get("scores").unwrap_or(contents),
                r#"scores, {"3": [a number for each expert]}"#,
            )?;
            let checked = |(layer, count): (u32, usize)| match given.get(&layer) {
                Some(scores) if scores.len() == count => Ok((layer, scores.clone())),
                other => Err(bad_layer(
                    "--scores",
                    layer,
                    format!("has {} scores for its {count} experts", other.map_or(0, Vec::len)),
                )),
            };
            return sizes.map(checked).collect();
        }
        if context.is_dry_run {
            context.warn("a dry run scores no experts, so it shows the first of each layer as kept; the sizes are exact");
            return Ok(sizes.map(|(layer, count)| (layer, vec![0.0; count])).collect());
        }
        context.warn(format!("the kept experts were chosen by {HEURISTIC}"));
        let scores = score_layers(layers, checkpoint, Executor::new(&context.progress))?;
        self.surveyed.set(json!({"heuristic": HEURISTIC, "scores": scores}));
        Ok(scores)
    }
}

fn keep(queue: &[(usize, u32, usize)], mut is_kept: impl FnMut(usize, u32, usize) -> bool) -> BitMap {
    let mut map = BitMap::new();
    for (rank, layer, expert) in queue.iter().copied() {
        let bits = map.entry(layer).or_default();
        bits.resize(bits.len().max(expert + 1), NF3);
        bits[expert] = if is_kept(rank, layer, expert) { KEPT } else { NF3 };
    }
    map
}

fn bad_layer(source_name: &'static str, layer: u32, problem: String) -> Error {
    Error::rejected(HybridError::Layer { source_name, layer: layer.to_string(), problem })
}

fn read_bit_map(input: &Input, ranked: &BTreeMap<u32, &Layer>, context: &mut PlanContext) -> Result<BitMap> {
    let contents = input.contents(context)?;
    let holders = [contents, &contents["quantization_config"], &contents["quantization"]];
    let given = holders.into_iter().find_map(|holder| holder.get("hybrid_bit_map")).unwrap_or(contents);
    let mut map: BitMap = input.parse(
        given,
        r#"a bit map, {"3": [4 or 3 for each expert]}, or a config.json with `hybrid_bit_map`"#,
    )?;
    let dead: Vec<String> = map
        .extract_if(.., |layer, _| !ranked.contains_key(layer))
        .map(|(layer, _)| layer.to_string())
        .collect();
    context.mismatch((!dead.is_empty()).then(|| {
        format!(
            "the bit map has layers with no experts to choose from (an MTP layer is all kept): {}",
            dead.join(", ")
        )
    }));
    for (layer, bits) in &map {
        let problem = match ranked[layer].experts.len() {
            count if count != bits.len() => format!("has {} entries for its {count} experts", bits.len()),
            _ if bits.iter().any(|bits| ![KEPT, NF3].contains(bits)) => {
                "has an entry that is neither 4 nor 3".into()
            }
            _ if !bits.contains(&KEPT) => "keeps no expert, and the loaders need at least one".into(),
            _ => continue,
        };
        context.keep::<()>(Err(bad_layer("--bit-map", *layer, problem)));
    }
    if map.is_empty() {
        Err(input.wrong("it has no layer of this model".into(), "at least one"))
    } else {
        context.check().map(|()| map)
    }
}
