//! `--emit-map`: the literal map from each old name to its new one.

use std::path::Path;

use ckptforge_engine::{NameMap, PlanContext, Result, document, names, some_of};
use ckptforge_store::{Destination, Fault, Guard, SmallFile, resolve};
use serde_json::{Map, Value, json};

use crate::report::StageReport;

/// A map that is ready to be written.
pub(crate) struct MapFile {
    /// Absent if the file has this text already, as after a dry run.
    file: Option<SmallFile>,
    text: String,
}

impl MapFile {
    pub fn new(path: &Path, map: NameMap, guard: &Guard, destination: &Destination) -> Result<MapFile> {
        if resolve(path).is_ok_and(|path| path.starts_with(destination.path())) {
            return Err(Fault::Unsuitable("--emit-map must name a file outside DST").at(path).into());
        }
        let entry = |(old, new): (String, Vec<String>)| {
            (old, if let [one] = &new[..] { json!(one) } else { json!(new) })
        };
        let text = format!("{:#}\n", Value::Object(Map::from_iter(map.into_iter().map(entry))));
        let is_there = path.is_file() && document::read_text(path).is_ok_and(|stored| stored == text);
        let file = if is_there { None } else { Some(guard.file(path, destination.is_forced())?) };
        Ok(MapFile { file, text })
    }

    pub fn write(&self) -> Result<()> {
        Ok(self.file.iter().try_for_each(|file| file.write(&self.text))?)
    }
}

/// A literal map holds only names, so whoever uses one must know where that is not enough.
pub(crate) fn warn_of_operations(stages: &[StageReport], context: &mut PlanContext) {
    let rearranged =
        stages.iter().flat_map(|stage| &stage.renamed).filter(|line| !line.operations.is_empty());
    let names = names::fold(rearranged.flat_map(|line| &line.from));
    if !names.is_empty() {
        context.warn(format!(
            "--emit-map: these tensors are also split, joined or permuted, which a literal map cannot repeat: {}",
            some_of(&names)
        ));
    }
}
