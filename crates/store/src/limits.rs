//! The most that any input may ask for. Each is far above a real model; `docs/limits.md` lists them.

/// An upper bound, with the unit that its error names.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub most: u64,
    unit: &'static str,
}

const fn limit(most: u64, unit: &'static str) -> Limit {
    Limit { most, unit }
}

/// The safetensors library's own limit. It also bounds a PyTorch file's zip directory.
pub const HEADER_BYTES: Limit = limit(100_000_000, "bytes in a header");
pub const TENSORS: Limit = limit(2_000_000, "tensors");
pub const GGUF_KEYS: Limit = limit(100_000, "keys in a GGUF header");
pub const GGUF_SPLITS: Limit = limit(u16::MAX as u64, "splits of a GGUF");
pub const SHARDS: Limit = limit(99_999, "shards");
pub const RANKS: Limit = limit(256, "tensor-parallel ranks");
pub const COMPONENTS: Limit = limit(256, "components in a pipeline");
pub const HUB_FILES: Limit = limit(1_000_000, "files in a repository");

pub const NAME_BYTES: Limit = limit(1024, "bytes in a name");
pub const RANK: Limit = limit(32, "dimensions");
pub const VALUES: Limit = limit(1 << 44, "values");
/// An empty tensor takes no bytes, so the file's size does not bound its sides. Joining tensors sums them.
pub const EMPTY_SIDES: Limit = limit(1 << 32, "as the product of an empty tensor's other sides");
pub const EXPERTS: Limit = limit(1 << 16, "experts in a stack");
/// A row that cannot be split into blocks is held in memory whole.
pub const ROW_VALUES: Limit = limit(1 << 20, "values in a row");
/// PyTorch views and overlays can name the same bytes many times.
pub const EXPANSION: Limit = limit(256, "bytes of tensors for each byte stored");

pub const DOCUMENT_BYTES: Limit = limit(256 << 20, "bytes in a map, recipe, config or index");
/// Bounds memory: an item of two bytes of text can take a hundred times that once parsed.
pub const DOCUMENT_ITEMS: Limit = limit(10_000_000, "items and lines");
/// Well below serde_json's 128, so that a manifest can hold a document and still be read.
pub const NESTING: Limit = limit(32, "levels of nesting");
/// The objects that describe one tensor take about a kilobyte.
pub const PICKLE_BYTES: Limit = limit(512 << 20, "bytes of objects in a pickle");
/// A distributed checkpoint describes every shard of every process, the optimiser's too, each of which counts for about 3 KB.
pub const DCP_PICKLE_BYTES: Limit =
    limit(8 << 30, "bytes of objects in a distributed checkpoint's .metadata");

pub const REGEX_BYTES: Limit = limit(1 << 16, "bytes in a regex, or in a glob with its ranges written out");
/// With counted repeats written out, a character costs 1 and a class, which spans all Unicode, 1000.
pub const REGEX_COST: Limit = limit(200_000, "as the cost of a regex");
pub const REGEX_LIST_COST: Limit = limit(10_000_000, "as the cost of a list of patterns");
pub const BACKTRACKS: Limit = limit(100_000, "steps back in matching one name");

pub const DIALECTS: Limit = limit(64, "dialects");
pub const RULES: Limit = limit(10_000, "rules");
pub const CHOICES: Limit = limit(256, "choices for a placeholder");
/// Matching tries every way to cut a name, so the placeholders that can take several lengths are few.
pub const WILDCARDS: Limit = limit(3, "wildcards");
pub const PARAM: Limit = limit(1 << 32, "as a param");
/// Each stage reads through all the stages before it, so a chain must be short.
pub const STAGES: Limit = limit(16, "stages");
pub const JOBS: Limit = limit(4096, "jobs");

/// The error for input that is beyond a limit.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("more than {} {}, which is ckptforge's limit; check that this is what you meant", .0.most, .0.unit)]
pub struct Exceeded(pub Limit);

impl Limit {
    pub fn check(self, found: impl TryInto<u64>) -> Result<(), Exceeded> {
        if found.try_into().is_ok_and(|found| found <= self.most) { Ok(()) } else { Err(Exceeded(self)) }
    }
}

/// Checks a tensor's name and shape. Within these limits, arithmetic on its sides cannot overflow.
pub fn check_tensor(name: &str, shape: &[usize]) -> Result<(), Exceeded> {
    NAME_BYTES.check(name.len())?;
    RANK.check(shape.len())?;
    let product = shape.iter().fold(1u64, |product, side| product.saturating_mul((*side).max(1) as u64));
    let limit = if shape.contains(&0) { EMPTY_SIDES } else { VALUES };
    limit.check(product)
}

/// Checks tensors of these `sizes` that are made from `stored` bytes. A small file counts as a megabyte.
pub fn check_expansion(sizes: impl IntoIterator<Item = u64>, stored: u64) -> Result<(), Exceeded> {
    EXPANSION.check(sizes.into_iter().fold(0, u64::saturating_add).div_ceil(stored.max(1 << 20)))
}

/// Checks JSON before it is parsed. Commas and brackets within strings count too, which errs on the safe side.
pub fn check_json_items(text: &str) -> Result<(), Exceeded> {
    if DOCUMENT_ITEMS.check(text.len()).is_ok() {
        return Ok(());
    }
    DOCUMENT_ITEMS.check(text.bytes().filter(|byte| matches!(byte, b',' | b'[' | b'{' | b'\n')).count())
}
