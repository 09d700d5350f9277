//! One conversion of a batch.

use std::path::PathBuf;

use crate::error::Error;
use crate::recipe::Recipe;

pub(super) struct Job {
    pub name: String,
    pub source: PathBuf,
    pub destination: PathBuf,
    /// An error here fails only this job, as an error in planning does.
    pub recipe: Result<Recipe, Error>,
}

impl Job {
    /// The source, and the files that the recipe reads.
    pub fn inputs(&self) -> Vec<PathBuf> {
        let mut inputs = vec![self.source.clone()];
        if let Ok(recipe) = &self.recipe {
            inputs.extend(recipe.clone().paths());
        }
        inputs
    }
}
