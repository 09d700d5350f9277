//! The compress step: which tensors go in which groups.

use std::sync::Arc;

use ckptforge_engine::{
    Checkpoint, Contents, Dtype, Error, HasInputs, Input, PlanContext, Result, names, some_of,
};
use ckptforge_formats::df11::CONFIG_KEY;
use ckptforge_formats::{Modules, roles};
use serde::{Deserialize, Serialize};

use crate::audience::Audience;
use crate::error::Df11Error;
use crate::group::{Member, weight_name};
use crate::grouping::Grouping;
use crate::infer::Inferred;
use crate::lowered::Lowered;
use crate::packer::GroupPacker;
use crate::patterns::PatternDict;
use crate::plain::{self, Classifier, Reason};
use crate::presets::{self, Preset};
use crate::{respell, storage, tied};

const INFERRED: &str = "the groups are inferred from the names. They decompress exactly, but this pattern_dict has \
    not been run in a loader. The loader renames nothing: if it prints \"Cannot find module path\", its results are wrong";

#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Compress {
    /// A preset, a config.json with `dfloat11_config`, or a bare pattern_dict [default: the preset
    /// that fits the names, else inferred groups]
    #[arg(long, value_name = "NAME|FILE")]
    patterns: Option<Input>,

    /// What the output is for [default: loader]
    #[arg(long = "for", value_name = "PURPOSE")]
    #[serde(rename = "for")]
    purpose: Option<Purpose>,

    /// With a preset for ComfyUI, store the source's names, and not those that its DF11 nodes need
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    keep_names: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Purpose {
    /// Only what the official loader can run
    Loader,
    /// Every BF16 tensor that is worth it; must be decompressed before use
    Storage,
}

/// A pattern_dict, and where it came from.
struct Choice {
    dict: PatternDict,
    /// How the summary describes the groups, such as "inferred groups".
    origin: String,
    audience: Audience,
    caveat: Option<&'static str>,
    preset: Option<Preset>,
}

impl Choice {
    fn of(preset: Preset, checkpoint: &Checkpoint) -> Choice {
        Choice {
            dict: preset.dict(tied::is_untied(checkpoint)),
            origin: format!("groups of the preset `{}`", preset.name),
            audience: if preset.is_for_comfyui() { Audience::ComfyUi } else { Audience::Dfloat11 },
            caveat: preset.caveat(),
            preset: Some(preset),
        }
    }

    fn given(patterns: &Input, checkpoint: &Checkpoint, context: &mut PlanContext) -> Result<Choice> {
        if let Some(preset) = presets::named(patterns) {
            return Ok(Choice::of(preset, checkpoint));
        }
        let dict = presets::read_dict(patterns, context)?;
        dict.check_python_syntax(context);
        Ok(Choice { dict, origin: "groups".into(), audience: Audience::Dfloat11, caveat: None, preset: None })
    }

    /// Chooses the preset that fits the checkpoint's names, or else infers groups from them.
    fn by_names(lowered: &Lowered, may_rename: bool, context: &mut PlanContext) -> Result<Choice> {
        let checkpoint = &lowered.checkpoint;
        let inferred = Inferred::new(checkpoint);
        // A preset that covers less than three quarters of what inference would was made for another model.
        let best_after = |prefix: &str| {
            let (preset, values) = presets::best_for(checkpoint, prefix, tied::is_untied(checkpoint))?;
            (values >= inferred.values / 4 * 3).then_some(preset)
        };
        if let Some(preset) = best_after("") {
            let choice = Choice::of(preset, checkpoint);
            if inferred.values == 0
                || Grouping::new(&choice.dict, lowered, &mut PlanContext::default()).is_ok()
            {
                return Ok(choice);
            }
            context.warn(format!(
                "the preset `{0}` fits the names, but not all of its members are BF16; `--patterns {0}` lists them",
                preset.name
            ));
        }
        if let Some((prefix, preset)) =
            presets::prefixes().iter().find_map(|prefix| Some((prefix, best_after(prefix)?)))
        {
            if may_rename && preset.is_for_comfyui() && respell::common_prefix(lowered).is_some() {
                return Ok(Choice::of(preset, checkpoint));
            }
            context.warn(format!(
                "ComfyUI will not load this: the preset `{}` fits only after `ckptforge rename --strip-prefix {prefix}`",
                preset.name
            ));
        }
        if inferred.values == 0 {
            return Err(Error::rejected(other_floats(lowered).unwrap_or(Df11Error::NothingToInfer)));
        }
        Ok(Choice {
            dict: inferred.dict(checkpoint)?,
            origin: "inferred groups".into(),
            // With facts about the architecture, the summary says what the loader makes of the names.
            caveat: (!Modules::of(&checkpoint.config).has_class()).then_some(INFERRED),
            audience: Audience::Dfloat11,
            preset: None,
        })
    }
}

impl HasInputs for Compress {
    fn inputs(&mut self) -> Vec<(&'static str, &mut Input)> {
        let files = self.patterns.iter_mut().filter(|patterns| presets::named(patterns).is_none());
        files.map(|patterns| ("patterns", patterns)).collect()
    }
}

impl Compress {
    /// Moves tensors into groups, after the model is lowered. Returns what can run the result, or `None`
    /// if there is no group.
    pub fn apply(&self, contents: &mut Contents, context: &mut PlanContext) -> Result<Option<Audience>> {
        let mut lowered = Lowered::take_from(contents);
        let audience = self.group(&mut lowered, context);
        lowered.give_back(contents);
        audience
    }

    fn group(&self, lowered: &mut Lowered, context: &mut PlanContext) -> Result<Option<Audience>> {
        let given =
            self.patterns.as_ref().map(|patterns| Choice::given(patterns, &lowered.checkpoint, context));
        let audience = match (self.purpose, given.transpose()?) {
            (Some(Purpose::Storage), given) => for_storage(given, lowered, context)?,
            (_, given) => {
                let choice =
                    given.map_or_else(|| Choice::by_names(lowered, !self.keep_names, context), Ok)?;
                if let Some(preset) =
                    choice.preset.filter(|preset| preset.is_for_comfyui() && !self.keep_names)
                {
                    respell::apply(preset, lowered, context)?;
                }
                for_loader(choice, lowered, context)?
            }
        };
        Ok((!lowered.checkpoint.packers.is_empty()).then_some(audience))
    }
}

fn for_loader(mut choice: Choice, lowered: &mut Lowered, context: &mut PlanContext) -> Result<Audience> {
    let tied = tied::embedding(&lowered.checkpoint).cloned();
    let head = names::weight_of(roles::head_module());
    if let Some(embedding) = &tied {
        let tensors = &mut lowered.checkpoint.tensors;
        tensors.insert(head.clone(), tensors[embedding].clone());
    }
    let grouping = Grouping::new(&choice.dict, lowered, context)?;
    let checkpoint = &mut lowered.checkpoint;
    if grouping.groups.is_empty() {
        context.mismatch(Some("there is no weight to compress".into()));
    }
    if let Some(caveat) = choice.caveat {
        context.warn(caveat);
    }

    // The loader does not tie a head to a compressed embedding: it would give wrong logits.
    let holder =
        tied.as_ref().and_then(|embedding| grouping.holder_of(embedding).or(grouping.holder_of(&head)));
    if let Some(embedding) = &tied {
        if holder.is_some() {
            context.warn(format!(
                "`{head}` is tied to `{embedding}`; the loader needs both once either is compressed, so the head is stored too. \
                 Leaving both out of the pattern_dict gives a smaller file"
            ));
        } else {
            checkpoint.tensors.remove(&head);
        }
    }

    let members = grouping.groups.iter().flat_map(|(group, members)| {
        members.iter().map(move |member| (weight_name(group, member), member.is_empty()))
    });
    let unfit = members.filter(|(weight, is_alone)| plain::breaks_loader(weight, *is_alone, checkpoint));
    let unfit = names::fold(unfit.map(|(weight, _)| weight));
    if !unfit.is_empty() {
        choice.audience = Audience::Nobody;
        context.warn(format!(
            "the loader runs only Linear members, and by their names or shapes these are not: {}",
            some_of(&unfit)
        ));
    }

    let classifier = Classifier::new(checkpoint);
    let has_plain_experts = checkpoint.tensors.iter().any(|(name, tensor)| {
        tensor.spec.shape.len() == 2
            && classifier.objection(name, &tensor.spec) == Some(Reason::Experts)
            && grouping.holder_of(name).is_none()
    });
    if has_plain_experts && choice.audience == Audience::Dfloat11 {
        choice.audience = Audience::SameExpertNames;
        context.warn(
            "the experts stay plain; --for storage compresses them. transformers 5 renames and stacks the experts of most \
             models as it loads them, which the DF11 loader does not: it would skip them and give wrong results",
        );
    }

    let tied_copy = holder.map(|group| TiedCopy { group, head: &head });
    pack(&grouping, &choice, tied_copy, checkpoint, context);
    if !grouping.groups.is_empty() {
        // A single file has no config.json, and its loader must be given the pattern_dict.
        checkpoint.metadata.insert(CONFIG_KEY.into(), grouping.config.to_string());
        checkpoint.metadata.entry("format".into()).or_insert("pt".into());
        checkpoint.config.values.insert(CONFIG_KEY.into(), grouping.config);
    }
    let classifier = Classifier::new(&lowered.checkpoint);
    plain::report(lowered, |name, spec| classifier.objection(name, spec).unwrap_or(Reason::NoGroup), context);
    Ok(choice.audience)
}

/// The config gets no `dfloat11_config`, so the official loader refuses the output rather than misread it.
fn for_storage(given: Option<Choice>, lowered: &mut Lowered, context: &mut PlanContext) -> Result<Audience> {
    if let Some(given) = given {
        let grouping = Grouping::new(&given.dict, lowered, context)?;
        pack(&grouping, &given, None, &mut lowered.checkpoint, context);
    }
    storage::pack(lowered, context);
    if lowered.checkpoint.packers.is_empty() {
        if let Some(error) = other_floats(lowered) {
            return Err(Error::rejected(error));
        }
        context.mismatch(Some("there is no BF16 tensor large enough to compress".into()));
    }
    plain::report(lowered, |_, spec| storage::objection(spec).unwrap_or(Reason::NoGroup), context);
    Ok(Audience::Nobody)
}

/// An output head that is stored only because the loader needs it, and the group whose record says so.
#[derive(Clone, Copy)]
struct TiedCopy<'a> {
    group: &'a str,
    head: &'a str,
}

/// Moves the members of each group into its packer.
fn pack(
    grouping: &Grouping,
    choice: &Choice,
    tied_copy: Option<TiedCopy>,
    checkpoint: &mut Checkpoint,
    context: &mut PlanContext,
) {
    for (group, members) in &grouping.groups {
        let take = |member: &String| {
            let tensor = checkpoint.tensors.remove(&weight_name(group, member))?;
            Some((Member::new(member, tensor.spec.shape.clone()), tensor))
        };
        let members = members.iter().filter_map(take).collect();
        let copy = tied_copy.filter(|copy| copy.group == group).map(|copy| copy.head.to_owned());
        let packer = GroupPacker::new(group, members, copy, context.diagnostics.clone());
        checkpoint.packers.push(Arc::new(packer));
        context.changed(&format!("compressed to DF11, as {}", choice.origin), group);
    }
}

/// The error for a model whose matrices are F16 or F32.
fn other_floats(lowered: &Lowered) -> Option<Df11Error> {
    let plain = lowered.lone_tensors();
    let matrices =
        || plain.iter().filter(|(_, tensor)| tensor.spec.shape.len() >= 2 && tensor.spec.float().is_some());
    let (_, largest) = matrices().max_by_key(|(_, tensor)| tensor.spec.values())?;
    let dtype = largest.spec.dtype;
    let members =
        names::fold(matrices().filter(|(_, tensor)| tensor.spec.dtype == dtype).map(|(name, _)| name));
    (dtype != Dtype::BF16).then(|| Df11Error::NotBf16 { dtype: dtype.to_string(), members })
}
