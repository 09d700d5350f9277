//! Why a key map's rule cannot be carried out on a tensor.

const ADVICE: &str = "dequantize first, or quantize after the rename";

/// Obstacles are ordered so that they can key a map, which reports the tensors that share one together.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Obstacle {
    #[error("it goes with `{0}`, which is missing")]
    MissingPart(String),
    #[error(
        "`{0}` cannot be told from shapes, and no config.json or params.json gives it; pass --param {0}=N, or --config"
    )]
    MissingParam(String),
    #[error("the key map has a rule for it only in a model where `{}`", .0.join("` or `"))]
    Unmet(Vec<String>),

    #[error("it has {0} dimensions, too few for this rule")]
    TooFewDimensions(usize),
    #[error("{0} is no stack")]
    NoStack(String),
    #[error("{0} is no matrix, and cannot be transposed")]
    NoMatrix(String),
    #[error("{0} does not fit the shapes of the rule's `reshape`")]
    OtherShape(String),
    #[error("its stacks differ in length")]
    UnevenStacks,
    #[error("its parts differ in shape, dtype or format: {0} and {1}")]
    UnlikeParts(String, String),
    #[error("its parts have the sizes {sizes:?}, which are not as {shares:?}")]
    OutOfProportion { sizes: Vec<usize>, shares: Vec<usize> },
    #[error("a size of {size} does not divide {}", division(shares))]
    Indivisible { size: usize, shares: Vec<usize> },
    #[error("a size of {size} does not divide into {rounds} rounds to interleave")]
    NoRounds { size: usize, rounds: usize },
    #[error(
        "its {rows} rows are not {}heads of an even size {head}; check the config, or pass --param",
        heads.map_or(String::new(), |heads| format!("{heads} "))
    )]
    NotHeads { rows: usize, head: usize, heads: Option<usize> },

    #[error("{0} packs several values in a byte")]
    PackedDtype(String),
    #[error(
        "ckptforge does not understand how it is quantised, so it can be renamed but not cut, joined or permuted"
    )]
    NotUnderstood,
    #[error("the layout {0} packs its rows together; {ADVICE}")]
    PackedRows(&'static str),
    #[error("the layout {0} has a scale for each tensor, and no stacked form; {ADVICE}")]
    NoStackedForm(&'static str),
    #[error("its scales {scales:?} do not fit blocks of {block:?}; the config must give their size")]
    UnknownBlock { scales: Vec<usize>, block: [usize; 2] },
    #[error("it has scales in a shape that is not known; {ADVICE}")]
    UnknownScales,
    #[error("its parts have scales of different kinds")]
    UnlikeScales,
    #[error("its parts each have a scale of their own, where the whole can have only one; {ADVICE}")]
    SeveralScales,
    #[error("its scales have no spelling under the new name; dequantize first")]
    NoSpelling,
    #[error(
        "a seam at index {at} would cut through a block of {block} values that are stored together; {ADVICE}"
    )]
    SeamCutsBlock { at: usize, block: usize },
    #[error("the rope permute of heads of {head} rows would cut through its blocks of {block}; {ADVICE}")]
    RopeCutsBlock { head: usize, block: usize },
    #[error("its scales run along its rows, and a transpose would cut through them; {ADVICE}")]
    TransposeCutsScales,
    #[error("its scales cannot follow a reshape; {ADVICE}")]
    ReshapeCutsScales,
}

fn division(shares: &[usize]) -> String {
    if shares.iter().all(|share| *share == shares[0]) {
        format!("into {} equal parts", shares.len())
    } else {
        format!("as {shares:?}")
    }
}
