//! An output head that shares the token embedding.

use ckptforge_engine::{Checkpoint, PlanContext, Result, names};
use ckptforge_formats::config;
use ckptforge_formats::roles::{self, Role, TIE_KEY};
use ckptforge_formats::shapes::Shapes;

pub use roles::is_end;

/// Whether the head is tied, if the config says so for the model or for its text model.
fn stated(checkpoint: &Checkpoint) -> Option<bool> {
    config::stated(&checkpoint.config, TIE_KEY)?.as_bool()
}

/// The name of the embedding that the output head shares, if the head is not stored.
pub fn embedding(checkpoint: &Checkpoint) -> Option<&String> {
    roles::tied_embedding(&checkpoint.config, checkpoint.tensors.keys())
}

/// Whether the head is a weight of its own, so that it and the embedding can be compressed.
pub fn is_untied(checkpoint: &Checkpoint) -> bool {
    let head = names::weight_of(roles::head_module());
    stated(checkpoint) != Some(true) && checkpoint.tensors.keys().any(|name| name.ends_with(&head))
}

/// Drops the copy of the embedding that another tool stored as the head. The two must be equal
/// byte for byte, and the config or the model given by `--shapes` must say that they are tied.
pub fn drop_copy(checkpoint: &mut Checkpoint, given: &Shapes, context: &mut PlanContext) -> Result<()> {
    let name = names::weight_of(roles::head_module());
    if stated(checkpoint) == Some(false) || given.contains_key(&name) {
        return Ok(());
    }
    let Some(head) = checkpoint.tensors.remove(&name) else { return Ok(()) };
    let is_embedding = |name: &str| {
        names::module_of_weight(name)
            .is_some_and(|module| Role::of(module, &checkpoint.config) == Role::Embedding)
    };
    let says_tied = stated(checkpoint) == Some(true) || embedding(checkpoint).is_some();
    for (embedding, tensor) in &checkpoint.tensors {
        if is_embedding(embedding) && tensor.equals(&head)? {
            if says_tied || given.contains_key(embedding) {
                context.changed("dropped, as a copy of the embedding", name);
                return Ok(());
            }
            context.warn(format!(
                "`{name}` equals `{embedding}`, but nothing says that they are tied, so both are kept; give the model's config by --config"
            ));
            break;
        }
    }
    checkpoint.tensors.insert(name, head);
    Ok(())
}
