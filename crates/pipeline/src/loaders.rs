//! Says which loaders open an output, and warns where the answer may surprise.

use std::collections::BTreeSet;

use ckptforge_df11::Audience;
use ckptforge_engine::{PlanContext, some_of};
use ckptforge_formats::{Model, Support, config, df11};
use ckptforge_rename::RENAMED;

use crate::report::StageReport;
use crate::step::Step;

/// What can be said of a model's loaders before it is lowered and compressed.
pub(crate) struct Claim {
    support: Support,
    layouts: BTreeSet<&'static str>,
    /// The modules that a server fuses with one in another format.
    split_siblings: Vec<String>,
    describes_a_model: bool,
    is_renamed: bool,
}

impl Claim {
    /// `history` has the steps that made `model`, each with its report.
    pub fn new<'a>(model: &Model, history: impl Iterator<Item = (&'a Step, &'a StageReport)>) -> Claim {
        let mut is_renamed = false;
        // The source's own choice of modules is not questioned, and a hybrid checks its choice itself.
        let mut has_new_selection = false;
        for (step, report) in history {
            match step {
                Step::Rename(_) => {
                    is_renamed |= report.changed.iter().any(|tally| tally.what.ends_with(RENAMED))
                }
                Step::Quantize(_) | Step::Dequantize(_) => has_new_selection |= !report.changed.is_empty(),
                Step::Hybrid(_) => {
                    is_renamed = false;
                    has_new_selection = false;
                }
                _ => {}
            }
        }
        let mut support = model.support();
        let mut split_siblings = Vec::new();
        if has_new_selection {
            split_siblings = model.split_siblings();
            if let (Support::Loaders { .. }, Some(why)) = (&support, model.selection_objection()) {
                support = Support::Nobody(why);
            }
        }
        let describes_a_model = config::describes_a_model(&model.config);
        Claim { support, layouts: model.layout_names(), split_siblings, describes_a_model, is_renamed }
    }

    /// `audience` is that of the output's DF11 groups, if it has any.
    pub fn loaders(
        mut self,
        audience: Option<Audience>,
        is_single_file: bool,
        context: &mut PlanContext,
    ) -> String {
        if !self.split_siblings.is_empty() {
            context.warn(format!(
                "servers fuse these modules, but they are in different formats: {}",
                some_of(&self.split_siblings)
            ));
        }
        if audience.is_some() && !self.layouts.is_empty() {
            self.layouts.insert(df11::NAME);
            self.support = Support::Nobody(format!(
                "no loader reads a mix of {}",
                Vec::from_iter(self.layouts).join(", ")
            ));
        }
        let (loaders, needs_config, warning) = match (self.support, audience) {
            (Support::Nobody(why), _) => {
                context.warn(format!("only ckptforge opens the result: {why}"));
                return format!("only ckptforge: {why}");
            }
            (_, Some(audience)) if !audience.needs_config(is_single_file) => {
                return audience.loaders(is_single_file).into();
            }
            (_, Some(audience)) => (audience.loaders(is_single_file).into(), true, None),
            (Support::Plain, None) => ("any loader of safetensors files".into(), false, None),
            (Support::Loaders { loaders, needs_config, warning }, None) => (loaders, needs_config, warning),
        };
        if needs_config && is_single_file {
            context.warn("this format's loaders need a config.json, which a single file lacks; write a folder to get one");
        } else if needs_config && !self.describes_a_model {
            context.warn("the source has no config.json, so the one written describes only the format; pass the model's with --config");
        }
        context.warnings.extend(warning);
        if self.is_renamed {
            format!("{loaders}; the model's code must expect the new names")
        } else {
            loaders
        }
    }
}
