"""The whole DeepSeek-V4 job: from BF16 to the release's form, and from there to transformers and to ranks."""

import re
import shutil

import pytest
import tiny
import torch
from support import assert_same_bits, forge, load, load_strictly, logits, read_json, write_json
from transformers import AutoModelForCausalLM

# Four ranks must each get whole blocks of 128. No value is the default of either side's config.
SIZES = dict(
    vocab_size=304, hidden_size=256, moe_intermediate_size=128, num_attention_heads=8, head_dim=64, q_lora_rank=128,
    o_groups=4, o_lora_rank=128, n_routed_experts=12, index_n_heads=4, index_head_dim=128, routed_scaling_factor=1.25,
    swiglu_limit=0.5, rms_norm_eps=1e-3, rope_theta=5e3, compress_rope_theta=2e4, hc_sinkhorn_iters=3,
    rope_scaling=dict(type="yarn", factor=4.0, original_max_position_embeddings=64, beta_fast=16, beta_slow=2),
)  # fmt: skip
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def logits_of(folder):
    # Whatever the dtype, transformers decodes quantised weights to BF16.
    return logits(load_strictly(AutoModelForCausalLM, folder, dtype=torch.float32).float(), tiny.LONG_TOKENS)


def decoded(tensors):
    """The release's tensors by DeepSeek's published rules, in plain torch."""
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith(".scale")}
    for name, codes in plain.items():
        if (scale := tensors.get(name.removesuffix("weight") + "scale")) is None:
            continue
        scale = 2.0 ** (scale.view(torch.uint8).float() - 127)
        if codes.dtype == torch.int8:
            codes = codes.view(torch.uint8).long()
            values, block = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(1)], (1, 32)
        else:
            values, block = codes.float(), (128, 128)
        scale = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        plain[name] = (values * scale[: len(values), : values.shape[1]]).bfloat16()
    return plain


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    tiny.deepseek_v4(**SIZES).save_pretrained(folder / "trained")
    forge("run", folder / "trained", folder / "release", "--recipe", "dsv4-release", "--verify")
    tiny.save(decoded(load(folder / "release")), folder / "reference/model.safetensors")
    shutil.copy(folder / "trained/config.json", folder / "reference")
    return folder


@pytest.fixture(scope="module")
def expected(models):
    return logits_of(models / "reference")


def test_the_release_form_is_close_to_the_model_and_loads_as_it_is(models, expected):
    release = load(models / "release")
    assert release["layers.1.ffn.experts.3.w2.weight"].dtype == torch.int8
    assert release["layers.1.attn.indexer.wq_b.scale"].dtype == torch.float8_e8m0fnu
    assert read_json(models / "release/config.json")["expert_dtype"] == "fp4"
    forge("diff", models / "trained", models / "release", "--map", "dsv4", "--max-error", 0.13)
    assert torch.equal(logits_of(models / "release"), expected)


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("options", ["--to hf-per-expert", "--to hf --loader transformers", "--loader transformers"])
def test_transformers_gives_equal_logits_with_either_config(models, expected, options, has_config, tmp_path):
    source = shutil.copytree(models / "release", tmp_path / "source", ignore=shutil.ignore_patterns("ckptforge.json"))
    if not has_config:
        (source / "config.json").unlink()
    report = forge("rename", source, tmp_path / "hf", *options.split())
    assert report["compatibility"]["transformers"]["status"] != "no"
    assert torch.equal(logits_of(tmp_path / "hf"), expected)


def test_a_plain_model_goes_to_hf_with_only_deepseeks_config(models, expected, tmp_path):
    forge("rename", models / "reference", tmp_path / "native", "--to", "native")
    own = read_json(tmp_path / "native/inference/config.json")
    assert (own["dim"], own["route_scale"], own["rope_head_dim"], own["original_seq_len"]) == (256, 1.25, 8, 64)
    assert (own["dtype"], own["compress_ratios"], own["n_hash_layers"]) == ("bf16", [128, 4, 0], 1)
    write_json(tmp_path / "native/config.json", own)
    shutil.rmtree(tmp_path / "native/inference")
    assert forge("rename", tmp_path / "native", tmp_path / "hf", "--to", "hf")["warnings"] == []
    assert torch.equal(logits_of(tmp_path / "hf"), expected)


def rank_by_the_rules(release, rank, count):
    plain, tensors = decoded(release), {}
    for name, tensor in release.items():
        if name.endswith("wo_a.scale"):
            continue
        if "wo_a" in name:
            tensor = plain[name]
        if expert := re.search(r"\.experts\.(\d+)\.", name):
            if int(expert[1]) // (SIZES["n_routed_experts"] // count) != rank:
                continue
            tensor = tensor.view(torch.float4_e2m1fn_x2) if tensor.dtype == torch.int8 else tensor
        elif re.search(r"^(embed|head)\.|\.(wq_b|wo_a|attn_sink|weights_proj)\b", name):
            tensor = tensor.chunk(count, 0)[rank]
        elif ".wo_b." in name:
            tensor = tensor.chunk(count, 1)[rank]
        tensors[name] = tensor
    return tensors


@pytest.mark.parametrize("count", [1, 2, 4])
def test_ranks_follow_the_rules_and_merge_back(models, expected, count, tmp_path):
    release = load(models / "release")
    report = forge("rename", models / "release", tmp_path / "ranks", "--ranks", count, "--verify")
    assert report["compatibility"]["deepseek"]["status"] == "untested"
    for rank in range(count):
        name = f"model{rank}-mp{count}.safetensors"
        assert_same_bits(load(tmp_path / "ranks" / name), rank_by_the_rules(release, rank, count))

    forge("rename", tmp_path / "ranks", tmp_path / "back", "--verify")
    plain = {name: tensor for name, tensor in decoded(release).items() if "wo_a" in name}
    assert_same_bits(load(tmp_path / "back"), {name: release[name] for name in release if "wo_a" not in name} | plain)
    forge("diff", models / "release", tmp_path / "ranks", "--max-error", 0)


def test_another_tools_ranks_load_in_transformers_with_the_releases_config(models, expected, tmp_path):
    for rank in range(2):
        tensors = rank_by_the_rules(load(models / "release"), rank, 2)
        tiny.save(tensors, tmp_path / f"ranks/model{rank}-mp2.safetensors")
    config = models / "release/config.json"
    forge("rename", tmp_path / "ranks", tmp_path / "hf", "--to", "hf-per-expert", "--config", config, "--verify")
    assert torch.equal(logits_of(tmp_path / "hf"), expected)
