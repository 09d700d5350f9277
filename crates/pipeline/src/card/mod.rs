//! Makes the source's model card true of an output whose values are no longer the source's.

mod front_matter;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;

use ckptforge_codec::Float;
use ckptforge_codec::compare::Precision;
use ckptforge_engine::{Checkpoint, Error, ErrorKind, PlanContext, Result, SideFile, document};
use ckptforge_formats::loaders::Status;
use ckptforge_store::hub_model;
use serde::Deserialize;
use serde_json::Value;
use yaml_rust2::Yaml;

use self::front_matter::FrontMatter;
use crate::escape::{for_markdown, json_for_terminal};
use crate::loaders::Compatibility;
use crate::recipe::Recipe;
use crate::report::StageReport;
use crate::step::Step;

/// The section lies between these, so that a later conversion replaces it.
const START: &str = "<!-- ckptforge: start -->";
const END: &str = "<!-- ckptforge: end -->";
const RELATION_KEY: &str = "base_model_relation";
/// The relation of a model with a merged adapter to its base. The Hub keeps `merge` for blends of whole models.
const MERGED: &str = "finetune";
/// A longer option, such as a map, is left to the manifest.
const LONGEST_OPTION: usize = 120;

#[derive(Deserialize)]
struct Table {
    tags: BTreeMap<String, String>,
    load: BTreeMap<String, String>,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../mappings/card.toml")).expect("a valid built-in table")
});

/// What a card is to say.
pub(crate) struct Card<'a> {
    pub recipe: &'a Recipe,
    /// One for each of the recipe's steps.
    pub stages: &'a [StageReport],
    pub layouts: BTreeSet<&'static str>,
    pub compatibility: &'a BTreeMap<String, Compatibility>,
    pub source: &'a Path,
}

impl Card<'_> {
    /// Does nothing unless `checkpoint` has a card, and a stage has changed its values or their format.
    pub fn rewrite(&self, checkpoint: &mut Checkpoint, context: &mut PlanContext) -> Result<()> {
        let Some(path) = checkpoint.side_files.get(SideFile::CARD).and_then(SideFile::path) else {
            return Ok(());
        };
        if !self
            .recipe
            .steps
            .iter()
            .zip(self.stages)
            .any(|(step, stage)| is_lossy(step) && !stage.changed.is_empty())
        {
            return Ok(());
        }
        let text = match document::read_prose(path).map_err(Error::from) {
            // An empty card says nothing that could now be untrue.
            Ok(text) if text.is_empty() => return Ok(()),
            Err(error) if error.kind() < ErrorKind::Io => {
                context.warn(format!("the model card is copied as it is, and describes the source: {error}"));
                return Ok(());
            }
            text => text?,
        };
        let (front, body) = document::front_matter::split(&text);
        let earlier =
            body.split_once(START).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
        let front = match FrontMatter::parse(front) {
            Some(front) => self.front_matter(&front, earlier.is_some()),
            None => {
                context.warn("the model card's front matter is no plain YAML table, so it is left as it is");
                text[..text.len() - body.len()].to_owned()
            }
        };
        let (before, after) = earlier.unwrap_or(("", body));
        let gap = if earlier.is_some() { "" } else { "\n\n" };
        let text = format!("{front}{before}{START}\n{}{END}{gap}{after}", self.section());
        checkpoint.side_files.insert(SideFile::CARD.into(), SideFile::Text(text));
        Ok(())
    }

    /// `is_ours` says that an earlier conversion wrote the card, so that its `base_model` is the original.
    fn front_matter(&self, front: &FrontMatter, is_ours: bool) -> String {
        // Any other card's `base_model` is the source's own parent, of which this is no quantisation.
        let base = hub_model(self.source).or_else(|| front.strings("base_model").pop().filter(|_| is_ours));
        let mut tags = front.strings("tags");
        tags.retain(|tag| !TABLE.tags.contains_key(tag));
        let is_used =
            |(_, mark): &(&String, &String)| self.layouts.iter().any(|layout| layout.starts_with(*mark));
        tags.extend(TABLE.tags.iter().filter(is_used).map(|(tag, _)| tag.clone()));
        let tags = (!tags.is_empty()).then(|| Yaml::Array(tags.into_iter().map(Yaml::String).collect()));
        let was_merged =
            is_ours && hub_model(self.source).is_none() && front.strings(RELATION_KEY) == [MERGED];
        let is_merged = was_merged || self.recipe.steps.iter().any(|step| matches!(step, Step::Merge(_)));
        let relation =
            base.is_some().then(|| Yaml::String(if is_merged { MERGED } else { "quantized" }.into()));
        front.with(&[("base_model", base.map(Yaml::String)), (RELATION_KEY, relation), ("tags", tags)])
    }

    fn section(&self) -> String {
        let source = hub_model(self.source)
            .map_or("the model that is described below".into(), |name| for_markdown(&name));
        let format = match Vec::from_iter(self.layouts.iter().copied()).join(", ") {
            layouts if layouts.is_empty() => "unquantised floats".into(),
            layouts => layouts,
        };
        let mut lines = vec![
            "## This conversion".to_owned(),
            String::new(),
            format!(
                "ckptforge made these weights from {source}. The text after this section is about the original, and \
                 so are its figures."
            ),
            String::new(),
            format!("- Format: {format}"),
        ];
        for (loader, entry) in self.compatibility.iter().filter(|(_, entry)| entry.status != Status::No) {
            let how = TABLE.load.get(loader).map_or(String::new(), |how| format!(": {how}"));
            lines.push(format!("- Load it with {loader} ({}){how}", entry.status));
        }
        if self.compatibility.values().all(|entry| entry.status == Status::No) {
            lines.push(
                "- No stock loader is known to open it; `ckptforge dequantize` gives plain weights.".into(),
            );
        }
        lines.extend(["", "The recipe's stages, which `ckptforge.json` has in full:", ""].map(String::from));
        // An indented block needs no fence, which an option could close.
        let record = self.recipe.record();
        lines.extend(
            record["stage"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|stage| format!("    {}", stage_line(stage))),
        );
        lines.join("\n") + "\n\n"
    }
}

fn is_lossy(step: &Step) -> bool {
    match step {
        Step::Quantize(_) | Step::Hybrid(_) | Step::Dequantize(_) | Step::Merge(_) => true,
        Step::Cast(cast) => cast.precision() != Some(Precision::of_float(Float::F32)),
        Step::Rename(_) | Step::Compress(_) | Step::Decompress(_) => false,
    }
}

fn stage_line(stage: &Value) -> String {
    let mut stage = stage.clone();
    for option in stage.as_object_mut().into_iter().flat_map(|options| options.values_mut()) {
        if option.to_string().len() > LONGEST_OPTION {
            *option = "...".into();
        }
    }
    // With no `<`, no option can look like the end of the section.
    json_for_terminal(&stage.to_string()).replace('<', r"\u003c")
}
