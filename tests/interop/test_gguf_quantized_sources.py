"""Quantised models as sources of a GGUF: FP4 is repacked, and all else is decoded."""

import gguf
import llama_cpp
import numpy as np
import pytest
import tiny_gguf
import torch
from gguf_checks import assert_same, cast, differing_keys, in_transformers, last_logits
from safetensors.torch import save_file
from support import forge, load, logits, read_json, write_json

SOURCES = {
    "llama-fp8-block": "--format fp8-block",
    "llama-fp8-channel": "--format fp8-channel",
    "llama-int4": "--format int4 --group-size 32",
    "llama-qint4": "--format quanto --qtype qint4",
    "llama-mxfp4": "--format mxfp4",
    "llama-nvfp4": "--format nvfp4",
    "qwen3-nvfp4": "--format nvfp4 --layout modelopt",
    "qwen3_moe-nvfp4": "--format nvfp4 --layout modelopt",
    "granitemoe-nvfp4": "--format nvfp4",
    "deepseek_v3-fp8-block": "--format fp8-block",
    "deepseek_v3-mxfp4": "--format mxfp4",
    "deepseek_v3-nvfp4": "--format nvfp4 --layout modelopt",
}
READ_BY_THE_CONVERTER = [
    "llama-fp8-block",
    "llama-fp8-channel",
    "llama-int4",
    "llama-nvfp4",
    "qwen3-nvfp4",
    "qwen3_moe-nvfp4",
]
V4_YARN = dict(type="yarn", factor=4.0, original_max_position_embeddings=256, beta_fast=32, beta_slow=1)


def calibrate(folder):
    """Gives each NVFP4 weight of a ModelOpt model an input scale of its own."""
    tensors = load(folder)
    modules = [name.removesuffix(".weight_scale_2") for name in tensors if name.endswith(".weight_scale_2")]
    tensors |= {f"{module}.input_scale": torch.tensor(0.01 * (1 + index)) for index, module in enumerate(modules)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "ckptforge.json").unlink()
    for file in folder.glob("*config.json"):
        file.write_text(file.read_text().replace("W4A16_NVFP4", "NVFP4"))


def save_v4_release(folder):
    """A DeepSeek-V4 with the release's names and formats, and with its config spelt as the release's is."""
    tiny_gguf.save("deepseek_v4", folder / "deepseek_v4", rope_scaling=V4_YARN)
    forge("run", folder / "deepseek_v4", folder / "release", "--recipe", "dsv4-release")
    config = read_json(folder / "release/config.json")
    for key in ("layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor", "compress_rates"):
        del config[key]
    stated = {key: tiny_gguf.FAMILIES["deepseek_v4"][key] for key in ("compress_ratios", "num_hash_layers")}
    write_json(folder / "release/config.json", config | stated | dict(rope_scaling=V4_YARN))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    for family in {name.split("-")[0] for name in SOURCES}:
        tiny_gguf.save(family, folder / family)
    for name, options in SOURCES.items():
        forge("quantize", folder / name.split("-")[0], folder / name, *options.split())
    calibrate(folder / "qwen3_moe-nvfp4")
    save_v4_release(folder)
    tiny_gguf.convert_all(
        [(folder / name, folder / f"{name}.gguf", "f32") for name in [*READ_BY_THE_CONVERTER, "release"]]
    )
    return folder


def values(file):
    """Each tensor as llama.cpp's `gguf` package decodes it, times its global scales."""
    tensors = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(file).tensors
    }
    for name in [name for name in tensors if name.endswith(".scale")]:
        weight = name.removesuffix("scale") + "weight"
        tensors[weight] = tensors[weight] * tensors[name].reshape(-1, *[1] * (tensors[weight].ndim - 1))
    return {name: tensor for name, tensor in tensors.items() if not name.endswith((".scale", ".input_scale"))}


def types(file):
    return {name: kind for name, (kind, _, _) in llama_cpp.tensors(file).items()}


@pytest.mark.parametrize("name", READ_BY_THE_CONVERTER)
def test_the_file_equals_the_converters(models, name, tmp_path):
    ours = cast(models / name, tmp_path / "ours.gguf")
    assert_same(llama_cpp.tensors(ours), llama_cpp.tensors(models / f"{name}.gguf"))
    # These keys keep llama.cpp from rounding uncalibrated inputs to FP4. The converter has them only for ModelOpt.
    own = {"general.tensor_extra.name", "general.tensor_extra.prec_a4"} if name == "llama-nvfp4" else set()
    assert differing_keys(ours, models / f"{name}.gguf") == own


@pytest.mark.parametrize("name", SOURCES)
def test_the_values_are_those_that_dequantize_gives(models, name, tmp_path):
    ours = cast(models / name, tmp_path / "ours.gguf")
    forge("dequantize", models / name, tmp_path / "plain", "--dtype", "f32")
    found, expected = values(ours), values(cast(tmp_path / "plain", tmp_path / "plain.gguf"))
    assert sorted(found) == sorted(expected)
    for tensor in expected:
        # NVFP4's two scales are multiplied in another order.
        np.testing.assert_allclose(found[tensor], expected[tensor], rtol=5e-7 if "nvfp4" in name else 0, err_msg=tensor)

    if "fp4" in name:
        stored = types(ours)
        matrices = [
            tensor for tensor in stored if tensor.endswith(("attn_output.weight", "_exps.weight", "ffn_up.weight"))
        ]
        assert {stored[tensor] for tensor in matrices} == {name.split("-")[1].upper()}


@pytest.mark.parametrize("name", [name for name in SOURCES if "fp4" in name])
def test_llama_cpp_runs_repacked_fp4_unless_a_warning_says_otherwise(models, name, tmp_path):
    forge("dequantize", models / name, tmp_path / "plain", "--dtype", "f32")
    report = forge("cast", models / name, tmp_path / "ours.gguf", "--dtype", "f32")
    prompt, found = last_logits(tmp_path / "ours.gguf", tmp_path)
    expected = logits(in_transformers(tmp_path / "plain"), prompt)[0, -1]
    # llama.cpp rounds the activations to 8 bits.
    is_right = bool((found - expected).norm() < 0.05 * expected.norm())
    assert is_right != any("ignores NVFP4's global scales" in warning for warning in report["warnings"])
    assert is_right or name in ("granitemoe-nvfp4", "deepseek_v3-nvfp4")


def test_stacked_fp4_experts_give_the_same_blocks(models, tmp_path):
    forge("rename", models / "deepseek_v3-mxfp4", tmp_path / "stacked", "--map", "experts", "--to", "stacked")
    one_by_one = cast(models / "deepseek_v3-mxfp4", tmp_path / "one-by-one.gguf")
    assert_same(llama_cpp.tensors(cast(tmp_path / "stacked", tmp_path / "stacked.gguf")), llama_cpp.tensors(one_by_one))


def test_deepseek_v4_equals_the_converters(models, tmp_path):
    """The converter makes Q8_0 of what was FP8, whatever type it is asked for. Here that is a choice of weights."""
    theirs = models / "release.gguf"
    fp8 = [name for name, tensor in load(models / "release").items() if tensor.dtype == torch.float8_e4m3fn]
    chosen = [word for name in fp8 for word in ("--include", name)]
    forge("quantize", models / "release", tmp_path / "ours.gguf", "--format", "q8_0", *chosen)
    assert {"Q8_0", "MXFP4", "BF16", "F32", "I32"} == set(types(theirs).values())
    assert_same(llama_cpp.tensors(tmp_path / "ours.gguf"), llama_cpp.tensors(theirs))
    # The release has no chat template, and the converter adds one of llama.cpp's. It calls every V4 MXFP4_MOE.
    assert differing_keys(tmp_path / "ours.gguf", theirs) == {"tokenizer.chat_template", "general.file_type"}


def test_deepseek_v4_reads_back(models, tmp_path):
    tokens = torch.arange(300)[None]
    ours = cast(models / "deepseek_v4", tmp_path / "ours.gguf")
    forge("dequantize", ours, tmp_path / "back", "--dtype", "f32")
    expected = logits(in_transformers(models / "deepseek_v4"), tokens)
    assert torch.equal(logits(in_transformers(tmp_path / "back"), tokens), expected)

    forge("dequantize", models / "release.gguf", tmp_path / "theirs", "--dtype", "f32")
    assert read_json(tmp_path / "theirs/config.json") == read_json(tmp_path / "back/config.json")
    forge("dequantize", models / "release", tmp_path / "plain", "--dtype", "f32")
    found, plain = load(tmp_path / "theirs"), load(tmp_path / "plain")
    assert sorted(found) == sorted(plain)
    for name, tensor in plain.items():
        # The converter has rounded the FP8 weights again, to Q8_0.
        assert (found[name].float() - tensor.float()).norm() <= 0.01 * tensor.float().norm(), name


@pytest.mark.parametrize("dialect", ["hf", "hf-per-expert"])
def test_deepseek_v4_gives_the_same_tensors_from_each_dialect(models, dialect, tmp_path):
    forge("rename", models / "release", tmp_path / "other", "--to", dialect)
    expected = llama_cpp.tensors(cast(models / "release", tmp_path / "native.gguf"))
    assert_same(llama_cpp.tensors(cast(tmp_path / "other", tmp_path / "other.gguf")), expected)


def test_deepseek_v4_runs_in_llama_cpp():
    pytest.skip("llama.cpp b9222 has no deepseek4")
