//! Drafts a key map from two copies of one model under different names.
//!
//! It reads only samples. `search` links tensors by their values, `ties` links by their names those that values
//! cannot tell apart, `generalize` makes rules of the links, and `render` writes them. The caller checks the
//! draft against every value.

mod align;
mod generalize;
mod link;
mod render;
mod sample;
mod search;
mod skeleton;
mod ties;
mod view;

use ckptforge_engine::{Progress, Result};

pub use self::render::DIALECTS;
use self::sample::Sample;
pub use self::sample::Subject;
use self::search::Search;

pub struct Draft {
    /// The map, as TOML.
    pub text: String,
    pub rules: usize,
    /// The names in A and in B that were linked by their names, since their values equal those of others.
    pub settled: Vec<[Vec<String>; 2]>,
    /// The names in A and in B that have no link, and whose values equal those of others.
    pub tied: [Vec<String>; 2],
    pub warnings: Vec<String>,
}

pub fn draft(subjects: &[Subject; 2], progress: &Progress) -> Result<Draft> {
    let samples = Sample::take_all(subjects, progress)?;
    let mut search = Search::new(&samples);
    search.link_by_values(progress)?;
    let by_values = search.links.len();
    ties::settle(&mut search, subjects)?;

    let rules = generalize::rules(&search.links, &samples);
    let mut warnings = Vec::new();
    let text = render::map(&rules, subjects, &mut warnings)?;
    let names = |ids: Vec<usize>| ids.into_iter().map(|id| samples[id].name.to_owned()).collect();
    let tied = |side| search.unlinked(side).filter(|id| search.is_tied(*id)).collect();
    Ok(Draft {
        text,
        rules: rules.len(),
        settled: search.links[by_values..].iter().map(|link| link.by_side(&samples).map(names)).collect(),
        tied: [0, 1].map(tied).map(names),
        warnings,
    })
}
