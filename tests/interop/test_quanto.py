import pytest
import tiny
import torch
import transformers
from optimum.quanto import QuantizedModelForCausalLM, freeze, qfloat8_e4m3fn, quantization_map, quantize, requantize
from safetensors.torch import save_file
from support import SMOLLM, assert_same_bits, download, forge, load, logits, read_json, write_json
from transformers import AutoModelForCausalLM

QTYPES = ["qfloat8_e4m3fn", "qfloat8_e5m2", "qfloat8_e4m3fnuz", "qint8", "qint4", "qint2"]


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


def assert_equals_quanto(weights, qtype, tmp_path):
    """Quantises and dequantises `weights`, each as a Linear or a Conv2d, both here and in quanto."""
    theirs = torch.nn.Sequential(
        *(
            torch.nn.Linear(1, 1, False) if weight.ndim == 2 else torch.nn.Conv2d(1, 1, 1, bias=False)
            for weight in weights
        )
    )
    for module, weight in zip(theirs, weights, strict=True):
        module.weight = torch.nn.Parameter(weight.clone())
        module.out_features = module.out_channels = len(weight)
        module.in_features = module.in_channels = weight.shape[1]
        module.kernel_size = tuple(weight.shape[2:])
    save_file(theirs.state_dict(), tmp_path / "source.safetensors")
    quantize(theirs, weights=qtype)
    freeze(theirs)
    map_file = write_json(tmp_path / "map.json", quantization_map(theirs))
    forge("quantize", tmp_path / "source.safetensors", tmp_path / "ours", "--map", map_file, "--verify")
    assert read_json(tmp_path / "ours/quanto_qmap.json") == quantization_map(theirs)

    ours, expected = load(tmp_path / "ours"), theirs.state_dict()
    for name, tensor in expected.items():
        # On purpose, 0/0 gives zero here and NaN there. The sign of a zero shift is not stable.
        if name.endswith("._data") and tensor.is_floating_point():
            expected[name] = tensor.view(torch.uint8).masked_fill(tensor.float().isnan(), 0).view(tensor.dtype)
        elif name.endswith("._shift"):
            expected[name], ours[name] = tensor + 0.0, ours[name] + 0.0
    assert_same_bits(ours, expected)

    save_file({name: tensor.contiguous() for name, tensor in expected.items()}, tmp_path / "theirs.safetensors")
    write_json(tmp_path / "theirs_map.json", quantization_map(theirs))
    dtype = str(weights[0].dtype).removeprefix("torch.")
    forge(
        "dequantize",
        tmp_path / "theirs.safetensors",
        tmp_path / "back",
        "--dtype",
        dtype,
        "--shapes",
        tmp_path / "source.safetensors",
    )
    back = load(tmp_path / "back")
    for index, module in enumerate(theirs):
        assert torch.equal(back[f"{index}.weight"], module.weight.dequantize().nan_to_num(0)), index


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("qtype", QTYPES)
def test_every_qtype_equals_quanto_on_odd_shapes(qtype, dtype, tmp_path):
    torch.manual_seed(0)
    shapes = [
        (32, 256),
        (7, 192),
        (5, 320),
        (3, 160),
        (9, 131),
        (2, 64),
        (1, 70),
        (1, 192),
        (6, 3, 3, 3),
        (3, 32, 3, 3),
    ]
    assert_equals_quanto([torch.randn(shape).to(dtype) for shape in shapes], qtype, tmp_path)


@pytest.mark.parametrize("step", [12, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (SMOLLM, torch.bfloat16),
        ("google-t5/t5-small", torch.float32),
        ("timm/resnet18.a1_in1k", torch.float32),
        ("timm/resnet18.a1_in1k", torch.float16),
    ],
)
@pytest.mark.parametrize("qtype", QTYPES)
def test_every_qtype_equals_quanto_on_real_weights(qtype, model, dtype, step, tmp_path):
    weights = [
        weight for _, weight in sorted(load(download(model)).items()) if weight.ndim in (2, 4) and len(weight) < 10_000
    ]
    assert_equals_quanto([weight.to(dtype) for weight in weights[::step]], qtype, tmp_path)


def test_a_tied_head_equals_quantos(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=90,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=96,
        tie_word_embeddings=True,
    )
    model = tiny.randomised(config)
    model.save_pretrained(tmp_path / "source")
    QuantizedModelForCausalLM.quantize(model, weights=qfloat8_e4m3fn).save_pretrained(tmp_path / "theirs")
    forge("quantize", tmp_path / "source", tmp_path / "ours", "--map", tmp_path / "theirs/quanto_qmap.json", "--verify")
    assert_same_bits(load(tmp_path / "ours"), load(tmp_path / "theirs"))
    found, expected = (QuantizedModelForCausalLM.from_pretrained(tmp_path / name) for name in ("ours", "theirs"))
    assert torch.equal(logits(found._wrapped), logits(expected._wrapped))
