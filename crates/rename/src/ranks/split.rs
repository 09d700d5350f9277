//! From a model to the tensors of each rank.

use std::collections::{BTreeMap, HashMap};

use ckptforge_engine::{Dtype, Error, PlanContext, Result, Spec, Tensor, check_tensor_count, limits, names};
use ckptforge_formats::Model;
use ckptforge_formats::conventions::deepseek;

use super::error::{RankError, check_divides};
use crate::error::RenameError;
use crate::item::{Item, items};
use crate::keymap::{Facts, KeyMap, Share, Sharing};
use crate::obstacle::Obstacle;
use crate::options::Rename;
use crate::restructure::{Restructure, Seams};

/// What `--ranks` asks for. It is carried out after the last stage, so that later stages see a whole model.
pub struct Ranks {
    count: usize,
    map: KeyMap,
    given: BTreeMap<String, usize>,
}

impl Ranks {
    /// `rename` must have run, since it may pick its map by the model's names.
    pub fn of(rename: &Rename) -> Result<Option<Ranks>> {
        let Some(count) = rename.ranks else { return Ok(None) };
        limits::RANKS.check(count.get()).map_err(|limit| Error::beyond("--ranks", limit))?;
        let named = rename.map.as_ref().map(|map| map.contents(&mut PlanContext::default())).transpose()?;
        let map = named.or(rename.picked.get()).and_then(|contents| KeyMap::new("", contents).ok());
        let map = map
            .filter(|map| map.sharing.is_some())
            .ok_or_else(|| Error::rejected(RenameError::NoMapWithRanks))?;
        Ok(Some(Ranks { count: count.get(), map, given: rename.given_params()? }))
    }

    fn sharing(&self) -> &Sharing {
        self.map.sharing.as_ref().expect("only a map with ranks is kept")
    }

    /// Patterns for the quantised weights of `model` that the ranks must hold in BF16.
    pub fn to_decode(&self, model: &Model) -> Vec<String> {
        let names = model.quantized().map(|(name, _)| name).filter(|name| self.sharing().holds_plain(name));
        names.map(|name| format!("re:^{}$", fancy_regex::escape(name))).collect()
    }

    pub fn split(&self, model: &Model, context: &mut PlanContext) -> Result<Vec<Vec<(String, Tensor)>>> {
        let count = self.count;
        check_divides(&self.map, self.sharing(), &Facts::new(model, self.given.clone())?, count)?;
        let restructure = Restructure::new(model)?;
        let items = items(model.weights.clone());
        let shares: Vec<Share> =
            items.iter().map(|item| self.sharing().share_of(&item.name, |_, _| false)).collect();
        let experts_per_rank = self.experts_per_rank(&shares)?;

        let mut ranks = vec![Vec::new(); count];
        let mut refusals: BTreeMap<Obstacle, Vec<String>> = BTreeMap::new();
        for (item, share) in items.into_iter().zip(&shares) {
            match share {
                Share::Dealt { kind, expert } => {
                    context.changed("dealt out to the ranks", &item.name);
                    ranks[expert / experts_per_rank[kind]].extend(stored(&item));
                }
                Share::Split { axis } => match restructure.split(&item, Seams::along(*axis), &vec![1; count])
                {
                    Ok(slices) => {
                        context.changed(&format!("split among the ranks on axis {axis}"), &item.name);
                        for (rank, slice) in ranks.iter_mut().zip(slices) {
                            rank.extend(stored(&slice));
                        }
                    }
                    Err(why) => refusals.entry(why).or_default().push(item.name),
                },
                Share::Copied => {
                    context.changed("copied to every rank", &item.name);
                    for rank in &mut ranks {
                        rank.extend(stored(&item));
                    }
                }
            }
            check_tensor_count(ranks.iter().map(Vec::len).sum())?;
        }
        for (why, names) in refusals {
            context.problem(RankError::Unsplittable { ranks: count, names: names::fold(names), why });
        }
        context.check().map(|()| ranks)
    }

    /// How many experts each rank gets, by the kind of weight.
    fn experts_per_rank<'a>(&self, shares: &'a [Share]) -> Result<HashMap<&'a String, usize>> {
        let mut counts: HashMap<&String, usize> = HashMap::new();
        for share in shares {
            if let Share::Dealt { kind, expert } = share {
                let count = counts.entry(kind).or_default();
                *count = (*count).max(expert + 1);
            }
        }
        if let Some(experts) =
            counts.values().copied().filter(|experts| !experts.is_multiple_of(self.count)).min()
        {
            return Err(Error::rejected(RankError::UnevenExperts { ranks: self.count, experts }));
        }
        Ok(counts.into_iter().map(|(kind, experts)| (kind, experts / self.count)).collect())
    }
}

/// The tensors of `item` as a rank's file has them. There, FP4 codes are labelled F4, in the weight's own shape.
fn stored(item: &Item) -> Vec<(String, Tensor)> {
    let mut tensors: Vec<_> =
        item.pieces.iter().map(|piece| (piece.name.clone(), piece.tensor.clone())).collect();
    if item.layout() == Some(&deepseek::FP4) {
        tensors[0].1.spec = Spec::new(Dtype::F4, item.shape.clone());
    }
    tensors
}
