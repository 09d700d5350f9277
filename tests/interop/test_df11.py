"""Language models against the real dfloat11: its encoder, its files and its loader."""

import copy

import dfloat11_on_cpu
import pytest
import torch
from safetensors import safe_open
from support import GRANITE, LLAMA_MEMBERS, assert_same_bits, download, forge, load, logits, raw, read_json, write_json
from transformers import AutoConfig, AutoModelForCausalLM

dfloat11 = dfloat11_on_cpu.install()

LAYERS = {r"model\.layers\.\d+": LLAMA_MEMBERS}
ENDS = {"lm_head": [], r"model\.embed_tokens": []}


def tiny(family, folder, **options):
    """A random model of a real architecture, in which no two sides are equal by chance."""
    torch.manual_seed(0)
    sizes = dict(vocab_size=200, hidden_size=64, intermediate_size=160, num_hidden_layers=2, num_attention_heads=4)
    config = AutoConfig.for_model(family, pad_token_id=0, **(sizes | options))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model


def official_logits(folder):
    return logits(dfloat11.DFloat11Model.from_pretrained(str(folder), device="cpu"))


@pytest.mark.parametrize(
    "patterns",
    [
        # The reference encodes 4 MB a second, so the whole model is a slow check.
        {r"model\.layers\.(0|7|29)": LLAMA_MEMBERS, r"model\.layers\.3\.mlp\.up_proj": []},
        pytest.param(LAYERS, marks=pytest.mark.slow),
    ],
)
def test_smollm_equals_the_reference_and_both_come_back(smollm, patterns, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.bfloat16)
    theirs = tmp_path / "theirs"
    dfloat11.compress_model(model, patterns, str(theirs), save_single_file=False, check_correctness=False)

    forge("compress", smollm, tmp_path / "ours", "--patterns", theirs / "config.json")
    assert_same_bits(load(tmp_path / "ours"), load(theirs))
    assert (
        read_json(tmp_path / "ours/config.json")["dfloat11_config"]
        == read_json(theirs / "config.json")["dfloat11_config"]
    )

    forge("decompress", tmp_path / "ours", tmp_path / "back")
    assert_same_bits(load(tmp_path / "back"), load(smollm))
    forge("decompress", theirs, tmp_path / "their_back")
    assert_same_bits(load(tmp_path / "their_back"), load(smollm))


@pytest.mark.parametrize("patterns", [None, LAYERS | {r"model\.embed_tokens": []}])
def test_the_official_loader_gives_smollms_logits(smollm, patterns, tmp_path):
    options = ["--patterns", write_json(tmp_path / "patterns.json", patterns)] if patterns else []
    forge("compress", smollm, tmp_path / "ours", "--max-shard-size", "100MB", *options)
    assert read_json(tmp_path / "ours/config.json")["dfloat11_config"]["pattern_dict"] == (patterns or LAYERS)
    expected = logits(AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.bfloat16))
    assert torch.equal(official_logits(tmp_path / "ours"), expected)


@pytest.mark.parametrize(
    "family, options, chosen",
    [
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 24}, "preset `llama`"),
        ("qwen2", {"num_key_value_heads": 2, "tie_word_embeddings": True}, "preset `llama`"),
        ("phi3", {}, "preset `phi4`"),
        ("opt", {"ffn_dim": 160, "word_embed_proj_dim": 32}, "inferred"),
        ("phi", {}, "inferred"),
        ("gptj", {"rotary_dim": 8}, "inferred"),
        ("falcon", {}, "inferred"),
        ("bloom", {}, "inferred"),
        ("starcoder2", {"num_key_value_heads": 2}, "inferred"),
        ("mamba", {}, "inferred"),
        ("mpt", {}, "inferred"),
    ],
)
def test_the_official_loader_runs_what_is_chosen_by_names(family, options, chosen, tmp_path):
    model = tiny(family, tmp_path / "source", **options)
    report = forge("compress", tmp_path / "source", tmp_path / "ours")
    assert chosen in report["stages"][0]["changed"][0]["what"]
    assert sum(name.endswith(".luts") for name in load(tmp_path / "ours")) >= 2
    assert torch.equal(official_logits(tmp_path / "ours"), logits(model))


def test_a_module_that_transformers_renames_on_load_needs_renaming_first(tmp_path):
    model = tiny("gpt_neox", tmp_path / "source")
    assert "--loader dfloat11" in str(forge("compress", tmp_path / "source", tmp_path / "as_is")["warnings"])
    forge("compress", tmp_path / "source", tmp_path / "ours", "--loader", "dfloat11")
    assert torch.equal(official_logits(tmp_path / "ours"), logits(model))


@pytest.mark.parametrize("single_file", [False, True])
@pytest.mark.parametrize(
    "family, options, members",
    [
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 24}, LLAMA_MEMBERS),
        ("llama", {"tie_word_embeddings": True}, LLAMA_MEMBERS),
        ("phi3", {}, ["self_attn.o_proj", "self_attn.qkv_proj", "mlp.gate_up_proj", "mlp.down_proj"]),
    ],
)
def test_what_compress_model_writes_comes_back(family, options, members, single_file, tmp_path):
    source, theirs = tmp_path / "source", tmp_path / "theirs"
    model = tiny(family, source, **options)
    patterns = ENDS | {r"model\.layers\.\d+": members}
    dfloat11.compress_model(
        copy.deepcopy(model), patterns, str(theirs), save_single_file=single_file, check_correctness=False
    )
    forge("decompress", theirs, tmp_path / "back")
    # The config beside a single file does not say that the head is tied, so the copy stays.
    assert_same_bits(load(tmp_path / "back"), model.state_dict() if single_file else load(source))
    for option, value in [("--config", source / "config.json"), ("--shapes", source)]:
        forge("decompress", theirs, tmp_path / option, option, value)
        assert_same_bits(load(tmp_path / option), load(source))


def test_granite_for_storage_is_under_72_percent_and_comes_back(tmp_path):
    granite = download(GRANITE)
    forge("compress", granite, tmp_path / "stored", "--for", "storage")
    sizes = [sum(file.stat().st_size for file in f.glob("*.safetensors")) for f in (tmp_path / "stored", granite)]
    assert sizes[0] < 0.72 * sizes[1]
    forge("decompress", tmp_path / "stored", tmp_path / "back")
    with safe_open(tmp_path / "back/model.safetensors", "pt") as back:
        with safe_open(granite / "model.safetensors", "pt") as source:
            assert sorted(back.keys()) == sorted(source.keys())
            for name in source.keys():
                ours, theirs = back.get_tensor(name), source.get_tensor(name)
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and torch.equal(raw(ours), raw(theirs))
