//! The keys of a recipe, a stage or a job, before they are parsed as options.

use serde_json::{Map, Value};

use super::error::TableError;

pub(super) type Table = Map<String, Value>;

/// A table of options, in which `_` in a key means `-`.
pub(crate) fn table(value: Value) -> Result<Table, TableError> {
    let Value::Object(options) = value else { return Err(TableError::NotATable) };
    let mut table = Table::new();
    for (key, value) in options {
        if table.insert(key.replace('_', "-"), value).is_some() {
            return Err(TableError::DuplicateKey(key));
        }
    }
    Ok(table)
}
