//! Gives a GGUF's tensors the types of a mix.

use std::collections::BTreeMap;

use ckptforge_codec::Float;
use ckptforge_engine::{Executor, PlanContext, Result, names, some_of};
use ckptforge_formats::imatrix::{Imatrix, Means};
use ckptforge_store::gguf::TensorType;

use super::choice::Choice;
use super::encode::encode;
use super::error::MixError;
use super::keys::{self, BLOCKS_VERSION, FILE_TYPE, QUANTIZATION_VERSION};
use super::plain::{NEEDED_AS_IT_IS, NO_FLOAT, cast_entry};
use super::rule::Role;
use super::table::Mix;
use super::types::{Target, reason_to_skip};
use crate::model::{Entry, Gguf};

/// A tensor of floats that the mix will change.
struct Task {
    name: String,
    float: Float,
    target: Target,
    importance: Option<Means>,
}

impl Mix {
    /// Encodes the tensors lazily, tallies them in `context`, and sets the file's type and the keys about the imatrix.
    pub fn apply(&self, gguf: &mut Gguf, choice: Choice, context: &mut PlanContext) -> Result<()> {
        let targets = self.targets(gguf, choice.importance.is_some())?;
        let mut tasks = self.tasks(gguf, &targets, choice, context)?;
        let imatrix =
            choice.importance.map(|input| Imatrix::of_option(input, Executor::new(&context.progress)));
        let imatrix = imatrix.transpose()?;
        match &imatrix {
            Some(imatrix) => self.add_importance(gguf, imatrix, &mut tasks, context)?,
            None if self.needs_importance => return Err(MixError::NoImatrix(self.name.clone()).into()),
            None => {}
        }

        if !gguf.tensors.values().any(Entry::is_in_blocks) {
            keys::forget_imatrix(&mut gguf.keys);
            if tasks.iter().all(|task| task.target.fitting.is_none()) {
                let message = "there is no tensor to quantise: none that was chosen is a float matrix whose rows fit the format";
                context.mismatch(Some(message.into()));
            }
        }
        for task in tasks {
            let entry = gguf.tensors.get_mut(&task.name).expect("a task is made of an entry");
            task.run(entry, context);
        }
        keys::append(&mut gguf.keys, QUANTIZATION_VERSION, BLOCKS_VERSION);
        keys::append(&mut gguf.keys, FILE_TYPE, self.file_type);
        if let Some(imatrix) = &imatrix {
            keys::describe_imatrix(&mut gguf.keys, imatrix);
        }
        context.check()
    }

    /// Finds the tensors to change, and tallies all others.
    fn tasks(
        &self,
        gguf: &Gguf,
        targets: &BTreeMap<String, Target>,
        choice: Choice,
        context: &mut PlanContext,
    ) -> Result<Vec<Task>> {
        let left_out =
            choice.left_out(gguf, |name, entry| targets.contains_key(name) && !entry.keeps_type, context)?;
        let mut tasks = Vec::new();
        let mut rounded = Vec::new();
        for (name, entry) in &gguf.tensors {
            let Some(&target) = targets.get(name).filter(|_| !entry.keeps_type) else {
                context
                    .left_alone(reason_to_skip(gguf, name, &entry.shape()).unwrap_or(NEEDED_AS_IT_IS), name);
                continue;
            };
            let kind = entry.kind;
            if let Some(why) = left_out.get(name) {
                context.left_alone(why, name);
            } else if let Some(float) = entry.data.spec.float() {
                tasks.push(Task { name: name.clone(), float, target, importance: None });
            } else if target.fitting.is_some_and(|encoding| encoding.kind == kind) {
                context.left_alone(&format!("{kind} already"), name);
            } else if [TensorType::MXFP4, TensorType::NVFP4].contains(&kind) {
                context.left_alone(&format!("{kind}, which is not rounded again"), name);
            } else if entry.is_in_blocks() || entry.data.spec.is_fp8() {
                rounded.push(name);
            } else {
                context.left_alone(NO_FLOAT, name);
            }
        }
        if rounded.is_empty() {
            Ok(tasks)
        } else {
            Err(MixError::Rounded { mix: self.name.clone(), names: names::fold(rounded) }.into())
        }
    }

    /// Gives each task whose type has a use for statistics those that the imatrix has for it.
    fn add_importance(
        &self,
        gguf: &Gguf,
        imatrix: &Imatrix,
        tasks: &mut [Task],
        context: &mut PlanContext,
    ) -> Result<()> {
        let mut tasks: Vec<&mut Task> = tasks.iter_mut().filter(|task| task.takes_importance()).collect();
        if tasks.is_empty() {
            let why = format!("{} gives no tensor here a type that uses it", self.name);
            return Err(MixError::NoUseForImportance(why).into());
        }
        imatrix.check_names(&gguf.tensors.keys().map(String::as_str).collect::<Vec<_>>(), context)?;
        for task in &mut tasks {
            task.importance = match imatrix.means(&task.name, &gguf.tensors[&task.name].shape()) {
                // llama-quantize lets an embedding's entry have any size, and then does without it.
                Err(_) if task.target.role == Some(Role::Embedding) => None,
                means => means?,
            };
        }
        if tasks.iter().all(|task| task.importance.is_none()) {
            let why = format!("{} has statistics for none of the chosen tensors", imatrix.path().display());
            return Err(MixError::NoUseForImportance(why).into());
        }

        // llama-imatrix leaves out the embedding, and the head too unless it is asked.
        tasks.retain(|task| {
            task.importance.is_none() && !matches!(task.target.role, Some(Role::Head | Role::Embedding))
        });
        let coarse =
            tasks.iter().filter(|task| self.needs_importance && task.target.fitting == Some(self.base));
        let coarse = names::fold(coarse.map(|task| &task.name));
        if !coarse.is_empty() {
            return Err(MixError::NoStatistics { mix: self.name.clone(), names: coarse }.into());
        }
        if !tasks.is_empty() {
            let shown = some_of(&names::fold(tasks.iter().map(|task| &task.name)));
            context.warn(format!(
                "weights get the plain rule, since the imatrix lacks them ({}): {shown}",
                tasks.len()
            ));
        }
        Ok(())
    }
}

impl Task {
    fn takes_importance(&self) -> bool {
        self.target.fitting.is_some_and(|encoding| encoding.codec.takes_importance())
    }

    fn run(self, entry: &mut Entry, context: &mut PlanContext) {
        let Target { wanted, fitting, .. } = self.target;
        let how = if self.importance.is_some() { " by importance" } else { "" };
        let why = if fitting == Some(wanted) {
            String::new()
        } else {
            format!(", since {} needs rows of a multiple of {}", wanted.kind, wanted.kind.block_values)
        };
        match fitting {
            Some(encoding) => {
                entry.data = encode(&self.name, &entry.data, self.float, encoding, self.importance);
                entry.kind = encoding.kind;
                context.changed(&format!("quantised to {}{how}{why}", encoding.kind), self.name);
            }
            None if self.float == Float::F16 => context.left_alone(&format!("F16{why}"), self.name),
            None => {
                cast_entry(&self.name, entry, Float::F16, context);
                context.changed(&format!("cast to F16{why}"), self.name);
            }
        }
    }
}
