"""Tiny models whose sizes all differ and whose values are all random, so that no mix-up can hide."""

import torch
import transformers
from safetensors.torch import save_file


def randomised(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(1.0 if "norm" in name else 0.0, 0.1)
        else:
            tensor.random_(0, config.n_routed_experts)
    return model


def deepseek_v4(**changes):
    sizes = dict(
        vocab_size=300, hidden_size=128, moe_intermediate_size=40, num_hidden_layers=3, num_attention_heads=6,
        head_dim=32, qk_rope_head_dim=8, q_lora_rank=72, o_groups=2, o_lora_rank=24, n_routed_experts=12,
        num_experts_per_tok=2, index_n_heads=5, index_head_dim=16, index_topk=4, sliding_window=16,
        compress_ratios=[128, 4, 0], num_hash_layers=1,
    )  # fmt: skip
    return randomised(transformers.DeepseekV4Config(**sizes | changes))


# The compressor of ratio 128 does nothing until there are more tokens than that.
LONG_TOKENS = torch.arange(300)[None]


def save(tensors, file):
    file.parent.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, file, {"format": "pt"})
    return file
