//! Small random mixtures of experts, with the shapes and values that fast paths get wrong.

use proptest::prelude::*;
use proptest::sample::select;
use safetensors::Dtype::{self, *};
use serde_json::json;

use crate::support::*;

/// All that decides a model.
#[derive(Clone, Debug)]
pub struct Blueprint {
    hidden: usize,
    /// Of attention and the dense MLP. Most formats allow any number of rows.
    rows: usize,
    expert_width: usize,
    experts: usize,
    is_stacked: bool,
    is_tied: bool,
    /// Each tensor has one of these.
    dtypes: Vec<Dtype>,
    seed: u64,
}

impl Blueprint {
    pub fn any() -> impl Strategy<Value = Blueprint> {
        let hidden = prop_oneof![8 => select(&[32, 64, 96, 160][..]), 1 => select(&[1, 17, 48, 131][..])];
        let rows = prop_oneof![select(&[32, 128, 288][..]), 1..200usize];
        let expert_width = prop_oneof![8 => select(&[32, 64][..]), 1 => 1..50usize];
        let dtypes = prop_oneof![
            4 => Just(vec![BF16]),
            1 => Just(vec![F16]),
            1 => Just(vec![F32]),
            2 => Just(vec![BF16, F16, F32]),
        ];
        (hidden, rows, expert_width, 2..4usize, any::<[bool; 2]>(), dtypes, any::<u64>().no_shrink())
            .prop_map(|(hidden, rows, expert_width, experts, [is_stacked, is_tied], dtypes, seed)| {
                Blueprint { hidden, rows, expert_width, experts, is_stacked, is_tied, dtypes, seed }
            })
    }

    /// With rows that every format can hold.
    pub fn in_whole_groups(self) -> Blueprint {
        Blueprint {
            hidden: self.hidden.next_multiple_of(32),
            expert_width: self.expert_width.next_multiple_of(32),
            ..self
        }
    }

    /// A sandbox with the model in `src`. Layer 0 is dense, and layer 1 has the experts.
    pub fn build(&self) -> Sandbox {
        let Blueprint { hidden, rows, expert_width: width, experts, .. } = *self;
        let mut model = Model::new();
        let mut random = fastrand::Rng::with_seed(self.seed);
        // Experts share a dtype, or they could not be stacked.
        let expert_dtype = *random.choice(&self.dtypes).unwrap();
        let mut add = |name: &str, shape: &[usize]| {
            let dtype =
                if name.contains(".experts.") { expert_dtype } else { *random.choice(&self.dtypes).unwrap() };
            model.insert(name.into(), awkward(dtype, shape, &mut random));
        };
        // Large enough for `compress --for storage` to take.
        let vocabulary = 16_411usize.div_ceil(hidden);
        add("model.embed_tokens.weight", &[vocabulary, hidden]);
        if !self.is_tied {
            add("lm_head.weight", &[vocabulary, hidden]);
        }
        add("model.norm.weight", &[hidden]);
        add("model.logit_scale", &[]);
        add("model.unused", &[0, hidden]);
        let [dense, sparse] = [0, 1].map(|layer| format!("model.layers.{layer}"));
        for module in [ATTENTION[0], ATTENTION[1], ATTENTION[2], MLP[0], MLP[1]] {
            add(&format!("{dense}.{module}.weight"), &[rows, hidden]);
        }
        add(&format!("{dense}.self_attn.q_proj.bias"), &[rows]);
        add(&format!("{dense}.mlp.down_proj.weight"), &[hidden, rows.next_multiple_of(width)]);
        add(&format!("{sparse}.self_attn.o_proj.weight"), &[hidden, hidden]);
        add(&format!("{sparse}.mlp.gate.weight"), &[experts, hidden]);
        if self.is_stacked {
            add(&format!("{sparse}.mlp.experts.gate_up_proj"), &[experts, 2 * width, hidden]);
            add(&format!("{sparse}.mlp.experts.down_proj"), &[experts, hidden, width]);
        }
        for expert in (0..experts).filter(|_| !self.is_stacked) {
            for (part, shape) in
                [("gate", [width, hidden]), ("up", [width, hidden]), ("down", [hidden, width])]
            {
                add(&format!("{sparse}.mlp.experts.{expert}.{part}_proj.weight"), &shape);
            }
        }
        model.insert("model.position_ids".into(), Tensor::noise("positions", I64, &[3]));
        model.insert("model.mask".into(), Tensor::noise("mask", U8, &[7]));

        let sandbox = Sandbox::with(&model);
        let config = json!({"model_type": "qwen3_moe", "hidden_size": hidden, "num_experts": experts,
            "num_hidden_layers": 2, "tie_word_embeddings": self.is_tied, "dtype": "bfloat16"});
        sandbox.write_json("src/config.json", config);
        sandbox
    }
}

/// Finite values below 32, which every format holds.
fn awkward(dtype: Dtype, shape: &[usize], random: &mut fastrand::Rng) -> Tensor {
    let subnormal = if dtype == F16 { 2f32.powi(-15) } else { f32::MIN_POSITIVE / 2.0 };
    let profile = random.u8(..12);
    let row = shape.last().copied().unwrap_or(1);
    let value = |at: usize| {
        let bell = random.f32() + random.f32() - 1.0;
        match profile {
            0 => 0.0,
            1 => bell * subnormal,
            2 if (at / row).is_multiple_of(3) => 0.0,
            3 if (at / 32).is_multiple_of(2) => bell * subnormal,
            4 if random.bool() => 0f32.copysign(bell),
            5 => bell * 2f32.powi(random.i32(-40..4)),
            6 if random.u8(..) == 0 => bell * 30.0,
            // Few distinct values, many of them halfway between two codes.
            7 => (bell * 16.0).round() / 16.0,
            _ => bell * 0.1,
        }
    };
    Tensor::new(dtype, shape, &Vec::from_iter((0..shape.iter().product()).map(value)))
}
