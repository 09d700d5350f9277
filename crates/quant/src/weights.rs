//! Replaces chosen weights by quantised ones, or says why it cannot.

use std::collections::BTreeMap;
use std::sync::Arc;

use ckptforge_engine::names::{self, module_of};
use ckptforge_engine::{Dtype, Error, PlanContext, Result, Tensor, limits, release_freed_memory, some_of};
use ckptforge_formats::conventions::deepseek;
use ckptforge_formats::encode::{Encoding, Source, Unencoded, encode};
use ckptforge_formats::imatrix::{Lacking, Statistics};
use ckptforge_formats::stacks::{Stack, stack};
use ckptforge_formats::{Granularity, Model, Modules, Weight, roles};

use crate::error::QuantError;
use crate::stacks;

/// A weight that is to be quantised.
pub struct Choice {
    pub name: String,
    pub encoding: Encoding,
    /// Whether a map, tier or pattern asked for the weight, so that passing it over is an error.
    pub is_named: bool,
}

/// Why a weight cannot be quantised.
#[derive(Debug, thiserror::Error)]
enum Objection {
    #[error("it is already quantised, so dequantize it first")]
    Quantized,
    #[error("the embedding that it shares is quantised")]
    QuantizedEmbedding,
    #[error("it is {0}, not BF16, F16 or F32")]
    Dtype(Dtype),
    #[error("{0}")]
    Format(&'static str),
    #[error("the config gives another block size than 128 by 128")]
    BlockSize,
    #[error("its rows do not divide into gate and up")]
    Indivisible,
    #[error("a tensor is already there under the name `{0}`")]
    NameTaken(String),
    #[error("its experts are also stored one by one")]
    HeldTwice,
}

/// Quantises what can be, and reports the rest. Returns the weights that were quantised.
pub fn quantize_weights(
    model: &mut Model,
    choices: Vec<Choice>,
    statistics: Option<&Statistics>,
    context: &mut PlanContext,
) -> Vec<Arc<str>> {
    if context.keep(check_expert_count(model, &choices)).is_none() {
        return Vec::new();
    }
    let is_unusual = |size| size != Granularity::DEFAULT_BLOCK;
    let has_unusual_blocks =
        model.quantized().any(|(_, weight)| weight.scheme.granularity.block().is_some_and(is_unusual));
    let mut accepted = Vec::with_capacity(choices.len());
    // The chosen weights that change more than their own entry: stacks, and heads that may be tied.
    let mut special = Vec::new();
    let can_be_tied = model.can_be_tied_by_name();
    let mut held_twice = Vec::new();
    let mut unfit: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for Choice { name, encoding, is_named } in choices {
        let stored = model.weights.get(&name);
        let is_head = stored.is_none();
        match prepare(model, &name, stored, encoding, has_unusual_blocks, context) {
            Ok(weights) => {
                let is_in_place = matches!(&weights[..], [weight] if *weight.source.name == name);
                accepted.extend(weights.into_iter().map(|weight| (weight, encoding)));
                if !is_in_place || is_head || can_be_tied(&name) {
                    special.push(name);
                }
            }
            Err(Objection::HeldTwice) => held_twice.push(name),
            Err(why) if is_named => unfit.entry(why.to_string()).or_default().push(module_of(&name).into()),
            Err(why) => context.left_alone(&why.to_string(), name),
        }
    }
    for (why, modules) in unfit {
        context.problem(QuantError::Unfit { verb: "quantise", modules: names::fold(modules), why });
    }
    if !held_twice.is_empty() {
        context.problem(QuantError::HeldTwice(names::fold(held_twice)));
    }
    for name in special {
        let was_stored = model.weights.remove(&name).is_some();
        if !was_stored || model.can_be_tied(&name) {
            untie_head(model, &name, was_stored, context);
        }
    }

    let mut done = Vec::with_capacity(accepted.len());
    let mut lacking: BTreeMap<Lacking, Vec<String>> = BTreeMap::new();
    for (Unencoded { source, tensor }, encoding) in &mut accepted {
        let module = module_of(&source.name);
        let statistics = statistics.filter(|_| encoding.takes_importance());
        let how = match statistics.map(|statistics| statistics.columns(&source.name, &tensor.spec.shape)) {
            None => String::new(),
            Some(Ok(Ok(columns))) => {
                source.importance = Some(columns.into());
                " by importance".into()
            }
            Some(Ok(Err(why))) => {
                lacking.entry(why).or_default().push(module.into());
                format!(" by the plain rule, since {why}")
            }
            Some(Err(error)) => return context.keep(Err(error)).unwrap_or_default(),
        };
        context.changed(&["quantised to ", encoding.name, &how].concat(), module);
        done.push(source.name.clone());
    }
    for (why, modules) in lacking {
        let shown = some_of(&names::fold(&modules));
        context.warn(format!("weights get the plain rule, since {why} ({}): {shown}", modules.len()));
    }
    release_freed_memory();
    let encoded = encode(accepted, &Modules::of(&model.config));
    model.replace_each(encoded);
    if context.diagnostics.is_measuring() {
        context.diagnostics.expect_losses(&done);
    }
    done
}

/// Each expert of a stack becomes tensors of its own, so their number is limited.
fn check_expert_count(model: &Model, choices: &[Choice]) -> Result<()> {
    let is_stack =
        |(name, tensor): &(&String, &Tensor)| stack(name, &tensor.spec.shape, &model.config).is_some();
    let all: BTreeMap<&String, &Tensor> = model.plain().filter(is_stack).collect();
    let stacks = choices.iter().filter_map(|choice| Some(all.get(&choice.name)?.spec.shape[0]));
    let experts = stacks.map(|count| limits::EXPERTS.check(count).map(|()| count)).sum::<Result<usize, _>>();
    let counted = experts.and_then(|experts| limits::TENSORS.check(experts));
    counted.map_err(|limit| Error::beyond("the stacks of experts", limit))
}

/// The tensor that holds a weight's values. For a tied head, which is not `stored`, that is the embedding.
fn values<'a>(model: &'a Model, stored: Option<&'a Weight>) -> Result<&'a Tensor, Objection> {
    match stored {
        Some(weight) => weight.plain().ok_or(Objection::Quantized),
        None => model
            .tied_head()
            .and_then(|head| model.tensor(head.embedding))
            .ok_or(Objection::QuantizedEmbedding),
    }
}

/// What is to be encoded for the weight `name`: itself, or for a stack each of its experts.
fn prepare(
    model: &Model,
    name: &str,
    stored: Option<&Weight>,
    encoding: Encoding,
    has_unusual_blocks: bool,
    context: &PlanContext,
) -> Result<Vec<Unencoded>, Objection> {
    let tensor = values(model, stored)?;
    let float = tensor.spec.float().ok_or(Objection::Dtype(tensor.spec.dtype))?;
    let stack = stack(name, &tensor.spec.shape, &model.config);
    if let Some(why) = encoding.objection(&tensor.spec, stack.as_ref()) {
        return Err(Objection::Format(why));
    }
    if *encoding.layout == deepseek::FP4 && stack.is_none() && roles::expert(name).is_none() {
        return Err(Objection::Format("loaders read this layout only for routed experts"));
    }
    if has_unusual_blocks && encoding.layout.scheme.granularity.block().is_some() {
        return Err(Objection::BlockSize);
    }
    let weights = match stack {
        // transformers drops the scales of a stack when it dequantises at load, and vLLM reads experts one by one.
        Some(Stack::Divisible(division)) => {
            stacks::experts(tensor, &division).ok_or(Objection::Indivisible)?
        }
        _ => vec![(name.to_owned(), tensor.clone())],
    };
    for (weight, _) in &weights {
        if weight != name && model.weights.contains_key(weight) {
            return Err(Objection::HeldTwice);
        }
        let mut stored = encoding.layout.slots.iter().filter_map(|slot| slot.spelling.name_for(weight));
        if let Some(taken) = stored.find(|stored| stored != name && model.weights.contains_key(stored)) {
            return Err(Objection::NameTaken(names::split_last(&taken).1.into()));
        }
    }
    let unencoded = |(name, tensor): (String, Tensor)| {
        let source = Source {
            name: name.into(),
            float,
            values: tensor.spec.values(),
            diagnostics: context.diagnostics.clone(),
            importance: None,
        };
        Unencoded { source, tensor }
    };
    Ok(weights.into_iter().map(unencoded).collect())
}

/// A loader discards the quantised head of a model whose config says that it is tied.
fn untie_head(model: &mut Model, name: &str, was_stored: bool, context: &mut PlanContext) {
    if !was_stored || model.ties_its_head() {
        model.config.values.insert(roles::TIE_KEY.into(), false.into());
        let parts = model.config.values.values_mut().filter_map(|part| part.get_mut(roles::TIE_KEY));
        parts.for_each(|stated| *stated = false.into());
        context.warn(format!(
            "`{name}` no longer shares the embedding, so the config now has {} false",
            roles::TIE_KEY
        ));
    }
}
