//! Tells whether two runs would write the same bytes, without reading any tensor data.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use ckptforge_store::InputFile;
use serde::Serialize;

use sha2::{Digest, Sha256};

use crate::checkpoint::Origin;
use crate::error::Result;
use crate::plan::Plan;
use crate::side_file::SideFile;
use crate::streamed::List;
use crate::tensor::{Data, Tensor};

/// The SHA-256 of `value` as JSON, in hex.
pub fn digest(value: &impl Serialize) -> String {
    let mut hasher = BufWriter::new(Hasher(Sha256::new()));
    serde_json::to_writer(&mut hasher, value).expect("only string keys");
    let Ok(Hasher(hasher)) = hasher.into_inner() else { unreachable!("hashing cannot fail") };
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

struct Hasher(Sha256);

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Plan {
    /// A digest that changes with the source, the recipe, its maps and ckptforge's version. It depends
    /// on paths and times, so it never goes into the output.
    pub fn fingerprint(&self, origin: &Origin) -> Result<String> {
        Ok(digest(&(self.weights_fingerprint(&self.inputs(origin)), self.side_files_fingerprint()?)))
    }

    /// The part of the fingerprint that is about the contents of the side files.
    pub(super) fn side_files_fingerprint(&self) -> Result<String> {
        let copies = self.copies.iter().map(|(name, path)| Ok((name, InputFile::open(path)?.stamp())));
        Ok(digest(&(copies.collect::<Result<Vec<_>>>()?, self.texts.get(SideFile::CARD))))
    }

    /// The part that decides whether finished weights files are kept. An edit to a card or a tokenizer keeps them.
    pub(super) fn weights_fingerprint(&self, inputs: &[Arc<InputFile>]) -> String {
        let stamps: BTreeSet<String> = inputs.iter().map(|file| file.stamp()).collect();
        // The texts beside a single file depend on what the folder already holds, so they are left out.
        // The file's metadata has the same information.
        let is_decisive = |(name, _): &(&String, &String)| !self.is_single_file && *name != SideFile::CARD;
        let texts: Vec<_> = self.texts.iter().filter(is_decisive).collect();
        // If two shards hold the same name, the index picks one. The index is not fingerprinted, so hash
        // each tensor's file size and offset.
        let places =
            self.shards.iter().flat_map(|shard| shard.tensors()).map(|(name, tensor)| match &tensor.data {
                Data::Stored { file, offset } => (name, file.size(), *offset),
                _ => (name, 0, 0),
            });
        let names: Vec<&String> = self.shards.iter().map(|shard| &shard.name).collect();
        let nested: Vec<_> = self.nested.iter().map(|nested| (&nested.metadata, &nested.outline)).collect();
        let described = (stamps, texts, names, &self.metadata, nested, self.container.fingerprint());
        digest(&(described, &self.manifest, List(places)))
    }

    /// The source's weights files, and any others that a stage takes tensors from.
    pub(super) fn inputs(&self, origin: &Origin) -> Vec<Arc<InputFile>> {
        let mut walk = Walk::default();
        walk.files.extend(origin.files.iter().map(|file| (Arc::as_ptr(file), file.clone())));
        for shard in &self.shards {
            for (_, tensor) in shard.tensors() {
                walk.visit(tensor);
            }
            for (_, tensor) in shard.packers.iter().flat_map(|packer| packer.inputs()) {
                walk.visit(&tensor);
            }
        }
        walk.files.into_values().collect()
    }
}

/// Collects the files that tensors read from, and visits each shared computation once.
#[derive(Default)]
struct Walk {
    files: HashMap<*const InputFile, Arc<InputFile>>,
    computations: HashSet<usize>,
}

impl Walk {
    fn visit(&mut self, tensor: &Tensor) {
        match &tensor.data {
            Data::Stored { file, .. } => {
                self.files.entry(Arc::as_ptr(file)).or_insert_with(|| file.clone());
            }
            Data::Inline(_) => {}
            Data::Slice { whole, .. } => self.visit(whole),
            Data::Joined(pieces) => {
                for (_, piece) in pieces.iter() {
                    self.visit(piece);
                }
            }
            Data::Computed { computation, .. } => {
                if self.computations.insert(Arc::as_ptr(computation).addr()) {
                    for input in computation.inputs.iter() {
                        self.visit(input.tensor());
                    }
                }
            }
        }
    }
}
