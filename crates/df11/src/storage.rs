//! Groups that no loader has to run, and that can therefore hold any BF16 tensor.

use std::collections::BTreeSet;
use std::sync::Arc;

use ckptforge_engine::{Checkpoint, Dtype, PlanContext, Spec, layout};

use crate::group::Member;
use crate::grouping::can_store;
use crate::packer::{Audience, GroupPacker};
use crate::plain::Reason;

/// Below this, a group's tables and its entries in the header take much of what it saves.
const WORTHWHILE_VALUES: u64 = 1 << 14;

/// Alone in a group, a tensor gets codes of its own, and a NaN in it spoils no other. But a group is
/// six tensors, so beyond this many, neighbours share one, which keeps the headers and the plan small.
const MOST_ALONE: usize = 4096;
const MOST_SHARED_VALUES: u64 = 1 << 28;

/// Why a tensor is not worth compressing, if it is not.
pub fn objection(spec: &Spec) -> Option<Reason> {
    match spec.dtype {
        Dtype::BF16 => (spec.values() < WORTHWHILE_VALUES).then_some(Reason::Small),
        _ => Some(Reason::NotBf16),
    }
}

/// Moves every tensor that is worth it into a group, which is named after its first.
pub fn pack(checkpoint: &mut Checkpoint, context: &mut PlanContext) {
    for names in groups(checkpoint, context) {
        let take = |name: &String| {
            let tensor = checkpoint.tensors.remove(name)?;
            Some((Member { is_whole_name: true, ..Member::new(name, tensor.spec.shape.clone()) }, tensor))
        };
        let members = names.iter().filter_map(take).collect();
        let packer =
            GroupPacker::new(&names[0], members, None, Audience::Nobody, context.diagnostics.clone());
        checkpoint.packers.push(Arc::new(packer));
        names.into_iter().for_each(|name| context.changed("compressed to DF11, for storage", name));
    }
}

fn groups(checkpoint: &Checkpoint, context: &mut PlanContext) -> Vec<Vec<String>> {
    let taken: BTreeSet<&str> = checkpoint.packers.iter().map(|packer| packer.name()).collect();
    let mut tensors = layout::plain(&checkpoint.tensors, &layout::recognise(&checkpoint.tensors));
    tensors.retain(|(name, tensor)| {
        objection(&tensor.spec).is_none()
            && !taken.contains(name.as_str())
            && can_store(name, tensor.spec.values(), checkpoint, context)
    });
    let most_members = tensors.len().div_ceil(MOST_ALONE);
    let (mut groups, mut values) = (Vec::<Vec<String>>::new(), 0);
    for (name, tensor) in tensors {
        values += tensor.spec.values();
        match groups.last_mut() {
            Some(open) if open.len() < most_members && values <= MOST_SHARED_VALUES => {
                open.push(name.clone())
            }
            _ => {
                groups.push(vec![name.clone()]);
                values = tensor.spec.values();
            }
        }
    }
    groups
}
