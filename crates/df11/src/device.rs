//! A stored group, for a decoder other than this crate's.

use ckptforge_engine::{Checkpoint, Result};
use ckptforge_formats::df11::Df11Group;

use crate::group::Member;
use crate::reader::StoredGroup;

pub fn group_for_device(name: &str, checkpoint: &Checkpoint) -> Result<Df11Group> {
    let group = StoredGroup::find(name, &checkpoint.tensors)?;
    Ok(Df11Group {
        luts: group.luts.to_vec()?,
        positions: group.tables()?.positions,
        stream: group.stream.clone(),
        gaps: group.gaps.clone(),
        sign_mantissa: group.sign_mantissa.clone(),
        values: group.member(0, &Member::new("", vec![group.count() as usize])).prepared()?,
    })
}
