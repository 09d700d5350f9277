//! What a model's weights files and index are called.

use std::sync::LazyLock;

use regex::Regex;

pub(crate) const EXTENSION: &str = ".safetensors";
/// The file that makes a folder a diffusers pipeline.
pub(crate) const PIPELINE_INDEX: &str = "model_index.json";
const EXTENSIONS: [&str; 2] = [EXTENSION, ".sft"];
const TORCH_EXTENSIONS: [&str; 6] = [".bin", ".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar"];
const INDEX_MARK: &str = ".safetensors.index";
const TORCH_INDEX_MARK: &str = ".bin.index";
/// The file that lists the shards of a PyTorch distributed checkpoint.
pub(crate) const DCP_METADATA: &str = ".metadata";

/// How a model's weights files and index are named, for any number of shards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Naming {
    base: String,
    /// Such as `.fp16`. It goes after the base in weights files, and before `.json` in the index.
    variant: String,
}

/// A name such as `model-00001-of-00004.safetensors`.
pub(crate) struct ShardName<'a> {
    pub stem: &'a str,
    /// Counted from 1.
    pub number: usize,
    pub count: usize,
}

impl ShardName<'_> {
    pub fn parse(file_name: &str) -> Option<ShardName<'_>> {
        static SHARD: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^(.+)-([0-9]+)-of-([0-9]+)\.(?i:safetensors|sft)$").expect("a valid regex")
        });
        let [stem, number, count] = SHARD.captures(file_name)?.extract().1;
        let parse = |digits: &str| digits.parse().unwrap_or(usize::MAX);
        Some(ShardName { stem, number: parse(number), count: parse(count) })
    }
}

/// The name of a safetensors or PyTorch file without its suffix.
pub fn weights_stem(file_name: &str) -> Option<&str> {
    safetensors_stem(file_name).or_else(|| stem_before(file_name, &TORCH_EXTENSIONS))
}

pub fn safetensors_stem(file_name: &str) -> Option<&str> {
    stem_before(file_name, &EXTENSIONS)
}

pub fn gguf_stem(file_name: &str) -> Option<&str> {
    stem_before(file_name, &[".gguf"])
}

/// The name of an output without its suffix, if it is a file. Any other name is a folder's.
pub fn output_stem(file_name: &str) -> Option<&str> {
    safetensors_stem(file_name).or_else(|| gguf_stem(file_name))
}

/// `file_name` without the one of `extensions` that it ends in, in any letter case.
fn stem_before<'a>(file_name: &'a str, extensions: &[&str]) -> Option<&'a str> {
    extensions.iter().find_map(|extension| {
        let (stem, end) = file_name.split_at_checked(file_name.len().checked_sub(extension.len())?)?;
        end.eq_ignore_ascii_case(extension).then_some(stem)
    })
}

pub(crate) fn is_safetensors_file(file_name: &str) -> bool {
    safetensors_stem(file_name).is_some()
}

pub(crate) fn is_torch_file(file_name: &str) -> bool {
    stem_before(file_name, &TORCH_EXTENSIONS).is_some()
}

/// Whether the file holds one process's shards of a PyTorch distributed checkpoint.
pub(crate) fn is_dcp_file(file_name: &str) -> bool {
    file_name.ends_with(".distcp")
}

pub(crate) fn is_index(file_name: &str) -> bool {
    file_name.contains(INDEX_MARK) && file_name.ends_with(".json")
}

pub(crate) fn is_torch_index(file_name: &str) -> bool {
    file_name.contains(TORCH_INDEX_MARK) && file_name.ends_with(".json")
}

/// What a PyTorch file or its index would be called as safetensors. Other names stay.
pub(crate) fn as_safetensors(file_name: &str) -> String {
    if let Some(stem) = safetensors_stem(file_name) {
        return format!("{stem}{EXTENSION}");
    }
    let renamed = match stem_before(file_name, &TORCH_EXTENSIONS) {
        Some(stem) => format!("{stem}{EXTENSION}"),
        None if is_torch_index(file_name) => file_name.replace(TORCH_INDEX_MARK, INDEX_MARK),
        None => return file_name.into(),
    };
    renamed.strip_prefix("pytorch_model").map_or(renamed.clone(), |rest| format!("model{rest}"))
}

impl Default for Naming {
    fn default() -> Naming {
        Naming { base: "model".into(), variant: String::new() }
    }
}

impl Naming {
    /// The naming that a weights file or an index follows.
    pub fn of(file_name: &str) -> Naming {
        let file_name = &as_safetensors(file_name);
        if let Some((base, rest)) = file_name.split_once(INDEX_MARK) {
            return Naming { base: base.into(), variant: rest.trim_end_matches(".json").into() };
        }
        let Some(stem) =
            ShardName::parse(file_name).map(|shard| shard.stem).or(file_name.strip_suffix(EXTENSION))
        else {
            return Naming::default();
        };
        let is_variant = |at: &usize| stem[..*at].ends_with("model");
        let (base, variant) = stem.split_at(stem.find('.').filter(is_variant).unwrap_or(stem.len()));
        Naming { base: base.into(), variant: variant.into() }
    }

    /// The naming with `base`. The variant of `other` is kept only if it has the same base.
    pub fn with_base(base: &str, other: &Naming) -> Naming {
        if other.base == base { other.clone() } else { Naming { base: base.into(), variant: String::new() } }
    }

    pub(crate) fn has_variant(&self) -> bool {
        !self.variant.is_empty()
    }

    pub fn base(&self) -> &str {
        &self.base
    }

    /// The name of weights file `index`, from 0, of `count`.
    pub fn shard(&self, index: usize, count: usize) -> String {
        let Naming { base, variant } = self;
        match count {
            1 => format!("{base}{variant}{EXTENSION}"),
            _ => format!("{base}{variant}-{:05}-of-{count:05}{EXTENSION}", index + 1),
        }
    }

    pub fn index(&self) -> String {
        format!("{}{INDEX_MARK}{}.json", self.base, self.variant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_name_gives_the_others() {
        for names in [
            ["model.safetensors", "model-00002-of-00003.safetensors", "model.safetensors.index.json"],
            [
                "model.fp16.safetensors",
                "model.fp16-00002-of-00003.safetensors",
                "model.safetensors.index.fp16.json",
            ],
            ["wan2.1.safetensors", "wan2.1-00002-of-00003.safetensors", "wan2.1.safetensors.index.json"],
        ] {
            for naming in names.map(Naming::of) {
                assert_eq!([naming.shard(0, 1), naming.shard(1, 3), naming.index()], names);
            }
        }
    }
}
