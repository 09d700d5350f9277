"""Hybrids against a decode that shares no code with ours, written from the formats' definitions."""

import fnmatch

import pytest
import torch
from support import GRANITE, assert_same_bits, download, forge, load, read_json

NF3 = torch.tensor([-1, -0.6047, -0.3563, -0.1275, 0.1275, 0.3563, 0.6047, 1])
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def decode(tensors, weight):
    scales = tensors[f"{weight}_scale"]
    if f"{weight}_packed" in tensors:
        assert scales.view(torch.uint8).max() <= 0x5F
        words = (tensors[f"{weight}_packed"].int().unflatten(1, (-1, 3)) << torch.tensor([0, 8, 16])).sum(2)
        levels, scales = NF3[words[..., None] >> torch.arange(0, 24, 3) & 7], scales.float()
    elif f"{weight}_scale_2" in tensors:
        codes = tensors[weight].long()
        levels, scales = E2M1[torch.stack([codes & 15, codes >> 4], 2)], scales.float() * tensors[f"{weight}_scale_2"]
    else:
        levels, scales = tensors[weight].float(), torch.exp2(scales.float() - 127)
    return (levels.reshape(*scales.shape, -1) * scales[..., None]).flatten(1).bfloat16()


@pytest.mark.parametrize("layers", [2, pytest.param(24, marks=pytest.mark.slow)])
def test_granite_equals_an_independent_decode_and_its_overlay(layers, tmp_path):
    source = download(GRANITE)
    if layers < 24:
        forge("rename", source, source := tmp_path / "source", "--drop", f"layers.{{{layers}..23}}")
    forge("hybrid", source, tmp_path / "hybrid", "--keep-experts", 8, "--verify")
    forge("dequantize", tmp_path / "hybrid", tmp_path / "back")
    stored, back = load(tmp_path / "hybrid"), load(tmp_path / "back")
    # Granite's own stacks come back, with the gate's rows above those of the up projection.
    for layer in range(layers):
        moe = f"model.layers.{layer}.block_sparse_moe"
        gates, ups = back.pop(f"{moe}.input_linear.weight").chunk(2, dim=1)
        for projection, stack in {"gate": gates, "up": ups, "down": back.pop(f"{moe}.output_linear.weight")}.items():
            back |= {f"{moe}.experts.{expert}.{projection}_proj.weight": one for expert, one in enumerate(stack)}
    weights = [name.removesuffix("_scale") for name in stored if name.endswith(".weight_scale")]
    assert len(weights) == layers * (4 + 3 * 32)
    for weight in weights:
        assert_same_bits({weight: back[weight]}, {weight: decode(stored, weight)})

    # vLLM's rule: an entry matches exactly, as a substring, or as a shell wildcard.
    ignore = read_json(tmp_path / "hybrid/config.json")["quantization_config"]["ignore"]
    for module in [name.removesuffix(".weight") for name, tensor in back.items() if tensor.ndim == 2]:
        assert any(entry in module or fnmatch.fnmatch(module, entry) for entry in ignore) != (".experts." in module)

    forge("hybrid", source, tmp_path / "overlay", "--keep-experts", 8, "--overlay")
    forge("apply", source, tmp_path / "overlay", tmp_path / "applied")
    assert_same_bits(load(tmp_path / "applied"), stored)
