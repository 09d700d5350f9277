"""A map that is inferred from a tiny pair converts a deeper model as the built-in map does."""

import diffusers
import pytest
import tiny
import torch
import transformers
from support import SMOLLM, assert_same_bits, download, forge, load, load_strictly, logits


def randomised(model):
    for tensor in model.state_dict().values():
        tensor.normal_()
    return model


def flux(depth):
    sizes = dict(attention_head_dim=8 * depth, num_attention_heads=3, joint_attention_dim=20, pooled_projection_dim=12)
    layers = dict(num_layers=depth, num_single_layers=depth)
    return randomised(diffusers.FluxTransformer2DModel(**sizes, **layers, guidance_embeds=True))


def wan(depth):
    sizes = dict(num_attention_heads=2, attention_head_dim=12, text_dim=10, freq_dim=8, ffn_dim=30, image_dim=14)
    return randomised(diffusers.WanTransformer3DModel(**sizes, added_kv_proj_dim=24, num_layers=depth))


def llama(depth):
    sizes = dict(vocab_size=90, hidden_size=48, num_attention_heads=6, num_key_value_heads=2, intermediate_size=56)
    return tiny.randomised(transformers.LlamaConfig(**sizes, head_dim=8 * depth, num_hidden_layers=depth))


def deepseek_v4(depth):
    ratios = [128, 4, 0] * depth
    return tiny.deepseek_v4(num_hidden_layers=len(ratios), compress_ratios=ratios, n_routed_experts=3 * depth)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("make", [flux, wan, llama, deepseek_v4])
def test_the_map_serves_a_deeper_model_both_ways(make, dtype, tmp_path):
    for name, depth in [("tiny", 1), ("deep", 4)]:
        torch.manual_seed(depth)
        options = dict(save_original_format=False) if make is deepseek_v4 else {}
        make(depth).save_pretrained(tmp_path / name, **options)
        forge("rename", tmp_path / name, tmp_path / f"{name}-native", "--to", "native")
    forge("cast", tmp_path / "tiny", tmp_path / "cast", "--dtype", dtype, "--allow-unmatched")

    report = forge("infer-map", tmp_path / "tiny-native", tmp_path / "cast", "-o", tmp_path / "map.toml")
    assert report["complete"] and report["warnings"] == []
    assert bool(report["casts"]) == (dtype != "f32")
    for source, expected in [("deep-native", "deep"), ("deep", "deep-native")]:
        forge("rename", tmp_path / source, tmp_path / "out", "--map", tmp_path / "map.toml", "--force")
        assert_same_bits(load(tmp_path / "out"), load(tmp_path / expected))


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "granitemoe"])
def test_it_finds_what_transformers_does_between_its_two_forms(family, tmp_path):
    sizes = dict(vocab_size=90, hidden_size=48, num_attention_heads=6, num_key_value_heads=2, intermediate_size=56)
    for name, layers, experts in [("tiny", 1, 2), ("deep", 11, 12)]:
        counts = dict(num_hidden_layers=layers, num_local_experts=experts, num_experts=experts, num_experts_per_tok=2)
        widths = dict(moe_intermediate_size=10, shared_expert_intermediate_size=22)
        model = tiny.randomised(transformers.AutoConfig.for_model(family, **sizes, **counts, **widths))
        model.save_pretrained(tmp_path / name)
        model.save_pretrained(tmp_path / f"{name}-held", save_original_format=False)
    assert forge("infer-map", tmp_path / "tiny", tmp_path / "tiny-held", "-o", tmp_path / "map.toml")["complete"]
    forge("rename", tmp_path / "deep", tmp_path / "out", "--map", tmp_path / "map.toml")
    assert_same_bits(load(tmp_path / "out"), load(tmp_path / "deep-held"))


@pytest.mark.slow
def test_a_real_model_comes_back_by_the_inferred_map(tmp_path):
    smollm = download(SMOLLM)
    forge("rename", smollm, tmp_path / "native", "--to", "native")
    assert forge("infer-map", tmp_path / "native", smollm, "-o", tmp_path / "map.toml")["complete"]
    forge("rename", tmp_path / "native", tmp_path / "hf", "--map", tmp_path / "map.toml")
    ours, theirs = (load_strictly(transformers.AutoModelForCausalLM, folder) for folder in (tmp_path / "hf", smollm))
    assert torch.equal(logits(ours), logits(theirs))
