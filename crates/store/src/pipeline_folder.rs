//! A diffusers pipeline: a folder with `model_index.json`, and a subfolder for each component.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::boundary::Boundary;
use crate::config::Config;
use crate::error::{Fault, Result, some_of};
use crate::limits;
use crate::location::{Pin, is_file};
use crate::naming::{Naming, PIPELINE_INDEX, is_index, is_safetensors_file, is_torch_file, is_torch_index};
use crate::paths::is_plain_name;
use crate::selection::is_torch_weights;
use crate::side_files::{self, SideFiles};

/// A pipeline, of which only the index and the names of the files have been read.
pub struct PipelineFolder {
    pub folder: PathBuf,
    /// The components that have weights, by name.
    pub components: Vec<String>,
    pub warnings: Vec<String>,
    /// Every component that the index names, tokenizers and schedulers too.
    named: Vec<String>,
    files: BTreeMap<String, PathBuf>,
    _pin: Pin,
}

impl PipelineFolder {
    pub const INDEX: &str = PIPELINE_INDEX;

    /// Opens a pipeline by its folder or its index. Returns `None` for anything else.
    pub fn open(path: &Path) -> Result<Option<PipelineFolder>> {
        let _pin = Pin::new(path)?;
        let parent =
            || path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let folder = if path.ends_with(PIPELINE_INDEX) { parent() } else { path };
        if !is_file(&folder.join(PIPELINE_INDEX)) {
            return Ok(None);
        }
        let files = side_files::model_files(folder)?;
        // A folder with a weights index of its own is that checkpoint, whatever lies beside it.
        if folder == path && files.keys().any(|name| !name.contains('/') && is_index(name)) {
            return Ok(None);
        }
        let index_path = Boundary::file_in(folder, PIPELINE_INDEX)?;
        let index = Config::read(&index_path)?;
        // A component's entry is its library and its class, or two nulls if the pipeline goes without it.
        let is_component = |entry: &Value| {
            entry.as_array().is_some_and(|pair| pair.len() == 2 && pair.iter().all(Value::is_string))
        };
        let entries = index.values.iter().filter(|(name, entry)| is_plain_name(name) && is_component(entry));
        let mut named: Vec<String> = entries.map(|(name, _)| name.clone()).collect();
        limits::COMPONENTS.check(named.len()).map_err(|limit| Fault::from(limit).at(&index_path))?;
        named.sort();

        let mut pipeline = PipelineFolder {
            folder: folder.into(),
            components: Vec::new(),
            warnings: Vec::new(),
            named,
            files,
            _pin,
        };
        let mut lacking = Vec::new();
        for name in &pipeline.named {
            if pipeline.files.contains_key(name) {
                // A link to a folder is listed as a file, and is followed only with --follow-links.
                Boundary::file_in(folder, name)?;
            }
            let own: Vec<&str> = pipeline.files_of(name).map(|(file, _)| &file[name.len() + 1..]).collect();
            if own
                .iter()
                .any(|file| !file.contains('/') && (is_safetensors_file(file) || is_torch_weights(file)))
            {
                pipeline.components.push(name.clone());
            } else if own.is_empty() || own == [Config::FILE] {
                lacking.push(name.clone());
            }
        }
        if !lacking.is_empty() {
            let warning =
                format!("{PIPELINE_INDEX} names components whose files are missing: {}", some_of(&lacking));
            pipeline.warnings.push(warning);
        }
        Ok(Some(pipeline).filter(|pipeline| !pipeline.components.is_empty()))
    }

    pub fn path_of(&self, component: &str) -> PathBuf {
        self.folder.join(component)
    }

    fn files_of(&self, component: &str) -> impl Iterator<Item = (&String, &PathBuf)> {
        let prefix = format!("{component}/");
        self.files.range(prefix.clone()..).take_while(move |(name, _)| name.starts_with(&prefix))
    }

    /// The files to copy if the components in `converted` are written anew: those of the other components, and the
    /// side files. A component's weights in a second format are left out, as are weights that belong to no component.
    pub fn other_files(&self, converted: &[String], warnings: &mut Vec<String>) -> Result<SideFiles> {
        let boundary = Boundary::of(&self.folder)?;
        let mut others = self.files.clone();
        others.retain(|file, _| {
            file.split_once('/').is_none_or(|(top, _)| !self.named.iter().any(|name| name == top))
        });
        let mut selected = side_files::select(others, &boundary, warnings);
        for name in self.named.iter().filter(|name| !converted.contains(name)) {
            let own = |file: &str| Naming::of(&file[name.len() + 1..]);
            let in_safetensors = self.files_of(name).filter(|(file, _)| is_safetensors_file(file));
            let in_safetensors: Vec<Naming> = in_safetensors.map(|(file, _)| own(file)).collect();
            let is_spare = |file: &str| match file {
                _ if is_torch_file(file) || is_torch_index(file) => in_safetensors.contains(&own(file)),
                _ if is_safetensors_file(file) || is_index(file) => false,
                _ => self.components.contains(name) && side_files::is_weights(file),
            };
            for (file, path) in self.files_of(name) {
                if is_spare(file) {
                    selected.left_out.push(file.clone());
                } else {
                    boundary.check(path)?;
                    selected.copied.insert(file.clone(), path.clone());
                }
            }
        }
        Ok(selected)
    }
}
