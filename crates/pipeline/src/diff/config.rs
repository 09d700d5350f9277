//! The keys in which two configs differ.

use std::collections::BTreeSet;

use ckptforge_engine::Result;
use ckptforge_formats::{Model, config, lower};
use serde_json::{Map, Value};

use super::report::ConfigDifference;

type Object = Map<String, Value>;

/// With `ignores_storage`, the keys that state dtypes and quantisation are left out.
pub(super) fn differences(a: &Model, b: &Model, ignores_storage: bool) -> Result<Vec<ConfigDifference>> {
    // Lowering puts the quantisation block back.
    let whole = |model: &Model| lower(model.clone(), None).map(|contents| contents.checkpoint.config.values);
    let mut found = Vec::new();
    walk("", &whole(a)?, &whole(b)?, ignores_storage, &mut found);
    Ok(found)
}

fn walk(path: &str, a: &Object, b: &Object, ignores_storage: bool, found: &mut Vec<ConfigDifference>) {
    let keys: BTreeSet<&String> = a.keys().chain(b.keys()).collect();
    for key in keys.into_iter().filter(|key| !(ignores_storage && config::is_storage_key(key))) {
        match (a.get(key), b.get(key)) {
            (Some(Value::Object(a)), Some(Value::Object(b))) => {
                walk(&format!("{path}{key}."), a, b, ignores_storage, found)
            }
            (Some(a), Some(b)) if is_same(a, b) => {}
            (a, b) => {
                found.push(ConfigDifference { key: format!("{path}{key}"), a: a.cloned(), b: b.cloned() })
            }
        }
    }
}

/// One writer's `10000` is another's `10000.0`.
fn is_same(a: &Value, b: &Value) -> bool {
    a == b || (a.is_f64() != b.is_f64() && a.as_f64() == b.as_f64())
}
