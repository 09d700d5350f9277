//! Groups that no loader has to run, and that can therefore hold any BF16 tensor.

use std::collections::BTreeSet;
use std::sync::Arc;

use ckptforge_engine::{Dtype, PlanContext, Spec};

use crate::group::Member;
use crate::grouping::can_store;
use crate::lowered::Lowered;
use crate::packer::GroupPacker;
use crate::plain::Reason;

/// The smallest tensor worth compressing. Below it, a group's tables and header entries take much of the saving.
const WORTHWHILE_VALUES: u64 = 1 << 14;

/// The most tensors that each get a group of their own. Alone, a tensor has its own codes, and a NaN in
/// it affects no other. But a group takes six header entries, so beyond this number neighbours share one.
const MOST_ALONE: usize = 4096;
const MOST_SHARED_VALUES: u64 = 1 << 28;

/// Why a tensor is not worth compressing, if it is not.
pub fn objection(spec: &Spec) -> Option<Reason> {
    match spec.dtype {
        Dtype::BF16 => (spec.values() < WORTHWHILE_VALUES).then_some(Reason::Small),
        _ => Some(Reason::NotBf16),
    }
}

/// Moves every tensor that is worth it into a group, which is named after its first tensor.
pub fn pack(lowered: &mut Lowered, context: &mut PlanContext) {
    for names in groups(lowered, context) {
        let checkpoint = &mut lowered.checkpoint;
        let take = |name: &String| {
            let tensor = checkpoint.tensors.remove(name)?;
            Some((Member { is_whole_name: true, ..Member::new(name, tensor.spec.shape.clone()) }, tensor))
        };
        let members = names.iter().filter_map(take).collect();
        let packer = GroupPacker::new(&names[0], members, None, context.diagnostics.clone());
        checkpoint.packers.push(Arc::new(packer));
        for name in names {
            context.changed("compressed to DF11, for storage", name);
        }
    }
}

fn groups(lowered: &Lowered, context: &mut PlanContext) -> Vec<Vec<String>> {
    let checkpoint = &lowered.checkpoint;
    let taken: BTreeSet<&str> = checkpoint.packers.iter().map(|packer| packer.name()).collect();
    let mut tensors = lowered.lone_tensors();
    tensors.retain(|(name, tensor)| {
        objection(&tensor.spec).is_none()
            && !taken.contains(name.as_str())
            && can_store(name, tensor.spec.values(), checkpoint, context)
    });
    let most_members = tensors.len().div_ceil(MOST_ALONE);
    let mut groups: Vec<Vec<String>> = Vec::new();
    let mut values = 0;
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
