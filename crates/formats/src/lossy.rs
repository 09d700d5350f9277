//! Which weights had lost precision before ckptforge read them.

use std::collections::HashSet;

use crate::model::Model;

/// The weights that a source has quantised. An error that is measured against one understates the loss.
#[derive(Default)]
pub struct Lossy {
    /// The names of its plain floats, or `None` if it has nothing else. A later rename makes any name suspect.
    exact: Option<HashSet<String>>,
}

impl Lossy {
    /// What is then not known, and why.
    pub const UNKNOWN: &str = "the error from the original model";
    pub const WHY: &str = "these are measured against a source that is itself quantised";

    pub fn of(source: &Model) -> Lossy {
        let has_quantized = source.quantized().next().is_some() || !source.unscaled().is_empty();
        let exact = || {
            source.plain().filter(|(_, tensor)| !tensor.spec.is_fp8()).map(|(name, _)| name.clone()).collect()
        };
        Lossy { exact: has_quantized.then(exact) }
    }

    pub fn includes(&self, name: &str) -> bool {
        self.exact.as_ref().is_some_and(|exact| !exact.contains(name))
    }
}
