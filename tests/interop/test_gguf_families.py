"""Each family's GGUF against llama.cpp's converter, against llama.cpp itself, and read back into transformers."""

import dataclasses
import os
import shutil
import zlib
from pathlib import Path

import gguf
import llama_cpp
import pytest
import tiny_gguf
import tomllib
import torch
import transformers
from gguf_checks import assert_runs_as_in_transformers, assert_same, cast, differing_keys, in_transformers
from support import GRANITE, SMOLLM, assert_same_bits, download, forge, load, logits, read_json, write_json

LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=3.0)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=256)
LINEAR = dict(rope_type="linear", factor=4.0)
VARIANTS = {
    "llama-llama3": dict(rope_scaling=LLAMA3 | dict(original_max_position_embeddings=64), tie_word_embeddings=True),
    "llama-linear": dict(rope_scaling=LINEAR, attention_bias=True, mlp_bias=True),
    "qwen3-yarn": dict(rope_scaling=YARN, tie_word_embeddings=True),
    "gemma3_text-linear": dict(rope_scaling=LINEAR, final_logit_softcapping=6.0),
    "deepseek_v2-lite": dict(q_lora_rank=None),
    "deepseek_v3-yarn": dict(rope_scaling=YARN | dict(mscale=0.7, mscale_all_dim=0.7, beta_fast=32, beta_slow=1)),
}
# The converter takes DeepSeek-V4 only in the release's form, so it has tests of its own.
CASES = {family: {} for family in tiny_gguf.FAMILIES if family != "deepseek_v4"} | VARIANTS
# llama.cpp looks for Phi-3's own tokens in any model whose name has `phi3`, and a model is named after its folder.
CASES["phi4"] = CASES.pop("phi3")
FAST = [case for case in CASES if case in VARIANTS or case in ("mixtral", "qwen2", "qwen3_moe", "granitemoe")]
EVERY_CASE = [case if case in FAST else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
TYPES = ["f32", "f16", "bf16"]

# The keys in which ckptforge differs from the converter on purpose.
DIFFERENCES = {
    # A config that transformers saves has no `scoring_func`. The converter then omits this key, and llama.cpp scores
    # the experts by softmax.
    "deepseek_v3": {"deepseek2.expert_gating_func"},
    "deepseek_v3-yarn": {"deepseek2.expert_gating_func"},
    # The converter omits this key, and llama.cpp does without it only in a model as deep as DeepSeek-V2-Lite.
    "deepseek_v2-lite": {"deepseek2.attention.q_lora_rank"},
    # The converter takes token 107 for the end of a turn, whatever the vocabulary.
    "gemma": {"tokenizer.ggml.eot_token_id"},
    # `refact` splits as `smollm` does, which is the name that these tests give the converter for every family.
    "granite": {"tokenizer.ggml.pre"},
    "granitemoe": {"tokenizer.ggml.pre"},
}


@pytest.fixture(scope="module")
def models(request, tmp_path_factory):
    """A folder with each case that this run needs, and beside each the converter's files."""
    folder = tmp_path_factory.mktemp("families")
    specs = [
        item.callspec for item in request.session.items if item.module is request.module and "case" in item.fixturenames
    ]
    cases = sorted({spec.params["case"] for spec in specs})
    for case in cases:
        tiny_gguf.save(case.split("-")[0].replace("phi4", "phi3"), folder / case, **CASES[case])
    tiny_gguf.convert_all([(folder / case, folder / f"{case}-{kind}.gguf", kind) for case in cases for kind in TYPES])
    return folder


@pytest.mark.parametrize("case", EVERY_CASE)
def test_tensors_and_keys_equal_the_converters(models, case, tmp_path):
    for kind in TYPES:
        ours, theirs = cast(models / case, tmp_path / f"{kind}.gguf", kind), models / f"{case}-{kind}.gguf"
        assert_same(llama_cpp.tensors(ours), llama_cpp.tensors(theirs))
        assert differing_keys(ours, theirs) == DIFFERENCES.get(case, set())


@pytest.mark.parametrize("case", EVERY_CASE)
def test_llama_cpp_runs_it_as_transformers_does(models, case, tmp_path):
    assert_runs_as_in_transformers(cast(models / case, tmp_path / "ours.gguf"), models / case, tmp_path)
    assert forge("inspect", tmp_path / "ours.gguf")["compatibility"]["llama.cpp"]["status"] == "tested"


@pytest.mark.parametrize("case", EVERY_CASE)
def test_the_converters_file_reads_back(models, case, tmp_path):
    source = {name: tensor.float() for name, tensor in load(models / case).items()}
    expected = logits(in_transformers(models / case), torch.arange(300)[None])
    for back, options in [
        (tmp_path / "rebuilt", []),
        (tmp_path / "given", ["--config", models / case / "config.json"]),
    ]:
        forge("dequantize", models / f"{case}-f32.gguf", back, "--dtype", "f32", *options)
        # Adding 1 to one of Gemma's norms rounds it, and nothing else may change.
        torch.testing.assert_close(load(back), source, rtol=0, atol=1e-7 if "gemma" in case else 0)
        torch.testing.assert_close(logits(in_transformers(back), torch.arange(300)[None]), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", ["llama-llama3", "qwen3-yarn", "gemma3_text-linear", "deepseek_v3-yarn"])
def test_the_rope_may_be_spelt_as_in_transformers_4(models, case, tmp_path):
    old = shutil.copytree(models / case, tmp_path / case)
    config = read_json(old / "config.json")
    rope = config.pop("rope_parameters")
    if "full_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    rope["type"] = rope.pop("rope_type")
    write_json(old / "config.json", config | dict(rope_theta=rope.pop("rope_theta"), rope_scaling=rope))
    ours, theirs = cast(old, tmp_path / "old.gguf"), models / f"{case}-f32.gguf"
    assert_same(llama_cpp.tensors(ours), llama_cpp.tensors(theirs))
    assert differing_keys(ours, theirs) == DIFFERENCES.get(case, set())


@pytest.mark.parametrize(
    "case, rename",
    [
        ("llama-linear", "--map llama --to native"),
        ("mixtral", "--map mistral --to native"),
        ("mixtral", "--map mistral --to early-mixtral"),
        ("mixtral", "--map experts --to stacked"),
        ("qwen3_moe", "--map experts --to stacked"),
        ("granitemoe", "--map experts --to granite-stacked"),
        ("deepseek_v3-yarn", "--map dsv3 --to native"),
        ("deepseek_v3-yarn", "--map experts --to stacked"),
    ],
)
def test_other_dialects_give_the_same_tensors(models, case, rename, tmp_path):
    forge("rename", models / case, tmp_path / "other", *rename.split())
    assert sorted(load(tmp_path / "other")) != sorted(load(models / case))
    ours = cast(tmp_path / "other", tmp_path / "ours.gguf", "bf16")
    assert_same(llama_cpp.tensors(ours), llama_cpp.tensors(models / f"{case}-bf16.gguf"))


@pytest.mark.parametrize("family", tiny_gguf.FAMILIES)
def test_the_defaults_are_those_of_transformers(family):
    def defaults(name):
        file = tomllib.loads((Path(__file__).parents[2] / f"mappings/gguf/families/{name}.toml").read_text())
        return {key: value for base in file.get("extends", []) for key, value in defaults(base).items()} | file.get(
            "defaults", {}
        )

    config = transformers.AutoConfig.for_model(family)
    theirs = {field.name: field.default for field in dataclasses.fields(config)}
    rope = config.rope_parameters
    theirs["rope_theta"] = rope.get("full_attention", rope.get("main", rope))["rope_theta"]
    ours = {key: value.get("or-null") if isinstance(value, dict) else value for key, value in defaults(family).items()}
    shared = sorted(set(ours) & set(theirs))
    assert len(shared) > 8
    assert {key: ours[key] or None for key in shared} == {key: theirs[key] or None for key in shared}


@pytest.mark.parametrize("case", ["gemma3_text-linear"])
@pytest.mark.parametrize("is_as_released", [True, False])
def test_gemma_3_loses_only_its_vision_tower(models, case, is_as_released, tmp_path):
    text = in_transformers(models / case)
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=32)
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path / "whole", save_original_format=is_as_released)
    tiny_gguf.save_sentencepiece(tmp_path / "whole")

    report = forge("cast", tmp_path / "whole", tmp_path / "ours.gguf", "--dtype", "f32")
    assert any("vision tower" in warning for warning in report["warnings"])
    assert_same(llama_cpp.tensors(tmp_path / "ours.gguf"), llama_cpp.tensors(models / f"{case}-f32.gguf"))
    forge(
        "dequantize",
        tmp_path / "ours.gguf",
        tmp_path / "back",
        "--config",
        tmp_path / "whole/config.json",
        "--dtype",
        "f32",
    )
    torch.testing.assert_close(logits(in_transformers(tmp_path / "back")), logits(text), rtol=0, atol=1e-4)


def digests(file):
    """A large file's keys and its tensors' checksums. The file is removed, so that only one is on disk at a time."""
    tensors = gguf.GGUFReader(file).tensors
    found = {tensor.name: (tensor.tensor_type, list(tensor.shape), zlib.crc32(tensor.data)) for tensor in tensors}
    found |= llama_cpp.keys(file)
    file.unlink()
    return found


RELEASED = [SMOLLM, pytest.param(GRANITE, marks=pytest.mark.slow)]


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_model_equals_the_converters(name, tmp_path):
    # The converter would name the model after the hash that its folder has in the cache.
    folder = shutil.copytree(download(name), tmp_path / name.split("/")[1], copy_function=os.symlink)
    theirs = digests(llama_cpp.convert(folder, tmp_path / "theirs.gguf", "bf16"))
    ours = digests(cast(folder, tmp_path / "ours.gguf", "bf16"))
    # The converter names Granite's pre-tokenizer `refact` by its hash, though tokenizer.json defines GPT-2's.
    differences = {"tokenizer.ggml.pre"} if name == GRANITE else set()
    assert {key for key in ours | theirs if ours.get(key) != theirs.get(key)} == differences


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_model_runs_and_reads_back(name, tmp_path):
    ours = cast(download(name), tmp_path / "ours.gguf")
    # On the usual prompt two of Granite's experts score within 6e-7 of each other, so rounding decides which one runs.
    assert_runs_as_in_transformers(ours, download(name), tmp_path, "The capital of France is")
    forge("dequantize", ours, tmp_path / "back", "--dtype", "f32")
    back = load(tmp_path / "back")
    assert_same_bits({key: tensor.bfloat16() for key, tensor in back.items()}, load(download(name)))
