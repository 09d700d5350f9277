//! Reads a jobs file.

use std::path::{Path, PathBuf};

use ckptforge_engine::{
    self as engine, ParseError, PlanContext, document, format, limits, one_or_many, parse_value,
};
use ckptforge_store::relative_to;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::conflicts;
use super::error::JobsFault;
use super::job::Job;
use super::sources::{expand, name_of};
use crate::error::Error;
use crate::recipe::read::built_in;
use crate::recipe::table::table;
use crate::recipe::{Recipe, Settings};

/// Stands for the source's name, in `dst` and `name`.
const PLACEHOLDER: &str = "{name}";
/// The keys of an [`Entry`]. All other keys of a job are [`Settings`].
const ENTRY_KEYS: &[&str] = &["src", "dst", "recipe", "name", "set"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    /// `format::check` reads this key. It is listed here so that it does not count as unknown.
    #[serde(default, rename = "format-version", alias = "format_version")]
    _format_version: u64,
    #[serde(default)]
    defaults: Map<String, Value>,
    #[serde(default)]
    job: Vec<Map<String, Value>>,
}

/// A `[[job]]` with the defaults filled in.
#[derive(Deserialize)]
struct Entry {
    #[serde(deserialize_with = "one_or_many")]
    src: Vec<String>,
    dst: String,
    /// A file's name, or the recipe itself.
    recipe: Value,
    name: Option<String>,
    #[serde(default, deserialize_with = "one_or_many")]
    set: Vec<String>,
}

/// Every job of the file at `path`, with globs expanded. Fails for what is wrong with the file as a whole.
pub(super) fn read(path: &Path, context: &mut PlanContext) -> engine::Result<Vec<Job>> {
    let document = document::read_toml(path)?;
    context.warn_repaired(path, &document.repairs);
    format::check(&document.value, path)?;
    let File { defaults, job: tables, .. } =
        parse_value(&document.value).map_err(|cause| JobsFault::key(cause).at(path))?;
    if tables.is_empty() {
        return Err(JobsFault::NoJobs.at(path));
    }
    let check_count =
        |count: usize| limits::JOBS.check(count).map_err(|limit| JobsFault::from(limit).at(path));
    check_count(tables.len())?;
    let mut jobs = Vec::new();
    for (keys, number) in tables.into_iter().zip(1..) {
        let in_job = |fault| JobsFault::InJob { number, fault: Box::new(fault) }.at(path);
        let Some((entry, settings)) = context.keep(parse(&defaults, keys).map_err(in_job)) else { continue };
        for pattern in &entry.src {
            jobs.extend(entry.jobs(pattern, &settings, path));
            check_count(jobs.len())?;
        }
    }
    for conflict in conflicts::find(&jobs) {
        context.keep::<()>(Err(JobsFault::Conflict(conflict).at(path)));
    }
    context.check()?;
    Ok(jobs)
}

fn parse(defaults: &Map<String, Value>, own: Map<String, Value>) -> Result<(Entry, Settings), JobsFault> {
    let mut keys = table(defaults.clone().into()).map_err(JobsFault::key)?;
    keys.extend(table(own.into()).map_err(JobsFault::key)?);
    let (entry, settings): (Map<_, _>, Map<_, _>) =
        keys.into_iter().partition(|(key, _)| ENTRY_KEYS.contains(&key.as_str()));
    let settings = parse_value(&settings.into()).map_err(settings_fault)?;
    let entry: Entry = parse_value(&entry.into()).map_err(JobsFault::key)?;
    if entry.src.is_empty() { Err(JobsFault::NoSources) } else { Ok((entry, settings)) }
}

fn settings_fault(cause: ParseError) -> JobsFault {
    if cause.is_unknown_key() {
        JobsFault::UnknownKey { cause: cause.into(), job_keys: ENTRY_KEYS }
    } else {
        JobsFault::key(cause)
    }
}

impl Entry {
    /// One job for each path that `pattern` matches. A bad glob gives one job, which fails.
    fn jobs(&self, pattern: &str, settings: &Settings, file: &Path) -> Vec<Job> {
        let folder = file.parent().unwrap_or(Path::new(""));
        let job = |source: PathBuf, recipe| {
            let fill = |template: &str| template.replace(PLACEHOLDER, &name_of(&source));
            let name = fill(self.name.as_ref().unwrap_or(&self.dst));
            let destination = relative_to(folder, fill(&self.dst));
            Job { name, source, destination, recipe }
        };
        match expand(folder, pattern) {
            Ok(sources) => {
                sources.into_iter().map(|source| job(source, self.recipe(settings, file))).collect()
            }
            Err(fault) => {
                let error = JobsFault::Glob { pattern: pattern.into(), fault }.at(file);
                vec![job(folder.join(pattern), Err(Error::new(error)))]
            }
        }
    }

    fn recipe(&self, settings: &Settings, file: &Path) -> Result<Recipe, Error> {
        let folder = file.parent().unwrap_or(Path::new(""));
        let recipe = match &self.recipe {
            Value::String(name) if built_in(name.as_ref()).is_some() => Recipe::from_file(name, &self.set)?,
            Value::String(name) => Recipe::from_file(folder.join(name), &self.set)?,
            inline => Recipe::from_value(inline.clone(), Some(file), &self.set, &mut PlanContext::default())
                .map_err(Error::new)?,
        };
        let mut recipe = recipe.with(settings.clone());
        recipe.has_loader_gate = true;
        // A path from `set` or `config` has no base folder yet, and counts from the jobs file like all others.
        for (_, input) in recipe.inputs() {
            if input.path().as_deref() == input.name().map(Path::new) {
                input.set_folder(folder);
            }
        }
        Ok(recipe)
    }
}
