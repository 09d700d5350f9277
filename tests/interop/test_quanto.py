import pytest
import torch
from optimum.quanto import QuantizedModelForCausalLM, freeze, qfloat8_e4m3fn, quantization_map, quantize, requantize
from safetensors.torch import save_file
from support import assert_same_bits, forge, load, logits, read_json, write_json
from transformers import AutoModelForCausalLM


def test_smollm_equals_quanto_and_loads_in_it(smollm, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.bfloat16)
    theirs = QuantizedModelForCausalLM.quantize(model, weights=qfloat8_e4m3fn, exclude="lm_head")
    theirs.save_pretrained(tmp_path / "theirs")

    forge("quantize", smollm, tmp_path / "ours")
    assert_same_bits(load(tmp_path / "ours"), load(tmp_path / "theirs"))
    assert read_json(tmp_path / "ours/quanto_qmap.json") == read_json(tmp_path / "theirs/quanto_qmap.json")

    forge(
        "quantize", smollm, tmp_path / "shards", "--map", tmp_path / "theirs/quanto_qmap.json", "--max-shard-size=60MB"
    )
    expected, found = (QuantizedModelForCausalLM.from_pretrained(tmp_path / name) for name in ("theirs", "shards"))
    assert torch.equal(logits(found._wrapped), logits(expected._wrapped))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_source_dtype_equals_quanto(dtype, tmp_path):
    def build():
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(3, 5, 3), torch.nn.Linear(131, 300), torch.nn.Linear(300, 1, bias=False)]
        return torch.nn.Sequential(*layers).to(dtype)

    theirs = build()
    save_file(theirs.state_dict(), tmp_path / "source.safetensors")
    quantize(theirs, weights=qfloat8_e4m3fn)
    freeze(theirs)
    map_file = write_json(tmp_path / "map.json", quantization_map(theirs))
    forge("quantize", tmp_path / "source.safetensors", tmp_path / "fp8.safetensors", "--map", map_file)
    assert_same_bits(load(tmp_path / "fp8.safetensors"), theirs.state_dict())

    ours, image = build(), torch.randn(1, 3, 4, 133, dtype=dtype)
    requantize(ours, load(tmp_path / "fp8.safetensors"), read_json(tmp_path / "fp8_map.json"))
    with torch.no_grad():
        assert torch.equal(ours(image), theirs(image))
