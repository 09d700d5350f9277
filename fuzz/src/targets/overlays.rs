//! Overlays, manifests, and the records in `DST.partial`.

use std::path::Path;

use ckptforge_pipeline::{ApplySettings, Progress, Recipe, apply, convert, finish};

use crate::bundle;
use crate::runs::{self, Outcome};

const BASE: &str = "/fixed/stacked";

const STAGES: [&str; 4] = [
    "{ kind = 'rename', map = 'experts', to = 'per-expert' }",
    "{ kind = 'quantize', qtype = 'qint4', include = 'o_proj' }",
    "{ kind = 'quantize', format = 'mxfp8', tier = { module_prefixes = ['o_proj'] } }, { kind = 'rename', drop = 'gate' }",
    "{ kind = 'compress' }",
];

fn made(folder: &str, settings: &str, stages: &str, part: Option<&str>) -> Vec<u8> {
    bundle::unpack(&[]);
    let recipe = Recipe::from_toml(&format!("{settings}\nstage = [{stages}]")).unwrap();
    let mut options = runs::options();
    options.part = part.map(|part| part.parse().unwrap());
    convert(BASE, folder, &recipe, &options, &Progress::default()).unwrap();
    bundle::pack(&part.map_or(folder.into(), |_| format!("{folder}.partial")))
}

pub fn seeds() -> Vec<Vec<u8>> {
    let overlays = STAGES.map(|stages| made("overlay", "overlay = true", stages, None));
    let outputs = STAGES.map(|stages| made("made", "", stages, None));
    let parts = made("parts", "max-shard-size = 600", STAGES[1], Some("0/1"));
    overlays.into_iter().chain(outputs).chain([parts]).collect()
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    let mut options = runs::options();
    let progress = Progress::default();
    if Path::new("overlay").exists() {
        runs::clear_output();
        let applied = apply(
            BASE.as_ref(),
            "overlay".as_ref(),
            "out".as_ref(),
            ApplySettings::default(),
            &options,
            &progress,
        );
        return runs::check_output(applied).and(runs::verify("overlay", None, Some(BASE)));
    }
    if Path::new("parts.partial").exists() {
        // An input can put a folder where a record should be, so an I/O error is acceptable here.
        finish("parts")?;
        return Ok(());
    }
    let verified = runs::verify("made", Some(BASE), None);
    options.force = true;
    let replaced = convert("/fixed/wide", "made", &runs::recipe("kind = 'rename'")?, &options, &progress);
    verified?;
    replaced?;
    Ok(())
}
