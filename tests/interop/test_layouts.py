"""ComfyUI's formats in ComfyUI, and codes that are moved between layouts in the loaders of their new one."""

import pytest
import torch
from matrix import run, tiny
from support import assert_same_bits, forge, in_writers, load, load_strictly, logits
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def test_comfyui_writes_the_same_bits_and_runs_ours(tmp_path):
    in_writers("-m", "writers.ours_in_comfyui", tmp_path)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    in_writers("-m", "writers", "gptq", folder)
    return folder


@pytest.mark.parametrize("case", ["awq", "gptq-4-32", "gptq-4-32-asymmetric", "gptq_v2", "gptq-4--1", "gptq-8-32"])
def test_awq_and_gptq_move_to_compressed_tensors_with_their_values(packed, case, tmp_path):
    format = "int8" if "gptq-8" in case else "int4"
    report = forge("quantize", packed / case / "model", tmp_path / "moved", "--format", format, "--verify")
    assert "no rounding" in report["stages"][0]["changed"][0]["what"]
    model = load_strictly(AutoModelForCausalLM, tmp_path / "moved", dtype=torch.float16)
    logits(model)
    expected = load(packed / case / "expected.safetensors")
    assert_same_bits({name: model.state_dict()[name] for name in expected}, expected)


def test_gpt_oss_decodes_as_in_transformers(tmp_path):
    tiny.build("GptOssForCausalLM", run.ARCHITECTURES["GptOssForCausalLM"], tmp_path / "source")
    forge("quantize", tmp_path / "source", tmp_path / "ours", "--format", "mxfp4", "--layout", "gpt-oss", "--verify")
    forge("dequantize", tmp_path / "ours", tmp_path / "back", "--dtype", "bf16")
    stored, back = load(tmp_path / "ours"), load(tmp_path / "back")
    stacks = [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]
    theirs = {name: convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"]) for name in stacks}
    assert_same_bits({name: back[name] for name in stacks}, theirs)
