//! The table of tied parameters in a file's header. mmgp ties nothing by itself, and raises on a parameter that a file
//! holds only under another name.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::architecture::Architecture;
use crate::model::Model;

const KEY: &str = "tied_weights_map_base64";

/// Writes the table for a model whose header has its config. Without facts about the model, the header stays as it is.
pub(crate) fn lower(model: &mut Model) {
    let is_wanted = model.embeds_config() && (model.loader.is_some() || model.metadata.contains_key(KEY));
    let Some(architecture) = Architecture::of(&model.config).filter(|_| is_wanted) else { return };
    let mut table: BTreeMap<&String, Vec<String>> = BTreeMap::new();
    for (alias, stored) in &architecture.class.aliases {
        if !model.weights.contains_key(alias) && model.tensor(stored).is_some() {
            table.entry(stored).or_default().push(alias.clone());
        }
    }
    if let Some(head) = model.tied_head().filter(|head| model.tensor(head.embedding).is_some()) {
        table.entry(head.embedding).or_default().push(head.weight);
    }
    if table.is_empty() {
        model.metadata.remove(KEY);
    } else {
        let text = BASE64_STANDARD.encode(serde_json::to_vec(&table).expect("only string keys"));
        model.metadata.insert(KEY.into(), text);
    }
}
