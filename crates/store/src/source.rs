//! A checkpoint on disk or on a server, opened as far as its headers.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;

use crate::boundary::Boundary;
use crate::config::Config;
use crate::error::{DcpFault, Error, Fault, Result, some_of};
use crate::file::{InputFile, StoredTensor};
use crate::header::Metadata;
use crate::index::{Listing, read_index};
use crate::location::is_file;
use crate::naming::{DCP_METADATA, Naming, PIPELINE_INDEX, ShardName, as_safetensors, is_dcp_file};
use crate::paths::is_remote;
use crate::ranks::RankName;
use crate::remote::in_parallel;
use crate::selection::{Selection, main_file, omitted_shards, select, take_variants, whole_beside};
use crate::weights_file::WeightsFile;
use crate::{dcp, limits, location, side_files};

/// A checkpoint, of which only the headers have been read.
#[derive(Debug, Default)]
pub struct Source {
    /// Absent for a lone file.
    pub folder: Option<PathBuf>,
    pub files: Vec<(Arc<InputFile>, Metadata)>,
    pub tensors: BTreeMap<String, StoredTensor>,
    /// The tensors of each tensor-parallel rank. If there are any, `tensors` is empty.
    pub ranks: Vec<BTreeMap<String, StoredTensor>>,
    /// Whether this is a lone file that holds one rank of several.
    pub is_one_rank: bool,
    pub naming: Naming,
    pub config: Config,
    /// Paths by relative name, without the config.
    pub side_files: BTreeMap<String, PathBuf>,
    /// What the folder holds that is neither this checkpoint nor a side file.
    pub left_out: Vec<String>,
    pub warnings: Vec<String>,
    /// What is wrong with the index, though the shards can be read.
    pub index_faults: Vec<String>,
    /// The caller must refuse the checkpoint for these, unless the user does not want them.
    pub unreadable: Vec<Unreadable>,
}

/// A tensor that a checkpoint names, and whose values cannot be had.
#[derive(Debug)]
pub struct Unreadable {
    pub tensor: String,
    pub cause: Error,
}

impl Source {
    /// Opens a `.safetensors` file, a PyTorch file, an index, a model folder or a distributed checkpoint, on disk or on a server.
    pub fn open(path: &Path) -> Result<Source> {
        // Once the files are open, each of them pins the revision too.
        let _pin = location::Pin::new(path)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if location::is_folder(path)? {
            return Source::open_folder(path, None);
        }
        if name.ends_with(".json") || name == DCP_METADATA {
            let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty());
            return Source::open_folder(folder.unwrap_or(Path::new(".")), Some(name.into_owned()));
        }
        if name.ends_with(".pkl") {
            return Err(Fault::Pickles.at(path));
        }
        if is_dcp_file(&name) {
            return Err(Fault::from(DcpFault::OneFile).at(path));
        }
        let mut source = Source { naming: Naming::of(&name), ..Source::default() };
        source.add(WeightsFile::open(path)?, |_| None)?;
        source.is_one_rank = RankName::parse(&name).is_some_and(|rank| rank.has_siblings(path));
        if let Some(ShardName { count: count @ 2.., .. }) = ShardName::parse(&as_safetensors(&name)) {
            source
                .warnings
                .push(format!("{name} is one shard of {count}; name its folder to take the whole model"));
        }
        Ok(source)
    }

    fn open_folder(folder: &Path, index: Option<String>) -> Result<Source> {
        let mut present = side_files::model_files(folder)?;
        let boundary = Boundary::of(folder)?;
        let read_config = |path: PathBuf| boundary.check(&path).and_then(|()| Config::read(&path));
        let config = present.remove(Config::FILE).map(read_config).transpose()?.unwrap_or_default();
        let mut source = Source { folder: Some(folder.to_owned()), config, ..Source::default() };
        if dcp::is_meant(folder, &present, index.as_deref(), &mut source.warnings)? {
            source.add_distributed(folder, &boundary, &mut present)?;
            source.add_side_files(present, &boundary);
            return Ok(source);
        }
        let takes_all = source.config.get("dfloat11_config").is_some();
        let may_choose = index.is_none() && !takes_all;
        let is_component = || folder.parent().is_some_and(|parent| is_file(&parent.join(PIPELINE_INDEX)));
        let has_variants = present.keys().any(|name| Naming::of(name).has_variant());
        let variants = if may_choose && has_variants && is_component() {
            take_variants(&mut present)
        } else {
            BTreeMap::new()
        };
        let (mut index, mut files, ranks) =
            match select(&present, index, takes_all).map_err(|fault| fault.at(folder))? {
                Selection::Shards { index, files } => (index, files, Vec::new()),
                Selection::Ranks(ranks) => (None, BTreeSet::new(), ranks),
            };
        // A name that is not UTF-8 lost bytes when it became text, so the listed path is preferred.
        let locate = |name: &String| {
            let path = present.get(name).cloned().unwrap_or_else(|| folder.join(name));
            boundary.check(&path).map(|()| path)
        };

        let mut listing =
            index.as_ref().map(|index| read_index(&locate(index)?)).transpose()?.unwrap_or_default();
        let mut listed: BTreeSet<String> =
            BTreeSet::from_iter(listing.weight_map.values()).into_iter().cloned().collect();
        let is_there = |name: &&String| {
            (is_remote(folder) && present.contains_key(*name)) || is_file(&folder.join(name))
        };
        let missing: Vec<String> = listed.iter().filter(|name| !is_there(name)).cloned().collect();
        if let Some(name) = index.clone() {
            // transformers looks for the whole file first, and diffusers for the index.
            let is_preferred = !name.starts_with("diffusion_pytorch_model") || !missing.is_empty();
            match whole_beside(&name, &present)
                .filter(|whole| may_choose && is_preferred && !listed.contains(*whole))
            {
                Some(whole) => {
                    source.warnings.push(format!(
                        "the folder has both {whole} and {name}; {whole} is taken, as transformers takes it. For the shards, name the index"
                    ));
                    files.insert(whole.clone());
                    listing = Listing::default();
                    listed.clear();
                    index = None;
                }
                None if missing.is_empty() => {}
                None => return Err(Fault::MissingShards(missing).at(&folder.join(name))),
            }
        }
        source.naming =
            index.as_ref().or_else(|| main_file(&files)).map(|name| Naming::of(name)).unwrap_or_default();
        files.extend(omitted_shards(&listed, &present));
        files.extend(listed);

        let paths = files.iter().map(locate).collect::<Result<Vec<_>>>()?;
        let mut names = files.iter();
        // All shards' headers at once could take far more memory than the limit on tensors allows for.
        for paths in paths.chunks(if is_remote(folder) { 64 } else { 1 }) {
            for (opened, name) in
                in_parallel(paths, |path| WeightsFile::open(path))?.into_iter().zip(&mut names)
            {
                source.add(opened, |tensor| listing.weight_map.get(tensor).map(|shard| shard == name))?;
            }
        }
        source.add_ranks(&ranks, locate)?;
        files.extend(ranks);
        if let Some(index) = &index {
            source.compare_with_index(&folder.join(index), &listing);
        }
        present.retain(|name, _| !files.contains(name) && Some(name) != index.as_ref());
        source.add_side_files(present, &boundary);
        source.left_out.extend(variants.into_keys());
        Ok(source)
    }

    /// Sorts `others`, the folder's files that are not the checkpoint's own, into those to copy and those to leave.
    fn add_side_files(&mut self, others: BTreeMap<String, PathBuf>, boundary: &Boundary) {
        side_files::warn_of_other_weights(&others, &self.naming, &mut self.warnings);
        let side_files = side_files::select(others, boundary, &mut self.warnings);
        self.side_files = side_files.copied;
        self.left_out = side_files.left_out;
    }

    /// Takes the model of the distributed checkpoint in `folder`, and removes that checkpoint's files from `present`.
    fn add_distributed(
        &mut self,
        folder: &Path,
        boundary: &Boundary,
        present: &mut BTreeMap<String, PathBuf>,
    ) -> Result<()> {
        let opened = dcp::open(folder, boundary)?;
        self.add(opened.model, |_| None)?;
        self.files.extend(opened.files.into_iter().map(|file| (file, Metadata::new())));
        present.retain(|name, _| !opened.listed.contains(name));
        Ok(())
    }

    fn add_ranks(&mut self, files: &[String], locate: impl Fn(&String) -> Result<PathBuf>) -> Result<()> {
        let mut count = 0;
        for name in files {
            let path = locate(name)?;
            self.add(WeightsFile::open(&path)?, |_| None)?;
            count += self.tensors.len();
            limits::TENSORS.check(count).map_err(|limit| Fault::from(limit).at(&path))?;
            self.ranks.push(std::mem::take(&mut self.tensors));
        }
        let Some(first) = files.first().and_then(|name| RankName::parse(name)) else { return Ok(()) };
        // A lone rank keeps its file's name, unless merging changes it by relabelling its 4-bit tensors.
        let is_unchanged = files.len() == 1 && self.ranks[0].values().all(|tensor| tensor.dtype != Dtype::F4);
        self.naming =
            if is_unchanged { Naming::of(&files[0]) } else { Naming::with_base(first.stem, &self.naming) };
        Ok(())
    }

    /// `is_listed_here` says whether the index puts a tensor in this file, if it has the tensor at all.
    fn add(&mut self, opened: WeightsFile, is_listed_here: impl Fn(&str) -> Option<bool>) -> Result<()> {
        let WeightsFile { file, tensors, metadata, unreadable, warnings } = opened;
        let path = file.path();
        dcp::check_whole(path, &metadata, &mut self.warnings)?;
        for (name, tensor) in tensors {
            let mut first = match self.tensors.entry(name) {
                Entry::Occupied(first) => first,
                Entry::Vacant(place) => {
                    place.insert(tensor);
                    continue;
                }
            };
            // Where a tensor is in two shards, the index decides.
            match is_listed_here(first.key()) {
                Some(true) => drop(first.insert(tensor)),
                Some(false) => {}
                None => {
                    let other = first.get().file.path().display().to_string();
                    return Err(Fault::InTwoFiles { tensor: first.key().clone(), other }.at(path));
                }
            }
        }
        limits::TENSORS.check(self.tensors.len()).map_err(|limit| Fault::from(limit).at(path))?;
        self.unreadable.extend(unreadable.into_iter().map(|(tensor, cause)| Unreadable { tensor, cause }));
        self.warnings.extend(warnings);
        self.files.push((file, metadata));
        Ok(())
    }

    fn compare_with_index(&mut self, index: &Path, listing: &Listing) {
        let unreadable: BTreeSet<String> = self.unreadable.iter().map(|one| one.tensor.clone()).collect();
        let mut misplaced = Vec::new();
        for (tensor, shard) in listing.weight_map.iter().filter(|(tensor, _)| !unreadable.contains(*tensor)) {
            match self.tensors.get(tensor) {
                Some(stored) if stored.file.path().file_name() == Path::new(shard).file_name() => {}
                Some(_) => misplaced.push(tensor),
                None => {
                    let cause = Fault::NotInShard { tensor: tensor.clone(), shard: shard.clone() }.at(index);
                    self.unreadable.push(Unreadable { tensor: tensor.clone(), cause });
                }
            }
        }
        let unlisted =
            self.tensors.keys().filter(|tensor| !listing.weight_map.contains_key(*tensor)).collect();
        for (fault, tensors) in [
            ("omits tensors that the shards hold", unlisted),
            ("names the wrong shard for tensors", misplaced),
        ] {
            if !tensors.is_empty() {
                let fault = format!("the index {fault}: {}", some_of(&tensors));
                self.warnings.push(fault.clone());
                self.index_faults.push(fault);
            }
        }
        if !listing.has_metadata {
            self.index_faults
                .push("the index has no `metadata`, without which transformers cannot open it".into());
        }
    }
}
