"""Each format's bits against its own library's, and its logits in transformers against `dequantize`."""

from types import SimpleNamespace

import ckptforge
import pytest
import tiny
import torch
import transformers
from llmcompressor import model_free_ptq
from support import (
    SMOLLM,
    TOKENS,
    assert_same_bits,
    download,
    forge,
    load,
    load_strictly,
    logits,
    read_json,
    write_json,
)
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from transformers import AutoModelForCausalLM, CompressedTensorsConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(
    scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "timm/resnet18.a1_in1k"]
)
def real(request, extent, tmp_path_factory):
    """A real model's first layers or all of it, and the options that select its matrices."""
    name, folder = request.param, tmp_path_factory.mktemp("real") / "source"
    later = (
        []
        if extent == "whole" or "resnet" in name
        else ["--drop", r"re:.*(layers|block)\.([2-9]|\d\d)\..*|shared|model\.embed_tokens"]
    )
    forge("rename", download(name), folder, *later)
    return SimpleNamespace(folder=folder, options=["--include", "fc"] if "resnet" in name else [])


def quantised(real, tmp_path, *options):
    """Our tensors, and the source's with those that we took set apart."""
    forge("quantize", real.folder, tmp_path / "ours", *real.options, *options, "--verify")
    ours, plain = load(tmp_path / "ours"), load(real.folder)
    taken = {name: plain.pop(name) for name in list(plain) if name not in ours or ours[name].dtype != plain[name].dtype}
    assert taken
    return ours, plain, taken


def both(test):
    """Runs in CI on the first layers, and in .ci/slow on whole models."""
    extents = ["first layers", pytest.param("whole", marks=pytest.mark.slow)]
    return pytest.mark.parametrize("extent", extents, scope="module")(test)


def test_verify_finds_a_tied_head_that_the_config_calls_quantised(tmp_path):
    source = download(SMOLLM)
    model_free_ptq(source, tmp_path, scheme="FP8_DYNAMIC", ignore=["model.embed_tokens"], max_workers=1, device="cpu")
    _, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert set(info["missing_keys"]) == {"lm_head.weight_scale"}
    with pytest.raises(ckptforge.CheckFailed, match="calls modules quantised that are not: lm_head"):
        ckptforge.verify(tmp_path)


@both
@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("FP8_DYNAMIC", ["fp8-channel"]),
        ("FP8_BLOCK", ["fp8-block", "--layout", "compressed-tensors"]),
        ("MXFP8A16", ["mxfp8", "--scale-rule", "compressed-tensors"]),
        ("MXFP4A16", ["mxfp4"]),
        ("W8A8", ["int8"]),
        ("W4A16", ["int4"]),
        ("W4A16_ASYM", ["int4", "--asymmetric"]),
    ],
)
def test_equals_llm_compressor(real, scheme, options, tmp_path):
    ours, plain, _ = quantised(real, tmp_path, "--format", *options)
    # A tied head has no tensor, but the config must still call it plain.
    ignore = sorted({"lm_head", *(name.removesuffix(".weight") for name in plain)})
    model_free_ptq(real.folder, tmp_path / "theirs", scheme=scheme, ignore=ignore, max_workers=1, device="cpu")
    assert_same_bits(ours, load(tmp_path / "theirs"))

    (tmp_path / "theirs/ckptforge.json").unlink(missing_ok=True)
    assert forge("verify", tmp_path / "theirs", "--against", real.folder)["lossy"]
    [mine], [other] = (
        read_json(tmp_path / side / "config.json")["quantization_config"]["config_groups"].values()
        for side in ("ours", "theirs")
    )
    for kind in ("weights", "input_activations"):
        assert (mine[kind] is None) == (other[kind] is None)
        assert all(other[kind][key] == value for key, value in (mine[kind] or {}).items())


def quantiser(scale_format):
    return SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=(128, 128), scale_fmt=scale_format))


@both
@pytest.mark.parametrize(
    ("layout", "scale_format", "part"), [("deepseek", "float", "weight_scale_inv"), ("deepseek-v4", "ue8m0", "scale")]
)
def test_blocks_equal_transformers(real, layout, scale_format, part, tmp_path):
    ours, theirs, taken = quantised(real, tmp_path, "--format", "fp8-block", "--layout", layout)
    for name, weight in taken.items():
        # It takes only whole blocks, and zeros change no block's largest value.
        rows, columns = weight.shape
        padded = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
        codes, scales = Fp8Quantize(quantiser(scale_format)).convert({name: padded}).values()
        theirs |= {name: codes[:rows, :columns], name.removesuffix("weight") + part: scales}
    assert_same_bits(ours, theirs)


@both
@pytest.mark.parametrize("layout", ["current", "legacy"])
def test_comfy_follows_comfyuis_arithmetic(real, layout, tmp_path):
    ours, theirs, taken = quantised(real, tmp_path, "--format", "fp8-comfy", "--layout", layout)
    for name, weight in taken.items():
        module, scale = name.removesuffix("weight"), weight.abs().max().float() / 448
        theirs[name] = (weight * (1 / scale).to(weight.dtype)).clamp(-448, 448).to(E4M3)
        if layout == "legacy":
            theirs |= {module + "scale_weight": scale, "scaled_fp8": torch.empty(0, dtype=E4M3)}
        else:
            mark = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
            theirs |= {module + "weight_scale": scale, module + "comfy_quant": mark}
    assert_same_bits(ours, theirs)


@both
@pytest.mark.parametrize(("element", "format"), [(E4M3, "mxfp8"), (torch.float4_e2m1fn_x2, "mxfp4")])
@pytest.mark.parametrize(
    ("rule", "mode"), [("ceil", ScaleCalculationMode.RCEIL), ("floor", ScaleCalculationMode.FLOOR)]
)
def test_mx_equals_torchao(real, element, format, rule, mode, tmp_path):
    ours, theirs, taken = quantised(real, tmp_path, "--format", format, "--layout", "modelopt", "--scale-rule", rule)
    for name, weight in taken.items():
        scales, codes = to_mx(weight, element, 32, mode)
        theirs |= {name: codes.view(ours[name].dtype), f"{name}_scale": scales.view(torch.uint8)}
    assert_same_bits(ours, theirs)


@both
def test_nvfp4_follows_modelopts_formula(real, tmp_path):
    ours, theirs, taken = quantised(real, tmp_path, "--format", "nvfp4", "--layout", "modelopt")
    for name, weight in taken.items():
        fused = next(
            (
                parts
                for parts in (["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"])
                if name.split(".")[-2] in parts
            ),
            None,
        )
        siblings = [taken[name.replace(name.split(".")[-2], part)] for part in fused] if fused else [weight]
        whole = max(sibling.abs().max().float() for sibling in siblings) / (6 * 448)
        blocks = weight.float().unflatten(1, (-1, 16))
        scales = blocks.abs().amax(2) / (6 * whole)
        scales = torch.where(scales == 0, 1.0, scales).clamp(2**-9, 448).to(E4M3)
        scaled = (blocks / (scales.float() * whole)[..., None]).flatten(1)
        midpoints = (E2M1[1:] + E2M1[:-1]) / 2
        codes = (
            torch.bucketize(scaled.abs(), midpoints) + torch.isin(scaled.abs(), midpoints[1::2]) + 8 * scaled.signbit()
        )
        theirs |= {
            name: (codes[:, 0::2] | codes[:, 1::2] << 4).byte(),
            f"{name}_scale": scales,
            f"{name}_scale_2": whole,
        }
    assert_same_bits(ours, theirs)


def assert_loads_with_the_logits_of_dequantize(source, options, tmp_path, tokens=TOKENS):
    report = forge("quantize", source, tmp_path / "ours", *options)
    forge("dequantize", tmp_path / "ours", tmp_path / "back")
    found, expected, original = (
        load_strictly(AutoModelForCausalLM, folder, dtype=torch.bfloat16)
        for folder in (tmp_path / "ours", tmp_path / "back", source)
    )
    if "fp8-channel" in options or "compressed-tensors" in options:
        # These schemes also quantise activations, which no checkpoint holds.
        found(tokens)
        for module in found.modules():
            module.quantization_enabled = False
    assert torch.equal(logits(found, tokens), logits(expected, tokens))
    assert not torch.equal(logits(expected, tokens), logits(original, tokens))
    return report


@pytest.mark.parametrize(
    "format", ["fp8-channel", "mxfp8", "mxfp4", "nvfp4", "int4 --group-size 64", "int4 --group-size 32 --asymmetric"]
)
def test_smollm_loads_in_transformers(smollm, format, tmp_path):
    assert assert_loads_with_the_logits_of_dequantize(smollm, ["--format", *format.split()], tmp_path)[
        "loaders"
    ].startswith("transformers")


def test_a_tier_and_a_mix_load_in_transformers(smollm, tmp_path):
    tier = write_json(tmp_path / "tier.json", {"module_prefixes": ["layers.1.mlp.gate_up_proj", "self_attn.qkv_proj"]})
    forge("quantize", smollm, tmp_path / "first", "--format", "nvfp4", "--include", "down_proj")
    assert_loads_with_the_logits_of_dequantize(tmp_path / "first", ["--format", "mxfp8", "--tier", tier], tmp_path)
    assert forge("inspect", tmp_path / "ours")["layouts"] == {"mxfp8": 92, "nvfp4": 30}


def test_ragged_blocks_are_reported_as_beyond_transformers(smollm, tmp_path):
    for layout in ("deepseek", "compressed-tensors"):
        report = forge("quantize", smollm, tmp_path / layout, "--format", "fp8-block", "--layout", layout)
        assert "not transformers" in report["loaders"]

    # It cannot run this one either, but it can decode the weights.
    config, folder = CompressedTensorsConfig(dequantize=True), tmp_path / "compressed-tensors"
    theirs = load_strictly(AutoModelForCausalLM, folder, dtype=torch.bfloat16, quantization_config=config).state_dict()
    forge("dequantize", folder, tmp_path / "back")
    ours = load(tmp_path / "back")
    assert_same_bits(ours, {name: theirs[name] for name in ours})


WIDE = dict(
    vocab_size=90,
    hidden_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    intermediate_size=384,
)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", ["fp8-block"]),
        ("llama", ["fp8-block", "--layout", "deepseek-v4"]),
        ("llama", ["fp8-block", "--layout", "compressed-tensors"]),
        ("qwen3_moe", ["fp8-block"]),
        ("qwen3_moe", ["fp8-channel"]),
        ("mixtral", ["fp8-channel"]),
    ],
)
def test_whole_blocks_and_stacked_experts_load_in_transformers(family, options, tmp_path):
    experts = (
        {}
        if family == "llama"
        else dict(num_local_experts=3, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=128)
    )
    model = tiny.randomised(transformers.AutoConfig.for_model(family, **WIDE, **experts)).bfloat16()
    model.save_pretrained(tmp_path / "source", save_original_format=False)
    report = assert_loads_with_the_logits_of_dequantize(tmp_path / "source", ["--format", *options], tmp_path)
    assert report["loaders"].startswith("transformers") and report["output"]["bytes"] < 0.55 * report["input"]["bytes"]


def test_deepseek_v4_in_release_form_dequantises_to_transformers_values(tmp_path):
    model = tiny.deepseek_v4(
        hidden_size=256,
        moe_intermediate_size=128,
        num_attention_heads=8,
        q_lora_rank=128,
        o_lora_rank=64,
        n_routed_experts=4,
    )
    model.bfloat16().save_pretrained(tmp_path / "saved")
    forge("rename", tmp_path / "saved", tmp_path / "release", "--to", "native")
    tensors, expected = load(tmp_path / "release"), {}
    for name, (rows, columns) in [
        (name, tensor.shape) for name, tensor in tensors.items() if name.endswith(".weight") and tensor.ndim == 2
    ]:
        if ".experts." in name:
            codes, grid = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8), (rows, columns // 32)
        elif (
            "shared_experts" in name
            or name.split(".")[-2] in ("wq_a", "wq_b", "wo_a", "wo_b")
            or name.endswith("attn.wkv.weight")
        ):
            codes, grid = (torch.randn(rows, columns) * 4).to(E4M3), (-(-rows // 128), -(-columns // 128))
        else:
            continue
        scales = torch.randint(119, 123, grid, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        tensors |= {name: codes, name.removesuffix("weight") + "scale": scales}
        expected[name] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)
    tiny.save(tensors, tmp_path / "release/model.safetensors")
    (tmp_path / "release/ckptforge.json").unlink()
    block = dict(
        activation_scheme="dynamic", fmt="e4m3", quant_method="fp8", scale_fmt="ue8m0", weight_block_size=[128, 128]
    )
    write_json(
        tmp_path / "release/config.json",
        read_json(tmp_path / "saved/config.json") | dict(quantization_config=block, expert_dtype="fp4"),
    )

    forge("verify", tmp_path / "release")
    forge("dequantize", tmp_path / "release", tmp_path / "bf16")
    assert_same_bits({name: tensor for name, tensor in load(tmp_path / "bf16").items() if name in expected}, expected)

    (tmp_path / "recipe.toml").write_text('stage = [{ kind = "dequantize" }, { kind = "rename", to = "hf" }]')
    forge("run", tmp_path / "release", tmp_path / "hf", "--recipe", tmp_path / "recipe.toml", "--verify")
    assert read_json(tmp_path / "hf/config.json") == read_json(tmp_path / "saved/config.json")
    forge("rename", tmp_path / "release", tmp_path / "apart", "--to", "hf-per-expert")
    assert "drops the scales" in forge("rename", tmp_path / "release", tmp_path / "stacked", "--to", "hf")["loaders"]
    forge("dequantize", tmp_path / "stacked", tmp_path / "unpacked")
    assert_same_bits(load(tmp_path / "unpacked"), load(tmp_path / "hf"))
    folders = ["release", "hf", "apart"]
    first, *others = (
        logits(load_strictly(AutoModelForCausalLM, tmp_path / name, dtype=torch.bfloat16), tiny.LONG_TOKENS)
        for name in folders
    )
    assert [torch.equal(first, other) for other in others] == [True, True]
