//! A checkpoint on disk or on the Hub, opened as far as its headers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;

use crate::boundary::Boundary;
use crate::config::Config;
use crate::error::{Fault, Result, some_of};
use crate::file::{InputFile, StoredTensor};
use crate::header::{Header, Metadata};
use crate::hub::HubPath;
use crate::index::{Listing, read_index};
use crate::naming::{Naming, ShardName, as_safetensors, is_torch_file};
use crate::ranks::RankName;
use crate::selection::{Selection, main_file, select};
use crate::{limits, location, side_files, torch};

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
}

impl Source {
    /// Opens a `.safetensors` file, a PyTorch file, an index or a model folder, on disk or on the Hub.
    pub fn open(path: &Path) -> Result<Source> {
        // Holding this pins a Hub revision to one commit until the files are open. Each open file pins it too.
        let _pin = HubPath::find(path)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if location::is_folder(path)? {
            return Source::open_folder(path, None);
        }
        if name.ends_with(".json") {
            let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty());
            return Source::open_folder(folder.unwrap_or(Path::new(".")), Some(name.into_owned()));
        }
        if name.ends_with(".pkl") {
            return Err(Fault::Pickles.at(path));
        }
        let mut source = Source { naming: Naming::of(&name), ..Source::default() };
        source.add_file(path, |_| true)?;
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
        let takes_all = config.get("dfloat11_config").is_some();
        let (index, mut files, ranks) =
            match select(&present, index, takes_all).map_err(|fault| fault.at(folder))? {
                Selection::Shards { index, files } => (index, files, Vec::new()),
                Selection::Ranks(ranks) => (None, BTreeSet::new(), ranks),
            };

        let naming =
            index.as_ref().or_else(|| main_file(&files)).map(|name| Naming::of(name)).unwrap_or_default();
        let mut source = Source { folder: Some(folder.to_owned()), naming, config, ..Source::default() };
        // A name that is not UTF-8 lost bytes when it became text, so the listed path is preferred.
        let locate = |name: &String| {
            let path = present.get(name).cloned().unwrap_or_else(|| folder.join(name));
            boundary.check(&path).map(|()| path)
        };
        let Listing { weight_map: listed, has_metadata } =
            index.as_ref().map(|index| read_index(&locate(index)?)).transpose()?.unwrap_or_default();
        files.extend(listed.values().cloned());
        for name in &files {
            // Where a tensor is in two shards, the index decides.
            source.add_file(&locate(name)?, |tensor| listed.get(tensor).is_none_or(|shard| shard == name))?;
        }
        source.add_ranks(&ranks, locate)?;
        files.extend(ranks);
        if let Some(index) = &index {
            source.compare_with_index(&folder.join(index), &listed)?;
            if !has_metadata {
                source
                    .index_faults
                    .push("the index has no `metadata`, without which transformers cannot open it".into());
            }
        }
        present.retain(|name, _| !files.contains(name) && Some(name) != index.as_ref());
        let side_files = side_files::select(present, &boundary, &mut source.warnings);
        source.side_files = side_files.copied;
        source.left_out = side_files.left_out;
        Ok(source)
    }

    fn add_ranks(&mut self, files: &[String], locate: impl Fn(&String) -> Result<PathBuf>) -> Result<()> {
        let mut count = 0;
        for name in files {
            let path = locate(name)?;
            self.add_file(&path, |_| true)?;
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

    fn add_file(&mut self, path: &Path, belongs: impl Fn(&str) -> bool) -> Result<()> {
        let file = Arc::new(InputFile::open(path)?);
        let (tensors, metadata) = if is_torch_file(&path.to_string_lossy()) {
            (torch::read(&file, &mut self.warnings)?, [("format".into(), "pt".into())].into())
        } else {
            read_safetensors(&file)?
        };
        for (name, tensor) in tensors.into_iter().filter(|(name, _)| belongs(name)) {
            if let Some(first) = self.tensors.get(&name) {
                return Err(Fault::InTwoFiles {
                    tensor: name,
                    other: first.file.path().display().to_string(),
                }
                .at(path));
            }
            self.tensors.insert(name, tensor);
        }
        self.files.push((file, metadata));
        limits::TENSORS.check(self.tensors.len()).map_err(|limit| Fault::from(limit).at(path))
    }

    fn compare_with_index(&mut self, index: &Path, listed: &BTreeMap<String, String>) -> Result<()> {
        if let Some((tensor, shard)) = listed.iter().find(|(tensor, _)| !self.tensors.contains_key(*tensor)) {
            return Err(Fault::NotInShard { tensor: tensor.clone(), shard: shard.clone() }.at(index));
        }
        let unlisted: Vec<&String> =
            self.tensors.keys().filter(|tensor| !listed.contains_key(*tensor)).collect();
        if !unlisted.is_empty() {
            let fault = format!("the index omits tensors that the shards hold: {}", some_of(&unlisted));
            self.warnings.push(fault.clone());
            self.index_faults.push(fault);
        }
        Ok(())
    }
}

fn read_safetensors(file: &Arc<InputFile>) -> Result<(Vec<(String, StoredTensor)>, Metadata)> {
    let (header, data_start) = Header::read(file)?;
    let tensors = header.tensors.into_iter().map(|(name, info)| {
        let offset = data_start + info.data_offsets.0 as u64;
        (name, StoredTensor { dtype: info.dtype, shape: info.shape, file: file.clone(), offset })
    });
    Ok((tensors.collect(), header.metadata))
}
