//! Which experts are kept in the better format.

use std::collections::BTreeMap;

use ckptforge_engine::{Error, Executor, Input, PlanContext, Result};
use ckptforge_formats::conventions::modelopt::hybrid::{BitMap, KEPT_BITS, NF3_BITS};
use serde::Deserialize;
use serde_json::json;

use crate::energy::{ACROSS_LAYERS, score_experts};
use crate::error::HybridError;
use crate::experts::{Experts, Layer};
use crate::options::{Hybrid, KeptFormat};
use crate::score::{HEURISTIC, Scores, score_layers};

struct Ranking {
    scores: Scores,
    is_across_layers: bool,
}

/// An expert in the queue for being kept.
struct Candidate {
    /// Its place in its layer by score, from 0.
    rank: usize,
    layer: u32,
    expert: usize,
}

/// The bytes of an expert's weight of so many values: codes and scales, and for NVFP4 two scalars.
fn nf3_bytes(values: u64) -> u64 {
    values * 13 / 32
}

fn kept_bytes(format: KeptFormat, values: u64) -> u64 {
    match format {
        KeptFormat::Nvfp4 => values * 9 / 16 + 8,
        KeptFormat::Mxfp4 => values * 17 / 32,
    }
}

impl Hybrid {
    /// The model must have its tier as it will be stored, since that counts towards `--fit`.
    pub(crate) fn bit_map(&self, experts: &Experts, context: &mut PlanContext) -> Result<BitMap> {
        let ranked: BTreeMap<u32, &Layer> =
            experts.layers.iter().filter_map(|layer| Some((layer.number?, layer))).collect();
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
                Ok(keep(&self.queue(experts, context)?, |candidate| candidate.rank < wanted))
            }
            (None, None, Some(size)) => self.fit(size.0, experts, &ranked, context),
            _ => Err(Error::rejected(HybridError::NeedsOneChoice)),
        }
    }

    /// Keeps one expert in each layer, and then as many more as `wanted` bytes have room for.
    fn fit(
        &self,
        wanted: u64,
        experts: &Experts,
        ranked: &BTreeMap<u32, &Layer>,
        context: &mut PlanContext,
    ) -> Result<BitMap> {
        let Experts { layers, model, .. } = *experts;
        let format = self.kept_format.unwrap_or_default();
        let values = |name: &String| model.weights[name].shape().iter().product::<usize>() as u64;
        let cost_of_keeping = |expert: &Vec<String>| -> u64 {
            expert.iter().map(values).map(|values| kept_bytes(format, values) - nf3_bytes(values)).sum()
        };
        let mut smallest = model.bytes();
        for layer in layers {
            for name in layer.experts.iter().flatten() {
                smallest += match layer.number {
                    Some(_) => nf3_bytes(values(name)),
                    None => kept_bytes(KeptFormat::Nvfp4, values(name)),
                };
                smallest -= model.weights[name].bytes();
            }
        }
        for layer in ranked.values() {
            smallest += layer.experts.iter().map(cost_of_keeping).max().unwrap_or(0);
        }
        let mut room = wanted
            .checked_sub(smallest)
            .ok_or_else(|| Error::rejected(HybridError::TooSmall { wanted, smallest }))?;
        let fits = |&Candidate { rank, layer, expert }: &Candidate| {
            let cost = if rank == 0 { 0 } else { cost_of_keeping(&ranked[&layer].experts[expert]) };
            let fits = cost <= room;
            if fits {
                room -= cost;
            }
            fits
        };
        Ok(keep(&self.queue(experts, context)?, fits))
    }

    /// Every expert, with each layer's best first. Then come each layer's second and so on, or, if the scores compare
    /// across layers, the others by how far they stand out in their layer.
    fn queue(&self, experts: &Experts, context: &mut PlanContext) -> Result<Vec<Candidate>> {
        let Ranking { scores, is_across_layers } = self.ranking(experts, context)?;
        let mut queue = Vec::new();
        for (&layer, scores) in &scores {
            let mut order: Vec<usize> = (0..scores.len()).collect();
            order.sort_by(|a, b| scores[*b].total_cmp(&scores[*a]));
            queue.extend(order.into_iter().enumerate().map(|(rank, expert)| Candidate {
                rank,
                layer,
                expert,
            }));
        }
        let score = |candidate: &Candidate| scores[&candidate.layer][candidate.expert];
        if is_across_layers {
            // Outputs grow with depth, and so does the sum that they are added to. Raw energies give a worse model.
            let medians: BTreeMap<u32, f64> =
                scores.iter().map(|(layer, scores)| (*layer, median(scores))).collect();
            let relative = |candidate: &Candidate| score(candidate) / medians[&candidate.layer];
            queue.sort_by(|a, b| (a.rank > 0).cmp(&(b.rank > 0)).then(relative(b).total_cmp(&relative(a))));
        } else {
            queue.sort_by(|a, b| a.rank.cmp(&b.rank).then(score(b).total_cmp(&score(a))));
        }
        Ok(queue)
    }

    fn ranking(&self, experts: &Experts, context: &mut PlanContext) -> Result<Ranking> {
        let Experts { layers, model, statistics } = *experts;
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
            let scores = sizes.map(checked).collect::<Result<_>>()?;
            return Ok(Ranking { scores, is_across_layers: contents[ACROSS_LAYERS] == true });
        }
        if context.is_dry_run {
            context.warn_of_dry_run(
                "scores no experts, so it shows the first of each layer as kept; the sizes are exact",
            );
            let scores = sizes.map(|(layer, count)| (layer, vec![0.0; count])).collect();
            return Ok(Ranking { scores, is_across_layers: false });
        }
        if let Some(statistics) = statistics {
            let contents = score_experts(experts, statistics, context)?;
            let scores = Scores::deserialize(&contents["scores"]).expect("just written");
            let is_across_layers = contents[ACROSS_LAYERS] == true;
            self.surveyed.set(contents);
            return Ok(Ranking { scores, is_across_layers });
        }
        context.warn(format!("the kept experts were chosen by {HEURISTIC}"));
        let scores = score_layers(layers, model, Executor::new(&context.progress))?;
        self.surveyed.set(json!({"heuristic": HEURISTIC, "scores": scores}));
        Ok(Ranking { scores, is_across_layers: false })
    }
}

/// The median of the scores above zero. An expert that no token reached says nothing of its layer.
fn median(scores: &[f64]) -> f64 {
    let mut scores: Vec<f64> = scores.iter().copied().filter(|score| *score > 0.0).collect();
    scores.sort_by(f64::total_cmp);
    scores.get(scores.len().saturating_sub(1) / 2).copied().unwrap_or(1.0)
}

fn keep(queue: &[Candidate], mut is_kept: impl FnMut(&Candidate) -> bool) -> BitMap {
    let mut map = BitMap::new();
    for candidate in queue {
        let bits = map.entry(candidate.layer).or_default();
        bits.resize(bits.len().max(candidate.expert + 1), NF3_BITS);
        if is_kept(candidate) {
            bits[candidate.expert] = KEPT_BITS;
        }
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
            _ if bits.iter().any(|bits| ![KEPT_BITS, NF3_BITS].contains(bits)) => {
                "has an entry that is neither 4 nor 3".into()
            }
            _ if !bits.contains(&KEPT_BITS) => "keeps no expert, and the loaders need at least one".into(),
            _ => continue,
        };
        context.keep::<()>(Err(bad_layer("--bit-map", *layer, problem)));
    }
    if map.is_empty() {
        Err(input.wrong("it has no layer of this model", "at least one"))
    } else {
        context.check().map(|()| map)
    }
}
