"""The presets and the shape rules, on tiny models of diffusers' real architectures."""

import copy
import json

import dfloat11_on_cpu
import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors import safe_open
from safetensors.torch import save_file
from support import assert_same_bits, forge, load, read_json
from tiny_diffusion import MODELS as MAPPED

dfloat11 = dfloat11_on_cpu.install()

HEADS = dict(num_attention_heads=2, attention_head_dim=16)
FLUX = HEADS | dict(num_layers=2, num_single_layers=2, joint_attention_dim=24, axes_dims_rope=(4, 6, 6))
MODELS = {
    "flux": ("Flux", FLUX | dict(pooled_projection_dim=8)),
    "chroma": ("Chroma", FLUX | dict(approximator_hidden_dim=48)),
    "sd35-large": ("SD3", HEADS | dict(num_layers=38, joint_attention_dim=24, caption_projection_dim=32)),
    "wan": ("Wan", HEADS | dict(num_layers=2, text_dim=24, ffn_dim=80)),
    "qwen-image": ("QwenImage", HEADS | dict(num_layers=2, joint_attention_dim=24)),
    "hidream": (
        "HiDreamImage",
        HEADS | dict(patch_size=2, num_layers=1, num_single_layers=2, caption_channels=[8, 8], text_emb_dim=8),
    ),
    "comfy-ernie": ("ErnieImage", dict(hidden_size=32, num_attention_heads=2, num_layers=2, ffn_hidden_size=80)),
}


def build(family, options):
    torch.manual_seed(0)
    name = next(name for name in dir(diffusers) if name in (f"{family}Transformer{n}DModel" for n in "23"))
    model = getattr(diffusers, name)(**options).to(torch.bfloat16).eval()
    # Some layers start at zero, which dfloat11 cannot encode.
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return model


def compress_by_preset(source, target, preset):
    changed = forge("compress", source, target)["stages"][0]["changed"]
    assert any(f"preset `{preset}`" in line["what"] for line in changed), changed


@pytest.mark.parametrize("preset", MODELS)
def test_a_preset_fits_its_model_and_dfloat11s_files_need_no_shapes(preset, tmp_path):
    model = build(*MODELS[preset])
    model.save_pretrained(tmp_path / "source")
    compress_by_preset(tmp_path / "source", tmp_path / "ours", preset)

    patterns = read_json(tmp_path / "ours/config.json")["dfloat11_config"]["pattern_dict"]
    dfloat11.compress_model(model, patterns, str(tmp_path / "theirs"), check_correctness=False)
    assert_same_bits(load(tmp_path / "ours"), load(tmp_path / "theirs"))
    forge("decompress", tmp_path / "theirs", tmp_path / "back")
    assert_same_bits(load(tmp_path / "back"), load(tmp_path / "source"))


def test_the_official_loader_runs_flux_from_one_file(tmp_path):
    model, file = build(*MODELS["flux"]), tmp_path / "flux.safetensors"
    model.save_pretrained(tmp_path / "source")
    compress_by_preset(tmp_path / "source", file, "flux")
    with safe_open(file, "pt") as opened:
        patterns = json.loads(opened.metadata()["dfloat11_config"])["pattern_dict"]
    blank = copy.deepcopy(model)
    for parameter in blank.parameters():
        torch.nn.init.zeros_(parameter)
    loaded = dfloat11.DFloat11Model.from_single_file(str(file), patterns, blank, device="cpu")

    inputs = [torch.randn(shape, dtype=torch.bfloat16) for shape in [(1, 6, 64), (1, 3, 24), (1, 8), (1,)]]
    inputs += [torch.zeros(6, 3), torch.zeros(3, 3)]
    with torch.no_grad():
        assert torch.equal(loaded(*inputs).sample, model(*inputs).sample)


NARROW_SD3 = dict(num_layers=24, num_attention_heads=2, attention_head_dim=8, caption_projection_dim=16)
# Each preset's model and options, and the preset that ComfyUI has for its native names.
FOR_MAPS = {
    "flux2": ("flux2", dict(num_attention_heads=1, num_single_layers=1), "comfy-flux2"),
    "zimage": ("zimage", dict(dim=128, n_heads=1, n_kv_heads=1, n_layers=8), "comfy-zimage"),
    "sdxl": ("sdxl", dict(transformer_layers_per_block=1), "comfy-sdxl"),
    "sd3-medium": ("sd3", NARROW_SD3, None),
    "sd35-medium": ("sd35", NARROW_SD3 | dict(dual_attention_layers=list(range(13))), None),
    "hunyuan-video": ("hunyuan-video", dict(num_attention_heads=1, num_single_layers=1), None),
    "ltx": ("ltx", {}, None),
}


# The stand-in for the kernel takes several seconds for SD3's 24 groups, and for SDXL's 30.
@pytest.mark.parametrize(
    "preset", [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("sd")) for name in FOR_MAPS]
)
def test_the_official_loader_runs_the_preset_of_a_family_that_has_a_key_map(preset, tmp_path):
    name, options, for_comfyui = FOR_MAPS[preset]
    case = MAPPED[name]
    model = case.build(**options).bfloat16()
    model.save_pretrained(tmp_path / "source")
    compress_by_preset(tmp_path / "source", tmp_path / "ours", preset)
    blank = copy.deepcopy(model)
    for parameter in blank.parameters():
        torch.nn.init.zeros_(parameter)
    loaded = dfloat11.DFloat11Model.from_pretrained(str(tmp_path / "ours"), bfloat16_model=blank, device="cpu")
    assert torch.equal(case.run(loaded), case.run(model))

    if for_comfyui:
        forge("rename", tmp_path / "source", tmp_path / "native.safetensors", "--to", "native")
        compress_by_preset(tmp_path / "native.safetensors", tmp_path / "comfy.safetensors", for_comfyui)
        assert plain_values(tmp_path / "comfy.safetensors") == plain_values(tmp_path / "ours")


def plain_values(path):
    """What stays uncompressed, whatever its names and order."""
    tensors = [tensor for tensor in load(path).values() if tensor.dtype == torch.bfloat16]
    return sorted(tensor.float().flatten().sort().values.tolist() for tensor in tensors)


def each(prefixes, shapes):
    return {f"{prefix}{name}": shape for prefix in prefixes for name, shape in shapes.items()}


def krea_block(hidden, keys, inner):
    attention = each(["attn."], {"wq": (hidden, hidden), "gate": (hidden, hidden), "wo": (hidden, hidden)})
    attention |= each(["attn.wk", "attn.wv"], {"": (keys, hidden)})
    mlp = {"mlp.gate": (inner, hidden), "mlp.up": (inner, hidden), "mlp.down": (hidden, inner)}
    return attention | mlp | {"prenorm.scale": (hidden,), "postnorm.scale": (hidden,)}


# Models in ComfyUI's names that have few biases or none. diffusers' converters vouch for the names and shapes.
COMFY = {
    "comfy-flux2": (
        "Flux2",
        "flux2",
        FLUX | dict(axes_dims_rope=(4, 4, 4, 4)),
        each(
            ["double_blocks.0.img_", "double_blocks.0.txt_"],
            {"attn.qkv": (96, 32), "attn.proj": (32, 32), "mlp.0": (192, 32), "mlp.2": (32, 96)},
        )
        | each(["single_blocks.0."], {"linear1": (288, 32), "linear2": (32, 128)})
        | each(["double_stream_modulation_img", "double_stream_modulation_txt"], {".lin": (192, 32)})
        | {"single_stream_modulation.lin": (96, 32), "img_in": (32, 128)},
    ),
    "comfy-cosmos": (
        "Cosmos",
        "cosmos",
        HEADS | dict(num_layers=1, text_embed_dim=24, adaln_lora_dim=8),
        each(["blocks.0.self_attn.", "blocks.0.cross_attn."], {"q_proj": (32, 32), "output_proj": (32, 32)})
        | each(["blocks.0.self_attn."], {"k_proj": (32, 32), "v_proj": (32, 32)})
        | each(["blocks.0.cross_attn."], {"k_proj": (32, 24), "v_proj": (32, 24)})
        | each(["blocks.0.mlp."], {"layer1": (128, 32), "layer2": (32, 128)})
        | each(
            [f"blocks.0.adaln_modulation_{part}." for part in ("self_attn", "cross_attn", "mlp")],
            {"1": (8, 32), "2": (96, 8)},
        )
        | {"t_embedder.1.linear_1": (32, 32), "t_embedder.1.linear_2": (96, 32), "x_embedder.proj.1": (32, 68)},
    ),
    "comfy-qwen-image21": (
        "QwenImage21",
        "qwen_image21",
        HEADS | dict(num_layers=1, context_in_dim=24, axes_dims_rope=(4, 6, 6)),
        each([f"transformer_blocks.0.attn.to_{part}" for part in ("q", "k", "v", "out.0")], {"": (32, 32)})
        | each(["transformer_blocks.0.img_mlp."], {"gate_up": (192, 32), "out": (32, 96)})
        | {"modulation.1": (128, 32), "img_in": (32, 64)},
    ),
    "comfy-krea2": (
        "Krea2",
        "krea2",
        HEADS
        | dict(num_layers=1, num_key_value_heads=1, intermediate_size=80, timestep_embed_dim=8)
        | dict(text_hidden_dim=24, text_num_attention_heads=2, text_num_key_value_heads=2, text_intermediate_size=48)
        | dict(axes_dims_rope=(4, 6, 6)),
        each(["blocks.0."], krea_block(32, 16, 80))
        | each(["txtfusion.layerwise_blocks.0.", "txtfusion.refiner_blocks.0."], krea_block(24, 24, 48))
        | {"tmlp.0": (32, 8), "tmlp.2": (32, 32), "tproj.1": (192, 32), "txtmlp.1": (32, 24), "txtmlp.3": (32, 32)}
        | each(["tmlp.0", "tmlp.2", "txtmlp.1", "txtmlp.3"], {".bias": (32,)})
        | {"tproj.1.bias": (192,)},
    ),
}


@pytest.mark.parametrize("preset", COMFY)
def test_a_comfyui_file_needs_neither_config_nor_shapes(preset, tmp_path):
    family, converter, options, shapes = COMFY[preset]
    source = {name + ".weight" * (len(shape) == 2): torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    real = build(family, options).state_dict()
    converted = getattr(single_file_utils, f"convert_{converter}_transformer_checkpoint_to_diffusers")(dict(source))
    assert {name: tensor.shape for name, tensor in converted.items()} == {name: real[name].shape for name in converted}

    save_file(source, tmp_path / "source.safetensors")
    compress_by_preset(tmp_path / "source.safetensors", tmp_path / "ours.safetensors", preset)
    save_file(load(tmp_path / "ours.safetensors"), tmp_path / "bare.safetensors")
    forge("decompress", tmp_path / "bare.safetensors", tmp_path / "back.safetensors")
    assert_same_bits(load(tmp_path / "back.safetensors"), source)
