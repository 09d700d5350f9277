//! Reads a jobs file.

use std::path::{Path, PathBuf};

use ckptforge_engine::{self as engine, PlanContext, document, format, limits, one_or_many, parse_value};
use ckptforge_store::{Destination, is_on_hub, relative_to, weights_stem};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::Error;
use crate::recipe::{Recipe, Settings, built_in, table};

/// Stands for the source's name, in `dst` and `name`.
const PLACEHOLDER: &str = "{name}";
const WILDCARDS: [char; 3] = ['*', '?', '['];
const OWN_KEYS: [&str; 5] = ["src", "dst", "recipe", "name", "set"];

/// One conversion.
pub(super) struct Job {
    pub name: String,
    pub source: PathBuf,
    pub destination: PathBuf,
    /// A job that cannot be set up fails alone, like one that cannot be planned.
    pub recipe: Result<Recipe, Error>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    /// Checked before the file is parsed.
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

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
struct BadJobs {
    path: PathBuf,
    problem: String,
}

fn bad(path: &Path, problem: String) -> engine::Error {
    engine::Error::rejected(BadJobs { path: path.into(), problem })
}

/// Every job of the file at `path`, with globs expanded. Fails for what is wrong with the file as a whole.
pub(super) fn read(path: &Path, context: &mut PlanContext) -> engine::Result<Vec<Job>> {
    let document = document::read_toml(path)?;
    context.warn_repaired(path, &document.repairs);
    format::check(&document.value, path)?;
    let File { defaults, job: tables, .. } =
        parse_value(&document.value).map_err(|problem| bad(path, problem))?;
    if tables.is_empty() {
        return Err(bad(path, "it needs at least one [[job]], with `src`, `dst` and `recipe`".into()));
    }
    limits::JOBS.check(tables.len()).map_err(|limit| bad(path, limit.to_string()))?;
    let mut jobs = Vec::new();
    for (index, own) in tables.into_iter().enumerate() {
        let parsed =
            parse(&defaults, own).map_err(|problem| bad(path, format!("job {}: {problem}", index + 1)));
        let Some((entry, settings)) = context.keep(parsed) else { continue };
        for job in entry.jobs(&settings, path) {
            jobs.push(job);
            limits::JOBS.check(jobs.len()).map_err(|limit| bad(path, limit.to_string()))?;
        }
    }
    for problem in clashes(&jobs) {
        context.problem(BadJobs { path: path.into(), problem });
    }
    context.check().map(|()| jobs)
}

fn parse(defaults: &Map<String, Value>, own: Map<String, Value>) -> Result<(Entry, Settings), String> {
    let mut keys = table(defaults.clone().into())?;
    keys.extend(table(own.into())?);
    let (entry, settings): (Map<_, _>, Map<_, _>) =
        keys.into_iter().partition(|(key, _)| OWN_KEYS.contains(&key.as_str()));
    let settings = parse_value(&settings.into())
        .map_err(|problem| format!("{problem}, or one of `{}`", OWN_KEYS.join("`, `")))?;
    let entry: Entry = parse_value(&entry.into())?;
    if entry.src.is_empty() { Err("`src` is an empty list".into()) } else { Ok((entry, settings)) }
}

impl Entry {
    fn jobs(&self, settings: &Settings, file: &Path) -> impl Iterator<Item = Job> {
        let folder = file.parent().unwrap_or(Path::new(""));
        let job = move |source: PathBuf, recipe| {
            let fill = |template: &str| template.replace(PLACEHOLDER, &name_of(&source));
            let destination = fill(&self.dst);
            Job {
                name: self.name.as_deref().map_or(destination.clone(), fill),
                destination: relative_to(folder, destination),
                source,
                recipe,
            }
        };
        self.src.iter().flat_map(move |pattern| match expand(folder, pattern) {
            Ok(sources) => {
                sources.into_iter().map(|source| job(source, self.recipe(settings, file))).collect()
            }
            Err(problem) => vec![job(folder.join(pattern), Err(Error::new(bad(file, problem))))],
        })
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
        // What `set` and `config` name has no folder yet, as if it came from the command line.
        for (_, input) in recipe.inputs() {
            if input.path().as_deref() == input.name().map(Path::new) {
                input.set_folder(folder);
            }
        }
        Ok(recipe)
    }
}

/// The paths that `pattern` matches, in order; or itself, if it is no glob.
fn expand(folder: &Path, pattern: &str) -> Result<Vec<PathBuf>, String> {
    let literal = relative_to(folder, pattern);
    if is_on_hub(&literal) || literal.exists() || !pattern.contains(WILDCARDS) {
        return Ok(vec![literal]);
    }
    let wrong = |problem: &dyn std::fmt::Display| format!("the glob `{pattern}`: {problem}");
    // Each `*/..` would multiply the paths to look at.
    if pattern.split(['/', '\\']).skip_while(|part| !part.contains(WILDCARDS)).any(|part| part == "..") {
        return Err(wrong(&"`..` cannot follow a wildcard"));
    }
    let whole = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches = glob::glob_with(&whole.to_string_lossy(), options).map_err(|error| wrong(&error.msg))?;
    let matches = matches.take(limits::JOBS.most as usize + 1);
    let mut paths = matches.collect::<Result<Vec<_>, _>>().map_err(|error| wrong(&error))?;
    limits::JOBS.check(paths.len()).map_err(|limit| wrong(&limit))?;
    paths.retain(|path| path.extension().is_none_or(|extension| extension != "partial"));
    if paths.is_empty() { Err(wrong(&"nothing matches it")) } else { Ok(paths) }
}

/// The last part of a path, without a revision or the suffix of a weights file.
fn name_of(source: &Path) -> String {
    let name = source.file_name().unwrap_or_default().to_string_lossy();
    let name = if is_on_hub(source) { name.split('@').next().unwrap_or_default() } else { &name };
    weights_stem(name).unwrap_or(name).into()
}

/// Where one job would write what another writes or reads, however the paths are spelled.
fn clashes(jobs: &[Job]) -> Vec<String> {
    let resolve = |path: &Path| {
        Destination::unchecked(path, false, Default::default(), &[]).ok().map(|place| place.path().to_owned())
    };
    let places: Vec<_> = jobs.iter().map(|job| (resolve(&job.source), resolve(&job.destination))).collect();
    let mut problems = Vec::new();
    for (first, (_, written)) in places.iter().enumerate() {
        let Some(written) = written else { continue };
        let is_within = |path: &Option<PathBuf>| path.as_ref().is_some_and(|path| path.starts_with(written));
        let clash = places.iter().enumerate().filter(|(second, _)| *second != first).find_map(|(second, (read, other))| {
            let [a, b] = [first, second].map(|at| jobs[at].source.display());
            let shown = jobs[first].destination.display();
            if other.as_ref() == Some(written) {
                (first < second).then(|| {
                    format!("the jobs for {a} and {b} have one dst, {shown}; {PLACEHOLDER} in it stands for each source's name")
                })
            } else if is_within(other) {
                Some(format!("the dst of the job for {b} lies inside another dst, {shown}"))
            } else {
                is_within(read).then(|| {
                    format!("the src {b} is written by another job, as {shown}; chain the stages in one recipe instead")
                })
            }
        });
        problems.extend(clash);
    }
    problems
}
