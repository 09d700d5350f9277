//! One of the models in an all-in-one file.

use serde_json::{Value, json};

/// The tensors of one model in a file that may hold several.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Component {
    pub name: String,
    /// What all its tensors' names start with, such as `text_encoders.t5xxl.`.
    pub prefix: String,
    /// What stands before the names that the model has by itself, such as `text_encoders.t5xxl.transformer.`.
    pub root: String,
}

impl Component {
    /// The options of the rename that leaves only this component, under the names that it has by itself.
    pub fn rename_to_take_out(&self) -> Value {
        json!({"keep": format!("re:{}.*", fancy_regex::escape(&self.root)), "strip-prefix": self.root})
    }
}
