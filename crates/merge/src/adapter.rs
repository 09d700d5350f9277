//! An adapter's files, and what a recorded recipe keeps of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ckptforge_engine::{
    Checkpoint, Checksum, Config, Error, Executor, Origin, Result, SideFile, Tensor, is_file,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::error::{MergeError, Problem};
use crate::options::Lora;
use crate::peft::{CONFIG_FILE, METADATA_KEY, Settings, WEIGHTS_STEM};
use crate::spellings::SPELLINGS;

/// What tells one adapter from another, wherever it lies.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Record {
    /// The checksum of the weights file. For several files, that of their checksums.
    pub crc32: Checksum,
    pub bytes: u64,
    /// The checksum of adapter_config.json, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_crc32: Option<Checksum>,
}

impl Lora {
    /// The adapter's record. Unless a recorded recipe gave it, the first call reads the whole adapter.
    pub fn record(&self, executor: Executor) -> Result<Record> {
        let record = self.file.contents_or(|path| Ok(json!(Files::open(path)?.record(executor)?)))?;
        self.file.parse(record, "the name of an adapter")
    }

    /// The components of a pipeline that the adapter's names point to. A name with no prefix counts for `denoiser`.
    pub fn components(&self) -> Result<BTreeSet<&'static str>> {
        let Some(path) = self.file.path() else { return Ok(BTreeSet::new()) };
        let tensors = Files::open(&path)?.checkpoint.tensors;
        Ok(tensors.keys().map(|name| SPELLINGS.address(name).folder()).collect())
    }
}

struct Files {
    checkpoint: Checkpoint,
    origin: Origin,
    config: Option<PathBuf>,
}

impl Files {
    fn open(path: &Path) -> Result<Files> {
        let (checkpoint, origin) = Checkpoint::open(path)?;
        let mut config = checkpoint.side_files.get(CONFIG_FILE).and_then(SideFile::path).cloned();
        let is_peft = checkpoint.naming.base() == WEIGHTS_STEM;
        if is_peft && origin.folder.is_none() {
            config = Some(path.with_file_name(CONFIG_FILE)).filter(|config| is_file(config));
        }
        if is_peft && config.is_none() && !checkpoint.metadata.contains_key(METADATA_KEY) {
            return Err(Problem::NoConfig.at(path));
        }
        Ok(Files { checkpoint, origin, config })
    }

    fn record(&self, executor: Executor) -> Result<Record> {
        let bytes = self.origin.files.iter().map(|file| file.size()).sum();
        executor.progress.expect(bytes);
        let checksums = self.origin.files.iter().map(|file| Checksum::of_opened(file.clone(), executor));
        let crc32 = match &checksums.collect::<Result<Vec<_>>>()?[..] {
            [checksum] => *checksum,
            several => {
                let joined: Vec<u8> = several.iter().flat_map(|checksum| checksum.0.to_le_bytes()).collect();
                Checksum(Checksum::share(&joined, 0))
            }
        };
        Ok(Record { crc32, bytes, config_crc32: self.config.as_deref().map(Checksum::of_file).transpose()? })
    }
}

/// An adapter, of which the header and the settings have been read.
pub(crate) struct Adapter {
    pub path: PathBuf,
    pub tensors: BTreeMap<String, Tensor>,
    /// PEFT's settings, each for the modules whose names have that prefix. Longer prefixes come first.
    pub settings: Vec<(String, Settings)>,
    /// Whether it has an adapter_config.json. Only then is a tensor with a parameter's own name a replacement.
    pub is_peft: bool,
    pub strength: f64,
    pub warnings: Vec<String>,
}

impl Adapter {
    /// Opens the adapter that an option names. From then on, the option serialises as its [`Record`].
    pub fn open(lora: &Lora, executor: Executor) -> Result<Adapter> {
        let Some(path) = lora.file.path() else {
            return Err(Error::rejected(MergeError::NotHeld(lora.record(executor)?.crc32)));
        };
        let files = Files::open(&path)?;
        let settings = match (&files.config, files.checkpoint.metadata.get(METADATA_KEY)) {
            (Some(config), _) => vec![(String::new(), Settings::new(Config::read(config)?.values, config)?)],
            (None, Some(text)) => {
                let values = Config::parse(text).map_err(|fault| fault.at(&path))?.values;
                Settings::from_metadata(values, &path)?
            }
            (None, None) => Vec::new(),
        };
        lora.file.contents_or(|_| Ok(json!(files.record(executor)?)))?;
        let mut tensors = files.checkpoint.tensors;
        if let Some(component) = &lora.component {
            tensors.retain(|name, _| SPELLINGS.address(name).folder() == component);
        }
        Ok(Adapter {
            path,
            tensors,
            settings,
            is_peft: files.config.is_some(),
            strength: lora.strength(),
            // A trainer's folder also has its optimiser and the like, and leaving those behind needs no word.
            warnings: if files.origin.folder.is_none() { files.origin.warnings } else { Vec::new() },
        })
    }

    /// The settings for the module or parameter `name`, and its name as they spell it.
    pub fn settings_of<'a>(&self, name: &'a str) -> Option<(&Settings, &'a str)> {
        self.settings.iter().find_map(|(prefix, settings)| Some((settings, name.strip_prefix(prefix)?)))
    }
}
