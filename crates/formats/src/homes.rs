//! Finds quantisation blocks wherever loaders look for them, and writes them back.

use ckptforge_engine::{Checkpoint, ErrorKind, Result, SideFile};
use serde_json::Value;

use crate::block::{Block, Home, KEY, METHOD_KEY, Object, is_unset, object};

/// The older names of the usual key. Some models use them for other things.
const OLDER_KEYS: [&str; 2] = ["compression_config", "quantization"];

/// An object under an older key, or in a file with a common name, is a block only if it has one of these.
const TELLTALE_KEYS: [&str; 8] = [
    METHOD_KEY,
    "quant_algo",
    "config_groups",
    "sparsity_config",
    "hybrid_bit_map",
    "bits",
    "w_bit",
    "qformat_weight",
];

const PARAMS_FILE: &str = "params.json";

/// ModelOpt's own file, and those of GPTQ's and AWQ's tools.
const OWN_FILES: [&str; 3] = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"];
const WRAPPER_KEY: &str = "quantization";

fn is_block(key: &str, value: &Value) -> bool {
    let has_telltale = || TELLTALE_KEYS.iter().any(|telltale| value.get(telltale).is_some());
    (key == KEY && !is_unset(value)) || (OLDER_KEYS.contains(&key) && has_telltale())
}

/// Returns every block of `checkpoint`, the usual one first. Those in the config leave a null behind,
/// which keeps their place among the keys.
pub(crate) fn take(checkpoint: &mut Checkpoint) -> Result<Vec<Block>> {
    let mut blocks = Vec::new();
    take_from_config(&mut checkpoint.config.values, &[], &mut blocks);
    blocks.sort_by_key(|block| block.home != Home::usual());

    let params = read(checkpoint, PARAMS_FILE)?.unwrap_or_default();
    for key in [KEY, WRAPPER_KEY] {
        if let Some(value) = params.get(key).filter(|value| is_block(key, value)) {
            blocks
                .push(Block { home: Home::InFile { file: PARAMS_FILE, key }, object: object(value.clone()) });
        }
    }
    for file in OWN_FILES {
        let Some(mut contents) = read(checkpoint, file)? else { continue };
        if let Some(Value::Object(wrapped)) = contents.remove(WRAPPER_KEY) {
            blocks.push(Block { home: Home::OwnFile { file, key: Some(WRAPPER_KEY) }, object: wrapped });
        } else if contents.is_empty() || TELLTALE_KEYS.iter().any(|key| contents.contains_key(*key)) {
            blocks.push(Block { home: Home::OwnFile { file, key: None }, object: contents });
        }
    }
    if let Some(text) = checkpoint.metadata.get(KEY) {
        let value = text.parse().unwrap_or(Value::String(text.clone()));
        if !is_unset(&value) {
            blocks.push(Block { home: Home::Header, object: object(value) });
        }
    }
    Ok(blocks)
}

fn take_from_config(config: &mut Object, path: &[String], blocks: &mut Vec<Block>) {
    for (key, value) in config {
        let path = || [path, std::slice::from_ref(key)].concat();
        if is_block(key, value) {
            // A block that is no object cannot be followed or written anew, so it stays where it is.
            let taken = if value.is_object() { object(value.take()) } else { Object::new() };
            blocks.push(Block { home: Home::Config(path()), object: taken });
        } else if let Some(nested) = value.as_object_mut().filter(|_| key.ends_with("_config")) {
            take_from_config(nested, &path(), blocks);
        }
    }
}

/// The side file `name` as an object, which is empty if the file is not one. A copy of the model
/// must not fail on such a file.
fn read(checkpoint: &Checkpoint, name: &str) -> Result<Option<Object>> {
    match checkpoint.side_files.get(name).map(|file| file.read_object(name)) {
        None => Ok(None),
        Some(Ok(contents)) => Ok(Some(contents.values)),
        Some(Err(error)) if error.kind() == ErrorKind::Input => Ok(Some(Object::new())),
        Some(Err(error)) => Err(error),
    }
}

/// Writes `blocks` to their homes, and clears the other homes of `found`, which [`take`] returned.
pub(crate) fn put(checkpoint: &mut Checkpoint, found: &[Block], blocks: Vec<Block>) -> Result<()> {
    for gone in found.iter().filter(|old| blocks.iter().all(|block| block.home != old.home)) {
        write(checkpoint, &gone.home, None)?;
    }
    for block in blocks {
        let was_taken = matches!(block.home, Home::Config(_)) && !block.object.is_empty();
        if was_taken || !found.contains(&block) {
            write(checkpoint, &block.home, Some(block.object))?;
        }
    }
    Ok(())
}

fn write(checkpoint: &mut Checkpoint, home: &Home, block: Option<Object>) -> Result<()> {
    match (home, block) {
        (Home::Config(path), block) => {
            let (key, outer) = path.split_last().expect("a path has a key");
            let root = &mut checkpoint.config.values;
            if let Some(holder) =
                outer.iter().try_fold(root, |holder, key| holder.get_mut(key)?.as_object_mut())
            {
                set(holder, key, block);
            }
        }
        (Home::Header, Some(block)) => {
            checkpoint.metadata.insert(KEY.into(), Value::Object(block).to_string());
        }
        (Home::Header, None) => {
            checkpoint.metadata.remove(KEY);
        }
        (Home::OwnFile { file, .. }, None) => {
            checkpoint.side_files.remove(*file);
        }
        (Home::OwnFile { file, key: None }, Some(block)) => {
            edit(checkpoint, file, |contents| *contents = block)?
        }
        (Home::OwnFile { file, key: Some(key) } | Home::InFile { file, key }, block) => {
            edit(checkpoint, file, |contents| set(contents, key, block))?;
        }
    }
    Ok(())
}

fn set(holder: &mut Object, key: &str, block: Option<Object>) {
    match block {
        Some(block) => holder.insert(key.into(), block.into()),
        None => holder.shift_remove(key),
    };
}

fn edit(checkpoint: &mut Checkpoint, name: &str, change: impl FnOnce(&mut Object)) -> Result<()> {
    if let Some(file) = checkpoint.side_files.get_mut(name) {
        let mut contents = file.read_object(name)?;
        change(&mut contents.values);
        *file = SideFile::Text(contents.render().unwrap_or("{}\n".into()));
    }
    Ok(())
}

/// The block at the top of a config, or else the first one nested in it.
pub(crate) fn first_in(config: &Object) -> Option<Object> {
    let mut blocks = Vec::new();
    take_from_config(&mut config.clone(), &[], &mut blocks);
    blocks.into_iter().min_by_key(|block| block.home != Home::usual()).map(|block| block.object)
}
