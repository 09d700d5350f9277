//! Why a merge is refused.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ckptforge_engine::{Checksum, Error, ParseError, Result, Spec, names, some_of};

#[derive(Debug, thiserror::Error)]
#[error("a strength is a finite number such as 0.8, and not `{0}`")]
pub struct BadStrength(pub String);

#[derive(Debug, thiserror::Error)]
pub(crate) enum MergeError {
    #[error("{}: {problem}", path.display())]
    Adapter { path: PathBuf, problem: Problem },
    #[error(
        "the recipe has only the checksum of an adapter (CRC-32 {0}); name the file with `--set merge.lora=FILE`"
    )]
    NotHeld(Checksum),
    #[error(
        "SRC is an adapter, not a model, so `{0}` does not take it; add it to its base model with `ckptforge merge BASE DST --lora SRC`"
    )]
    AdapterAsSource(&'static str),
    #[error("the adapter holds NaN or infinity in `{0}`")]
    NotFinite(String),
    #[error("DoRA cannot scale `{0}`, since one of its rows or columns is all zeros")]
    ZeroNorm(String),
    #[error("cannot decode `{name}`: {fault}")]
    Undecodable { name: String, fault: Fault },
    #[error(
        "an adapter changes the vocabulary to {size} tokens, but does not hold these at that size: {}",
        some_of(weights)
    )]
    PartlyResized { size: usize, weights: Vec<String> },
}

/// What is wrong with one adapter.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("holds no tensor of a LoRA adapter")]
    NoAdapter,
    #[error("has `peft_type` = {0}, and `merge` takes only \"LORA\", which includes DoRA")]
    OtherKind(String),
    #[error("has no adapter_config.json beside it, and only that file gives the adapter's scale")]
    NoConfig,
    #[error("{0}")]
    BadSettings(ParseError),
    #[error("has settings that ckptforge does not know, and that may change the result: {}", some_of(.0))]
    UnknownSettings(Vec<String>),
    #[error("has settings that `merge` does not take: {}", some_of(.0))]
    UnsupportedSettings(Vec<String>),
    #[error(
        "has `init_lora_weights` = {0}, so it may be meant for a base model that its initialisation changed; \
         save it as a plain LoRA, with PEFT's `path_initial_model_for_weight_conversion`"
    )]
    Initialization(String),
    #[error("{fault}: {}{}", some_of(tensors), fault.hint())]
    Tensors { fault: Fault, tensors: Vec<String> },
    #[error("the key map cannot take the merged weights back to the source's names: {0}")]
    NoWayBack(String),
}

impl Problem {
    pub fn at(self, path: &Path) -> Error {
        Error::rejected(MergeError::Adapter { path: path.into(), problem: self })
    }
}

/// Why some tensors of an adapter cannot be used. The names of those tensors follow the message.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub(crate) enum Fault {
    #[error("these tensors are of a {0} adapter, and `merge` takes only LoRA and DoRA")]
    OtherKind(String),
    #[error("these tensors are not part of any LoRA that ckptforge knows")]
    Unknown,
    #[error("these tensors lack their module's down or up matrix")]
    Incomplete,
    #[error("these tensors change a weight that other tensors of the adapter change too")]
    Twice,
    #[error("these tensors are {0}, where BF16, F16 or F32 is expected")]
    Dtype(String),
    #[error("these tensors should each hold one finite number")]
    BadAlpha,
    #[error("these tensors give another alpha than the adapter's settings")]
    TwoAlphas,
    #[error("the settings give rank {stated}, but these tensors have rank {found}")]
    Rank { stated: usize, found: usize },
    #[error("`use_dora` in the settings does not agree with whether these modules have a magnitude")]
    Magnitude,
    #[error("the model has no weight for these tensors, under its own names or a key map's")]
    NoWeight,
    #[error("the model's weight is {weight:?}, which does not fit {found} in these tensors")]
    Shape { weight: Vec<usize>, found: String },
    #[error("several parameters of their module have a shape that fits these tensors")]
    SeveralParameters,
    #[error(
        "these tensors are for stacks of square matrices, which versions of PEFT orient differently, and the adapter has no other stack to tell by"
    )]
    SquareStack,
    #[error(
        "transformers rearranges the weights of these tensors as it loads them, in a way that no key map knows"
    )]
    Rearranged,
    #[error("the weights of these tensors are FP8 with no scale")]
    Unscaled,
    #[error("the weights of these tensors cannot be changed, since {0}")]
    Undecodable(String),
    #[error("these tensors replace weights that an earlier adapter has changed")]
    Overwrites,
}

impl Fault {
    /// `found` are the adapter's tensors that do not fit a weight of the shape `weight`.
    pub fn shape<'a>(weight: &[usize], found: impl IntoIterator<Item = &'a Spec>) -> Fault {
        let found: Vec<String> = found.into_iter().map(|spec| format!("{:?}", spec.shape)).collect();
        Fault::Shape { weight: weight.into(), found: found.join(" and ") }
    }

    fn hint(&self) -> &'static str {
        match self {
            Fault::NoWeight | Fault::Unknown => {
                ". Check that SRC is the adapter's base model, with its config; to leave tensors out, copy the adapter with `ckptforge rename --drop`"
            }
            Fault::Shape { .. } => ". Check that SRC is the adapter's base model, with its config",
            Fault::Unscaled => ". If they were cast to FP8 unscaled, run `dequantize --allow-unscaled` first",
            Fault::Overwrites => ". Give this adapter first",
            _ => "",
        }
    }
}

/// The tensors of one adapter that cannot be used, by the reason.
#[derive(Default)]
pub(crate) struct Faults(BTreeMap<Fault, Vec<String>>);

impl Faults {
    pub fn add(&mut self, fault: Fault, tensors: impl IntoIterator<Item = impl Into<String>>) {
        self.0.entry(fault).or_default().extend(tensors.into_iter().map(Into::into));
    }

    /// How many tensors have a fault for which `is_counted` holds.
    pub fn count(&self, is_counted: impl Fn(&Fault) -> bool) -> usize {
        self.0.iter().filter(|(fault, _)| is_counted(fault)).map(|(_, tensors)| tensors.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn append(&mut self, other: Faults) {
        for (fault, tensors) in other.0 {
            self.add(fault, tensors);
        }
    }

    /// Fails with one error for each reason, if there are any.
    pub fn check(self, adapter: &Path) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let error = |(fault, tensors)| Problem::Tensors { fault, tensors: names::fold(tensors) }.at(adapter);
        Err(Error::Several(self.0.into_iter().map(error).collect()))
    }
}
