//! A model as four processes would save it with `torch.distributed.checkpoint`.
//!
//! It has no optimiser, since `cp` would copy that and ckptforge would not.

mod writer {
    include!("../../tests/cli/distributed/writer.rs");
}

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::Path;

use self::writer::Entry;
use crate::error::Result;

const PROCESSES: usize = 4;

/// The axis along which matrices are cut.
#[derive(Clone, Copy)]
pub enum Sharding {
    Rows,
    Columns,
}

/// Writes a checkpoint in `folder` with the names and shapes of `model`. Its values are all alike.
pub fn write(model: &Path, sharding: Sharding, folder: &Path) -> Result<()> {
    fs::create_dir(folder)?;
    let mut entries = Vec::new();
    for tensor in ckptforge::inspect(model)?.tensors {
        let mut parts = vec![1; tensor.shape.len()];
        let cut_axis = match sharding {
            Sharding::Rows => parts.first_mut(),
            Sharding::Columns => parts.last_mut(),
        };
        if let Some(count) = cut_axis {
            *count = PROCESSES;
        }
        let mut shards = writer::cut(&tensor.shape, &parts);
        for shard in &mut shards {
            let archive =
                writer::archive(&shard.shape, &vec![0x3c; 2 * shard.shape.iter().product::<usize>()]);
            let mut file = File::options().create(true).append(true).open(folder.join(&shard.file))?;
            file.write_all(&archive)?;
            shard.length = archive.len();
            shard.offset = file.stream_position()? as usize - archive.len();
        }
        entries.push(Entry { path: vec!["model".into(), tensor.name], shape: Some(tensor.shape), shards });
    }
    Ok(fs::write(folder.join(".metadata"), writer::metadata(&entries))?)
}
