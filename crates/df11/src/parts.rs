//! A stored group, for a decoder other than this crate's.

use ckptforge_engine::{Checkpoint, Result, Tensor};

use crate::group::Member;
use crate::reader::StoredGroup;

pub struct GroupParts {
    pub luts: Vec<u8>,
    pub positions: Vec<u32>,
    pub stream: Tensor,
    pub gaps: Tensor,
    pub sign_mantissa: Tensor,
    /// Its members end to end, as the CPU decodes them.
    pub values: Tensor,
}

impl GroupParts {
    pub fn of(name: &str, checkpoint: &Checkpoint) -> Result<GroupParts> {
        let group = StoredGroup::find(name, &checkpoint.tensors)?;
        Ok(GroupParts {
            luts: group.luts.to_vec()?,
            positions: group.tables()?.positions,
            stream: group.stream.clone(),
            gaps: group.gaps.clone(),
            sign_mantissa: group.sign_mantissa.clone(),
            values: group.member(0, &Member::new("", vec![group.count() as usize])),
        })
    }
}
