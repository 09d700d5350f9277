import pytest
import torch
from support import assert_same_bits, forge, load, load_strictly, logits, write_json
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from transformers import AutoModelForCausalLM


def decoded(tensors):
    """Every weight in BF16, by the format's definition."""
    weights = {name: tensor for name, tensor in tensors.items() if not name.endswith("_scale")}
    for name, codes in weights.items():
        if (scales := tensors.get(f"{name}_scale")) is not None:
            weights[name] = (codes.float() * torch.exp2(scales.float() - 127).repeat_interleave(32, 1)).bfloat16()
    return weights


@pytest.mark.parametrize("tier", [None, ["layers.1.mlp.gate_up_proj", "self_attn.qkv_proj"]])
def test_smollm_loads_in_transformers_with_the_logits_of_the_decode(smollm, tier, tmp_path):
    options = ["--tier", write_json(tmp_path / "tier.json", {"module_prefixes": tier})] if tier else []
    forge("quantize", smollm, tmp_path / "ours", "--format", "mxfp8", *options)
    ours = load(tmp_path / "ours")
    assert sum(name.endswith("_scale") for name in ours) == (92 if tier else 210)

    expected = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.bfloat16)
    original = logits(expected)
    expected.load_state_dict(decoded(ours), strict=False)
    found = logits(load_strictly(AutoModelForCausalLM, tmp_path / "ours", dtype=torch.bfloat16))
    assert torch.equal(found, logits(expected)) and not torch.equal(found, original)


def test_smollm_equals_torchao_under_the_ceil_rule(smollm, tmp_path):
    forge("quantize", smollm, tmp_path / "ours", "--format", "mxfp8")
    theirs = load(smollm)
    for name in [name for name in theirs if name.endswith("_proj.weight")]:
        scales, theirs[name] = to_mx(theirs[name], torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
        theirs[f"{name}_scale"] = scales.view(torch.uint8)
    assert_same_bits(load(tmp_path / "ours"), theirs)
