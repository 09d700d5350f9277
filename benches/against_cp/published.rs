//! Generated checkpoints in the layouts that only other tools write. The codes are random, and the scales constant.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use safetensors::Dtype::{self, BF16, F8_E4M3, F16, F32, I8, I32, U8, U32};
use serde_json::{Map, Value, json};

use crate::error::Result;

/// So many matrices of this shape are 537 MB in BF16.
const COUNT: usize = 64;
const ROWS: usize = 2048;
const WIDTH: usize = 2048;

#[derive(Clone, Copy)]
pub enum Published {
    Gptq,
    GptqDescAct,
    Awq,
    Nf4,
    Bitsandbytes8,
    Mlx,
    TorchAo,
    ModelOptInt4,
    Quark,
    GptOssMxfp4,
    /// Not quantised: the source of the writer of that layout.
    GptOss,
}

/// The end of a tensor's name, its dtype and shape, and bytes that are repeated to fill it.
type Piece = (&'static str, Dtype, Vec<usize>, Vec<u8>);

impl Published {
    fn pieces(self) -> Vec<Piece> {
        let mut random = fastrand::Rng::with_seed(2);
        let noise: Vec<u8> = (0..1_000_003).map(|_| random.u8(..)).collect();
        // This byte, repeated, is a small positive float in any of the types.
        let scales = |name, dtype, shape: &[usize]| (name, dtype, shape.to_vec(), vec![0x30]);
        let codes = |name, dtype, shape: &[usize]| (name, dtype, shape.to_vec(), noise.clone());
        let groups = WIDTH / 128;
        let gptq = |group_of: fn(usize) -> usize| {
            let order = (0..WIDTH).flat_map(|column| (group_of(column) as u32).to_le_bytes()).collect();
            vec![
                codes("qweight", I32, &[WIDTH / 8, ROWS]),
                codes("qzeros", I32, &[groups, ROWS / 8]),
                scales("scales", F16, &[groups, ROWS]),
                ("g_idx", I32, vec![WIDTH], order),
            ]
        };
        let awq = |[weight, zeros, scale]: [&'static str; 3]| {
            vec![
                codes(weight, I32, &[WIDTH, ROWS / 8]),
                codes(zeros, I32, &[groups, ROWS / 8]),
                scales(scale, F16, &[groups, ROWS]),
            ]
        };
        match self {
            Published::Gptq => gptq(|column| column / 128),
            Published::GptqDescAct => gptq(|column| column * 1237 % WIDTH / 128),
            Published::Awq => awq(["qweight", "qzeros", "scales"]),
            Published::Quark => awq(["weight", "weight_zero_point", "weight_scale"]),
            Published::Nf4 => {
                let state = json!({"blocksize": 64, "shape": [ROWS, WIDTH], "nested_blocksize": 256, "nested_offset": 0.1});
                let state = state.to_string().into_bytes();
                vec![
                    codes("weight", U8, &[ROWS * WIDTH / 2, 1]),
                    codes("weight.absmax", U8, &[ROWS * WIDTH / 64]),
                    scales("weight.quant_map", F32, &[16]),
                    scales("weight.nested_absmax", F32, &[ROWS * WIDTH / 64 / 256]),
                    scales("weight.nested_quant_map", F32, &[256]),
                    ("weight.quant_state.bitsandbytes__nf4", U8, vec![state.len()], state),
                ]
            }
            Published::Bitsandbytes8 => {
                vec![codes("weight", I8, &[ROWS, WIDTH]), scales("SCB", F32, &[ROWS])]
            }
            Published::Mlx => vec![
                codes("weight", U32, &[ROWS, WIDTH / 8]),
                scales("scales", BF16, &[ROWS, WIDTH / 64]),
                scales("biases", BF16, &[ROWS, WIDTH / 64]),
            ],
            Published::TorchAo => {
                let finite = noise.iter().map(|byte| byte & 0xfe).collect();
                vec![
                    ("_weight_qdata", F8_E4M3, vec![ROWS, WIDTH], finite),
                    scales("_weight_scale", F32, &[ROWS, 1]),
                ]
            }
            Published::ModelOptInt4 => vec![
                codes("weight", U8, &[ROWS / 2, WIDTH]),
                scales("weight_scale", F32, &[ROWS, groups]),
                scales("pre_quant_scale", F32, &[WIDTH]),
            ],
            Published::GptOssMxfp4 => vec![
                codes("experts.gate_up_proj_blocks", U8, &[4, 5760, 90, 16]),
                ("experts.gate_up_proj_scales", U8, vec![4, 5760, 90], vec![120]),
            ],
            Published::GptOss => {
                let values = noise.iter().flat_map(|byte| [*byte, byte & 0x80 | 0x3c]).collect();
                vec![("experts.gate_up_proj", BF16, vec![4, 2880, 5760], values)]
            }
        }
    }

    fn config(self) -> Value {
        let block = match self {
            Published::Gptq | Published::GptqDescAct => {
                json!({"quant_method": "gptq", "bits": 4, "sym": false})
            }
            Published::Awq => json!({"quant_method": "awq"}),
            Published::Nf4 | Published::Bitsandbytes8 => json!({"quant_method": "bitsandbytes"}),
            Published::Mlx => json!({"bits": 4, "group_size": 64}),
            Published::TorchAo => json!({"quant_method": "torchao"}),
            Published::ModelOptInt4 => json!({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}),
            Published::Quark => {
                json!({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "int4"}}})
            }
            Published::GptOssMxfp4 => json!({"quant_method": "mxfp4"}),
            Published::GptOss => return json!({"model_type": "gpt_oss"}),
        };
        json!({"model_type": "llama", "quantization_config": block})
    }

    pub fn generate(self, folder: &Path) -> Result<()> {
        fs::create_dir(folder)?;
        fs::write(folder.join("config.json"), self.config().to_string())?;
        // gpt-oss's matrices have the release's shape, so fewer make up that size.
        let is_gpt_oss = matches!(self, Published::GptOss | Published::GptOssMxfp4);
        let module = if is_gpt_oss { "mlp" } else { "mlp.up_proj" };
        let layers = if is_gpt_oss { 4 } else { COUNT };
        let pieces = self.pieces();
        let size_of = |(_, dtype, shape, _): &Piece| shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let mut header = Map::new();
        let mut end = 0;
        for (layer, piece) in (0..layers).flat_map(|layer| pieces.iter().map(move |piece| (layer, piece))) {
            let entry = json!({"dtype": piece.1.to_string(), "shape": piece.2, "data_offsets": [end, end + size_of(piece)]});
            header.insert(format!("model.layers.{layer}.{module}.{}", piece.0), entry);
            end += size_of(piece);
        }
        let mut header = Value::Object(header).to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut file = BufWriter::new(File::create(folder.join("model.safetensors"))?);
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        for piece in pieces.iter().cycle().take(layers * pieces.len()) {
            let (size, pattern) = (size_of(piece), &piece.3);
            (0..size)
                .step_by(pattern.len())
                .try_for_each(|at| file.write_all(&pattern[..pattern.len().min(size - at)]))?;
        }
        Ok(file.flush()?)
    }
}
