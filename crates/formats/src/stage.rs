//! What a stage is.

use ckptforge_engine::{PlanContext, Result};

use crate::model::Model;

/// One step of a recipe. It changes a model's weights lazily, and reads no tensor data but for a survey.
pub trait Stage {
    /// Returns an error when it cannot go on, and otherwise tells `context` of every problem it finds.
    /// Callers use [`Model::run`].
    fn apply(&self, model: &mut Model, context: &mut PlanContext) -> Result<()>;
}

impl Model {
    /// Applies `stage`, and then makes the model's declarations true again. The next stage therefore
    /// sees what it would see if the model were written and read back.
    pub fn run(&mut self, stage: &dyn Stage, context: &mut PlanContext) -> Result<()> {
        let applied = stage.apply(self, context).and_then(|()| self.check_limits());
        context.keep(applied);
        context.check()?;
        self.redeclare(context)
    }
}
