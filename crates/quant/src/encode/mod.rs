//! Replaces chosen weights by the lazy tensors that store them.

mod affine;
mod grouped;
mod largest;
mod scaled;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use ckptforge_codec::Float;
use ckptforge_codec::grouped::Unencodable;
use ckptforge_engine::layout::{self, Family, Tile};
use ckptforge_engine::names::module_of;
use ckptforge_engine::quanto_map::{Entry, NONE};
use ckptforge_engine::roles::{self, Stack};
use ckptforge_engine::{
    Buffer, Checkpoint, Dtype, Error, PlanContext, Result, RunDiagnostics, Spec, Tensor, limits, names,
};

pub(crate) use self::affine::group_size;
use self::largest::Amax;
pub(crate) use self::largest::split_at_spans;
use crate::error::QuantError;
use crate::scheme::{Codec, Scheme};
use crate::stacks;

/// A weight that is to be quantised.
pub struct Choice {
    pub name: String,
    pub scheme: Scheme,
    /// Whether a map, tier or pattern asked for it, so that it must not be passed over.
    pub is_named: bool,
}

/// A weight on its way through a codec.
#[derive(Clone)]
struct Weight {
    name: Arc<str>,
    tensor: Tensor,
    float: Float,
    diagnostics: RunDiagnostics,
}

impl Weight {
    /// The bytes of the units in `range`, which have `unit` values each.
    fn read(&self, range: Range<u64>, unit: u64) -> Result<Buffer> {
        let unit_bytes = unit * self.float.size() as u64;
        self.tensor.read(range.start * unit_bytes..range.end * unit_bytes)
    }

    fn refuse(&self, why: impl Into<Unencodable>) -> Error {
        refuse_to_encode(&self.name, why.into())
    }

    /// A scalar 1 of the weight's type: quanto's scale for activations that it does not quantise.
    fn one(&self) -> Tensor {
        Tensor::inline(Spec::new(self.tensor.spec.dtype, []), self.float.store(&[1.0]))
    }
}

pub fn refuse_to_encode(name: &str, why: Unencodable) -> Error {
    Error::rejected(QuantError::Unencodable { name: name.into(), why })
}

/// Quantises what can be, and reports the rest. Returns the modules that were quantised.
pub fn quantise(
    checkpoint: &mut Checkpoint,
    choices: Vec<Choice>,
    context: &mut PlanContext,
) -> BTreeSet<String> {
    let quantised: BTreeSet<String> =
        layout::recognise(&checkpoint.tensors).into_iter().map(|weight| weight.name).collect();
    let (mut accepted, mut unfit) = (Vec::new(), BTreeMap::<String, Vec<String>>::new());
    if context.keep(check_expert_count(checkpoint, &choices)).is_none() {
        return BTreeSet::new();
    }
    for Choice { name, scheme, is_named } in choices {
        let is_fresh = if quantised.contains(&name) {
            Err("it is already quantised, so dequantize it first".into())
        } else {
            Ok(())
        };
        match is_fresh.and_then(|()| take(checkpoint, &name, scheme, context)) {
            Ok(weights) => accepted.extend(weights.into_iter().map(|weight| (weight, scheme))),
            Err(why) if is_named => unfit.entry(why).or_default().push(module_of(&name).into()),
            Err(why) => context.left_alone(&why, name),
        }
    }
    for (why, modules) in unfit {
        context.problem(QuantError::Unfit { verb: "quantise", modules: names::fold(modules), why });
    }

    let scanned = accepted.iter().filter(|(_, scheme)| scheme.codec == Codec::Nvfp4);
    let scans: BTreeMap<String, Arc<Amax>> = scanned
        .map(|(weight, _)| {
            (module_of(&weight.name).into(), Arc::new(Amax::new(weight, weight.tensor.spec.values())))
        })
        .collect();
    let (mut done, mut stored) = (Vec::new(), Vec::new());
    for (weight, scheme) in accepted {
        let name = weight.name.clone();
        let module = module_of(&name);
        let parts = match scheme.codec {
            Codec::Scaled(rule) => scaled::encode(weight, rule, scheme.layout),
            Codec::Grouped(format) => grouped::encode(weight, format),
            // A server that fuses siblings keeps one global scale for them all.
            Codec::Nvfp4 => grouped::encode_nvfp4(
                weight,
                roles::siblings(module)
                    .iter()
                    .filter_map(|sibling| scans.get(sibling.as_str()).cloned())
                    .collect(),
                scheme.layout,
            ),
            Codec::Affine { bits } => {
                let entry = Entry {
                    weights: format!("qint{bits}"),
                    activations: NONE.into(),
                    shape: Some(weight.tensor.spec.shape.clone()),
                };
                checkpoint.quanto_map.insert(module.into(), entry);
                affine::encode(weight, bits)
            }
        };
        stored.extend(scheme.layout.name_parts(&name, parts).unwrap_or_default());
        context.changed(&format!("quantised to {}", scheme.name), module);
        done.push(module.to_owned());
    }
    drop(scans);
    // Built at once, a map's nodes are full; filled one by one, they take nearly twice the memory.
    checkpoint.tensors.append(&mut stored.into_iter().collect());
    checkpoint.is_requantised |= !done.is_empty();
    done.into_iter().collect()
}

/// Each expert of a stack becomes tensors of its own.
fn check_expert_count(checkpoint: &Checkpoint, choices: &[Choice]) -> Result<()> {
    let stacks = choices.iter().filter_map(|choice| {
        let shape = &checkpoint.tensors.get(&choice.name)?.spec.shape;
        roles::stack(&choice.name, shape, &checkpoint.config).map(|_| shape[0])
    });
    let experts = stacks.map(|count| limits::EXPERTS.check(count).map(|()| count)).sum::<Result<usize, _>>();
    let counted = experts.and_then(|experts| limits::TENSORS.check(experts));
    counted.map_err(|limit| Error::beyond("the stacks of experts", limit))
}

/// Takes the weight `name` out of the checkpoint, a stack as its experts if need be, or says why not.
fn take(
    checkpoint: &mut Checkpoint,
    name: &str,
    scheme: Scheme,
    context: &mut PlanContext,
) -> Result<Vec<Weight>, String> {
    let stored = checkpoint.tensors.get(name);
    let tensor = stored
        .or_else(|| Some(roles::tied_embedding(checkpoint)?.1))
        .ok_or("the embedding that it shares is quantised")?;
    let float =
        tensor.spec.float().ok_or_else(|| format!("it is {}, not BF16, F16 or F32", tensor.spec.dtype))?;
    let stack = roles::stack(name, &tensor.spec.shape, &checkpoint.config);
    if let Some(why) = objection(scheme, &tensor.spec, stack.as_ref(), checkpoint) {
        return Err(why.into());
    }
    let pieces = match stack {
        // transformers drops the scales of a stack when it dequantises at load, and vLLM reads experts one by one.
        Some(Stack::Divisible(parts)) => {
            stacks::experts(name, tensor, &parts).ok_or("its rows do not divide into gate and up")?
        }
        _ => vec![(name.to_owned(), tensor.clone())],
    };
    for (piece, _) in &pieces {
        let mut parts = scheme.layout.parts.iter().filter_map(|part| part.spelling.name_for(piece));
        if let Some(taken) = parts.find(|part| part != name && checkpoint.tensors.contains_key(part)) {
            return Err(format!(
                "a tensor is already there under the name `{}`",
                names::split_last(&taken).1
            ));
        }
    }
    let is_tied =
        stored.is_none() || checkpoint.config.get(roles::TIE_KEY).is_some_and(|stated| stated == true);
    if is_tied && module_of(name) == roles::head_module() {
        // Left true, the loader would discard the quantised head.
        checkpoint.config.values.insert(roles::TIE_KEY.into(), false.into());
        context.warn(format!(
            "`{name}` no longer shares the embedding, so the config now has {} false",
            roles::TIE_KEY
        ));
    }
    checkpoint.tensors.remove(name);
    Ok(pieces
        .into_iter()
        .map(|(name, tensor)| Weight {
            name: name.into(),
            tensor,
            float,
            diagnostics: context.diagnostics.clone(),
        })
        .collect())
}

/// Why a tensor cannot be stored in `scheme`.
fn objection(
    scheme: Scheme,
    spec: &Spec,
    stack: Option<&Stack>,
    checkpoint: &Checkpoint,
) -> Option<&'static str> {
    /// A band of blocks is held in memory whole.
    const MAX_BAND_WIDTH: usize = 1 << 16;
    let (width, family) = (spec.shape.last().copied().unwrap_or(0), scheme.layout.family);
    match (scheme.codec, scheme.layout.tile) {
        _ if spec.values() == 0 => Some("it is empty"),
        _ if family == Family::Quanto && ![2, 4].contains(&spec.shape.len()) => {
            Some("quanto takes only the 2-D weight of a Linear or the 4-D weight of a Conv2d")
        }
        (Codec::Affine { bits }, _) => affine::objection(spec, bits),
        _ if family == Family::Quanto => None,
        _ if matches!(stack, Some(Stack::Transposed)) => {
            Some("this family's experts are stored transposed; rename them with --map experts first")
        }
        _ if spec.shape.len() != 2 && (stack.is_none() || family == Family::Comfy) => {
            Some("this format takes only the matrix of a Linear")
        }
        (_, Tile::Group(16)) if width % 16 != 0 => Some("this format needs a width that is a multiple of 16"),
        (_, Tile::Group(32)) if width % 32 != 0 => Some("this format needs a width that is a multiple of 32"),
        (_, Tile::Block) if width > MAX_BAND_WIDTH => Some("it is wider than 65,536"),
        (_, Tile::Block) if layout::block_size(&checkpoint.config) != layout::DEFAULT_BLOCK => {
            Some("the config gives another block size than 128 by 128")
        }
        _ => None,
    }
}

fn dtype_of_codes(number: ckptforge_codec::Number) -> Dtype {
    crate::decode::BYTE_CODES
        .iter()
        .find(|(_, known)| *known == number)
        .map_or(Dtype::U8, |(dtype, _)| *dtype)
}
