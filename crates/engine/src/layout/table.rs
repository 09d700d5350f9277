//! Every layout that ckptforge knows.

use ckptforge_store::Dtype::{self, *};

use super::Spelling::{self, Sibling, Suffix};
use super::{Code, Family, Layout, Part, Tile};

const FLOAT: &[Dtype] = &[BF16, F16, F32];
const POWER_OR_FLOAT: &[Dtype] = &[F32, F8_E8M0, U8, BF16, F16];
const POWER: &[Dtype] = &[U8, F8_E8M0];
const FP8: &[Dtype] = &[F8_E4M3, F8_E5M2];
const PACKED: &[Dtype] = &[U8, I8];
const ANY: &[Dtype] = &[];

const fn part(spelling: Spelling, dtypes: &'static [Dtype]) -> Part {
    Part { spelling, dtypes, is_required: true }
}

const fn optional(spelling: Spelling) -> Part {
    Part { spelling, dtypes: ANY, is_required: false }
}

const WEIGHT: Spelling = Suffix("");
const SCALE: Spelling = Suffix("_scale");
const INPUT_SCALE: Part = optional(Sibling("input_scale"));
const OUTPUT_SCALE: Part = optional(Sibling("output_scale"));

const QUANTO_LOADERS: &str = "optimum-quanto (requantize, or its Quantized* model classes); \
    mmgp reads this layout too, but has not been run on it; \
                              plain from_pretrained would leave these layers random";
const CT_LOADERS: &str =
    "transformers with compressed-tensors; vLLM reads this layout too, but has not been run on it";
const FINE_GRAINED_LOADERS: &str = "transformers; vLLM reads this layout too, but has not been run on it";
const DEEPSEEK_LOADERS: &str =
    "transformers (DeepSeek-V4); DeepSeek's own code reads this layout too, but has not been run on it";
const MODELOPT_LOADERS: &str = "vLLM reads this layout, but has not been run on it";
const COMFY_LOADERS: &str = "ComfyUI reads this layout, but has not been run on it";
const SOURCE_LOADERS: &str = "those that opened the source";

pub static QUANTO: Layout = Layout {
    name: "quanto",
    family: Family::Quanto,
    code: Code::Byte,
    tile: Tile::Row,
    parts: &[
        part(Suffix("._data"), &[F8_E4M3, F8_E5M2, F8_E4M3FNUZ, I8]),
        part(Suffix("._scale"), FLOAT),
        INPUT_SCALE,
        OUTPUT_SCALE,
    ],
    loaders: QUANTO_LOADERS,
};

pub static QUANTO_PACKED: Layout = Layout {
    name: "quanto-packed",
    code: Code::Opaque,
    tile: Tile::Unknown,
    parts: &[
        part(Suffix("._data._data"), &[U8]),
        part(Suffix("._scale"), FLOAT),
        part(Suffix("._shift"), ANY),
        INPUT_SCALE,
        OUTPUT_SCALE,
    ],
    ..QUANTO
};

pub static MXFP8: Layout = Layout {
    name: "mxfp8",
    family: Family::CompressedTensors,
    code: Code::Byte,
    tile: Tile::Group(32),
    parts: &[part(WEIGHT, &[F8_E4M3]), part(SCALE, POWER)],
    loaders: CT_LOADERS,
};

pub static FP8_CHANNEL: Layout = Layout {
    name: "fp8-channel",
    tile: Tile::Row,
    parts: &[part(WEIGHT, FP8), part(SCALE, FLOAT), INPUT_SCALE],
    ..MXFP8
};

pub static FP8_BLOCK_CT: Layout =
    Layout { name: "fp8-block/compressed-tensors", tile: Tile::Block, ..FP8_CHANNEL };

pub static MXFP4: Layout = Layout {
    name: "mxfp4",
    code: Code::Fp4,
    parts: &[part(Suffix("_packed"), &[U8]), part(SCALE, POWER)],
    ..MXFP8
};

pub static NVFP4: Layout = Layout {
    name: "nvfp4",
    tile: Tile::Group(16),
    parts: &[
        part(Suffix("_packed"), &[U8]),
        part(SCALE, &[F8_E4M3]),
        part(Suffix("_global_scale"), &[F32]),
        optional(Sibling("input_global_scale")),
    ],
    ..MXFP4
};

pub static FP8_BLOCK: Layout = Layout {
    name: "fp8-block",
    family: Family::FineGrained,
    code: Code::Byte,
    tile: Tile::Block,
    parts: &[
        part(WEIGHT, &[F8_E4M3]),
        part(Suffix("_scale_inv"), POWER_OR_FLOAT),
        optional(Sibling("activation_scale")),
    ],
    loaders: FINE_GRAINED_LOADERS,
};

pub static FP4: Layout = Layout {
    name: "fp4",
    code: Code::Fp4,
    tile: Tile::Group(32),
    parts: &[part(WEIGHT, PACKED), part(Suffix("_scale_inv"), POWER_OR_FLOAT)],
    ..FP8_BLOCK
};

pub static FP8_BLOCK_DEEPSEEK: Layout = Layout {
    name: "fp8-block/deepseek",
    parts: &[part(WEIGHT, &[F8_E4M3]), part(Sibling("scale"), POWER_OR_FLOAT)],
    loaders: DEEPSEEK_LOADERS,
    ..FP8_BLOCK
};

pub static FP4_DEEPSEEK: Layout = Layout {
    name: "fp4/deepseek",
    parts: &[part(WEIGHT, PACKED), part(Sibling("scale"), POWER_OR_FLOAT)],
    loaders: DEEPSEEK_LOADERS,
    ..FP4
};

pub static NVFP4_MODELOPT: Layout = Layout {
    name: "nvfp4/modelopt",
    family: Family::ModelOpt,
    code: Code::Fp4,
    tile: Tile::Group(16),
    parts: &[part(WEIGHT, &[U8]), part(SCALE, &[F8_E4M3]), part(Suffix("_scale_2"), &[F32]), INPUT_SCALE],
    loaders: MODELOPT_LOADERS,
};

pub static MXFP4_MODELOPT: Layout = Layout {
    name: "mxfp4/modelopt",
    tile: Tile::Group(32),
    parts: &[part(WEIGHT, &[U8]), part(SCALE, POWER)],
    ..NVFP4_MODELOPT
};

pub static NF3: Layout = Layout {
    name: "nf3",
    family: Family::ModelOpt,
    code: Code::Nf3,
    tile: Tile::Group(32),
    parts: &[part(Suffix("_packed"), &[U8]), part(SCALE, &[F8_E4M3])],
    loaders: "vLLM with an NF3 hybrid loader, which has not been run on it; stock vLLM does not load NF3",
};

pub static FP8_COMFY: Layout = Layout {
    name: "fp8-comfy",
    family: Family::Comfy,
    code: Code::Byte,
    tile: Tile::Whole,
    parts: &[part(WEIGHT, FP8), part(SCALE, FLOAT), part(Sibling("comfy_quant"), &[U8]), INPUT_SCALE],
    loaders: COMFY_LOADERS,
};

pub static FP8_COMFY_LEGACY: Layout = Layout {
    name: "fp8-comfy/legacy",
    parts: &[part(WEIGHT, FP8), part(Sibling("scale_weight"), FLOAT), optional(Sibling("scale_input"))],
    ..FP8_COMFY
};

pub static FP8_TENSOR: Layout = Layout {
    name: "fp8-tensor",
    family: Family::Foreign,
    tile: Tile::Whole,
    loaders: SOURCE_LOADERS,
    ..FP8_CHANNEL
};

/// The dense tier of the earliest published hybrids.
static FP8_EARLY_HYBRID: Layout = Layout {
    name: "fp8-channel/early-hybrid",
    tile: Tile::Row,
    parts: &[part(WEIGHT, FP8), part(Suffix("_scale_fp8"), FLOAT)],
    ..FP8_TENSOR
};

static GPTQ_OR_AWQ: Layout = Layout {
    name: "gptq-or-awq",
    family: Family::Foreign,
    code: Code::Opaque,
    tile: Tile::Unknown,
    parts: &[
        part(Sibling("qweight"), &[I32]),
        part(Sibling("scales"), FLOAT),
        optional(Sibling("qzeros")),
        optional(Sibling("g_idx")),
    ],
    loaders: SOURCE_LOADERS,
};

static PACKED_INTEGERS: Layout = Layout {
    name: "int-packed",
    parts: &[
        part(Suffix("_packed"), &[I32]),
        part(SCALE, FLOAT),
        optional(Suffix("_shape")),
        optional(Suffix("_zero_point")),
        optional(Suffix("_g_idx")),
    ],
    ..GPTQ_OR_AWQ
};

static INT8: Layout = Layout {
    name: "int8",
    parts: &[part(WEIGHT, &[I8]), part(SCALE, FLOAT), optional(Suffix("_zero_point")), INPUT_SCALE],
    ..GPTQ_OR_AWQ
};

static BITSANDBYTES: Layout = Layout {
    name: "bitsandbytes",
    parts: &[
        part(WEIGHT, &[U8]),
        part(Suffix(".absmax"), ANY),
        optional(Suffix(".quant_map")),
        optional(Suffix(".nested_absmax")),
        optional(Suffix(".nested_quant_map")),
        optional(Suffix(".quant_state.bitsandbytes__nf4")),
        optional(Suffix(".quant_state.bitsandbytes__fp4")),
    ],
    ..GPTQ_OR_AWQ
};

/// In the order in which they are tried: the first that fits is the one.
pub static LAYOUTS: &[&Layout] = &[
    &QUANTO,
    &QUANTO_PACKED,
    &MXFP8,
    &FP8_COMFY,
    &FP8_COMFY_LEGACY,
    &FP8_CHANNEL,
    &FP8_BLOCK_CT,
    &FP8_TENSOR,
    &FP8_EARLY_HYBRID,
    &FP8_BLOCK,
    &FP8_BLOCK_DEEPSEEK,
    &FP4,
    &FP4_DEEPSEEK,
    &MXFP4,
    &MXFP4_MODELOPT,
    &NVFP4,
    &NVFP4_MODELOPT,
    &NF3,
    &GPTQ_OR_AWQ,
    &PACKED_INTEGERS,
    &INT8,
    &BITSANDBYTES,
];

/// Layouts that differ only in their scales' name: `weight_scale_inv`, and `scale`.
pub static SCALE_SPELLINGS: [[&Layout; 2]; 2] = [[&FP8_BLOCK, &FP8_BLOCK_DEEPSEEK], [&FP4, &FP4_DEEPSEEK]];
