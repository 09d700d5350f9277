//! Distributed checkpoints: `.metadata`, and the archives in the `.distcp` files that it points into.

mod writer {
    include!("../../../tests/cli/distributed/writer.rs");
}

use std::collections::BTreeMap;

use self::writer::Entry;
use crate::bundle::{self, file};
use crate::runs::{self, Outcome};

/// The keys that lead to a tensor, with slashes between them; its shape; and into how many parts each axis is cut.
type Sharded<'a> = (&'a str, &'a [usize], &'a [usize]);

fn checkpoint(tensors: &[Sharded]) -> Vec<u8> {
    let mut entries = vec![Entry { path: vec!["step".into()], shape: None, shards: Vec::new() }];
    let mut files: BTreeMap<String, Vec<u8>> = BTreeMap::new();
    for (path, shape, parts) in tensors {
        let mut shards = writer::cut(shape, parts);
        for shard in &mut shards {
            let archive =
                writer::archive(&shard.shape, &vec![0x3c; 2 * shard.shape.iter().product::<usize>()]);
            let bytes = files.entry(shard.file.clone()).or_default();
            shard.offset = bytes.len();
            shard.length = archive.len();
            bytes.extend(archive);
        }
        let path = path.split('/').map(str::to_owned).collect();
        entries.push(Entry { path, shape: Some(shape.to_vec()), shards });
    }
    files.insert(".metadata".into(), writer::metadata(&entries));
    files.into_iter().flat_map(|(name, bytes)| file(&format!("src/{name}"), bytes)).collect()
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![
        checkpoint(&[("w", &[3, 4], &[2, 1]), ("scalar", &[], &[])]),
        checkpoint(&[("app/model/_orig_mod.w", &[3, 5], &[2, 2]), ("app/optim/state/w/step", &[], &[])]),
        checkpoint(&[
            ("model/w", &[2, 1, 3], &[1, 2, 2]),
            ("model/empty", &[0], &[1]),
            ("ema/w", &[2], &[1]),
        ]),
    ]
}

pub fn run(input: &[u8]) -> Outcome {
    bundle::unpack(input);
    runs::convert("src", &runs::recipe("kind = 'rename'")?)
}
