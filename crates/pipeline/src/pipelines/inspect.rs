//! What a pipeline holds.

use ckptforge_engine::{ErrorKind, Result};
use ckptforge_formats::loaders::Loader;
use ckptforge_rename::ranks;
use ckptforge_store::PipelineFolder;

use super::claim;
use crate::describe::{Inspection, describe};
use crate::report::ComponentReport;

/// One component as it is stored.
pub(super) struct Stored {
    pub report: ComponentReport,
    pub library: Loader,
    /// Its names start with the component's folder.
    pub inspection: Inspection,
}

impl Stored {
    /// Returns `None`, with a warning, if the folder is sound but holds no single checkpoint.
    pub fn open(pipeline: &PipelineFolder, name: &str, warnings: &mut Vec<String>) -> Result<Option<Stored>> {
        let (checkpoint, origin) = match ranks::open(&pipeline.path_of(name), &[]) {
            Err(error) if error.kind() == ErrorKind::Input && !error.is_damage() => {
                warnings.push(format!("the tensors of {name} are not counted: {error}"));
                return Ok(None);
            }
            opened => opened?,
        };
        let library = claim::library(&checkpoint.config);
        let mut inspection = describe(checkpoint, origin)?;
        let tensors = inspection.tensors.iter_mut().map(|tensor| &mut tensor.name);
        let folded = inspection.folded.iter_mut().map(|line| &mut line.name);
        for own in tensors.chain(folded).chain(&mut inspection.files) {
            *own = format!("{name}/{own}");
        }
        let report = ComponentReport {
            name: name.into(),
            size: inspection.input,
            layouts: inspection
                .layouts
                .keys()
                .copied()
                .filter(|layout| *layout != Inspection::UNSCALED)
                .collect(),
            compatibility: inspection.compatibility.clone(),
            converted: None,
        };
        Ok(Some(Stored { report, library, inspection }))
    }
}

pub(crate) fn inspect(pipeline: &PipelineFolder) -> Result<Inspection> {
    let mut whole = Inspection { warnings: pipeline.warnings.clone(), ..Inspection::default() };
    let mut libraries = Vec::new();
    for name in &pipeline.components {
        let Some(Stored { report, library, inspection }) = Stored::open(pipeline, name, &mut whole.warnings)?
        else {
            continue;
        };
        whole.input.extend(inspection.input);
        for (dtype, totals) in inspection.dtypes {
            whole.dtypes.entry(dtype).or_default().extend(totals);
        }
        for (layout, count) in inspection.layouts {
            *whole.layouts.entry(layout).or_default() += count;
        }
        for kind in inspection.made_by {
            if !whole.made_by.contains(&kind) {
                whole.made_by.push(kind);
            }
        }
        whole.files.extend(inspection.files);
        whole.folded.extend(inspection.folded);
        whole.tensors.extend(inspection.tensors);
        whole.warnings.extend(inspection.warnings.iter().map(|warning| format!("{name}: {warning}")));
        whole.components.push(report);
        libraries.push(library);
    }
    let verdict = claim::verdict(whole.components.iter().zip(libraries));
    whole.compatibility.insert(Loader::Diffusers.to_string(), verdict);
    Ok(whole)
}
