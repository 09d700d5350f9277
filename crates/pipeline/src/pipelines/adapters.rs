//! Shares the adapters of a merge among a pipeline's components.

use std::collections::BTreeMap;

use ckptforge_engine::Result;
use ckptforge_formats::diffusion::DENOISER;
use ckptforge_merge::{Lora, Merge};

use crate::components::choose;

/// The merge for each component that has one. `words` are those of `--component`, and `known` the pipeline's components.
pub(super) fn share(merge: &Merge, words: &[String], known: &[String]) -> Result<BTreeMap<String, Merge>> {
    let allowed = if words.is_empty() { known.to_vec() } else { choose::named(words, known)? };
    let meant = |word: &str| Vec::from_iter(allowed.iter().filter(|name| choose::means(word, name)).cloned());
    let mut merges: BTreeMap<String, Merge> = BTreeMap::new();
    let mut give = |names: Vec<String>, lora: Lora| -> Result<()> {
        // Wan2.2's two denoisers have the same names, and each has adapters of its own.
        let are_spelt_out = names.iter().all(|name| words.contains(name));
        let names = if are_spelt_out { names } else { vec![choose::only(names, "`merge`")?] };
        for name in names {
            merges.entry(name).or_insert(Merge { lora: Vec::new() }).lora.push(lora.clone());
        }
        Ok(())
    };
    for lora in &merge.lora {
        let parts = lora.components()?;
        let names_others = parts.iter().any(|part| *part != DENOISER);
        if names_others && parts.iter().all(|part| !meant(part).is_empty()) {
            for part in parts {
                give(meant(part), Lora { component: Some(part.into()), ..lora.clone() })?;
            }
        } else {
            // Tensors for a component that is absent or not chosen then find no weight, and are refused by name.
            give(choose::named_or_denoisers(words, known)?, lora.clone())?;
        }
    }
    Ok(merges)
}
