"""`python -m writers.gguf_in_comfyui FOLDER` runs a GGUF of each of ComfyUI-GGUF's architectures in ComfyUI.

The `gguf` package decodes the tensors, since that node is in no registry.
"""

import importlib
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import gguf
import torch
from matrix.diffusion import models
from safetensors.torch import save_file
from support import forge, load
from tiny_diffusion import SDXL

from .in_comfyui import ops, sd

detection, supported = (importlib.import_module(f"comfy.{name}") for name in ("model_detection", "supported_models"))
TIME, HALF = torch.tensor([500.0]), torch.tensor([0.5])
IMAGE, VIDEO, TEXT = (1, 16, 8, 8), (1, 16, 2, 8, 8), (1, 7, 256)
# The most that the output may differ from the source's, relative to its size.
BUDGETS = {"bf16": 0.0, "q8_0": 0.05, "q4_k_m": 0.4}


@dataclass
class Case:
    """`source` is a class of diffusers, or a module and class of ComfyUI. An input is a value or a shape."""

    architecture: str
    source: str
    # The class of ComfyUI's `supported_models` that it must be taken for.
    taken_for: str
    inputs: list[Any]
    named_inputs: dict[str, Any] = field(default_factory=dict)
    # The sizes that ComfyUI does not read from the tensors, but assumes to be a release's.
    sizes: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


HIDREAM = dict(num_layers=1, num_single_layers=1, num_attention_heads=2, text_emb_dim=64, llama_layers=[0, 1])
HIDREAM |= dict(caption_channels=[256, 256], patch_size=2, in_channels=16, axes_dims_rope=[64, 32, 32])
COSMOS = dict(max_img_h=16, max_img_w=16, max_frames=4, in_channels=16, out_channels=16, patch_spatial=2)
COSMOS |= dict(patch_temporal=1, model_channels=256, num_blocks=2, num_heads=2, crossattn_emb_channels=256)
COSMOS |= dict(pos_emb_cls="rope3d", use_adaln_lora=True)
LUMINA = dict(in_channels=16, dim=256, n_layers=2, n_heads=2, qk_norm=True, cap_feat_dim=256, pad_tokens_multiple=32)
CASES = {
    "flux": Case("flux", "FluxTransformer2DModel", "Flux", [IMAGE, HALF, TEXT], dict(y=(1, 64), guidance=HALF)),
    "flux2": Case("flux", "Flux2Transformer2DModel", "Flux2", [(1, 128, 4, 4), HALF, TEXT], dict(guidance=HALF)),
    "sd3": Case("sd3", "SD3Transformer2DModel", "SD3", [IMAGE, TIME, TEXT], dict(y=(1, 64))),
    "wan": Case("wan", "WanTransformer3DModel", "WAN21_T2V", [VIDEO, TIME, (1, 7, 4096)]),
    "hunyuan-video": Case(
        "hyvid", "HunyuanVideoTransformer3DModel", "HunyuanVideo", [VIDEO, TIME, TEXT], dict(y=(1, 768), guidance=HALF)
    ),
    "ltx": Case(
        "ltxv",
        "LTXVideoTransformer3DModel",
        "LTXV",
        [(1, 128, 1, 4, 4), HALF, TEXT, None],
        sizes=dict(num_attention_heads=8, attention_head_dim=32, caption_channels=256),
        options=dict(num_attention_heads=8, cross_attention_dim=256),
    ),
    "qwen-image": Case(
        "qwen_image",
        "QwenImageTransformer2DModel",
        "QwenImage",
        [(1, 16, 1, 8, 8), HALF, TEXT],
        sizes=dict(num_attention_heads=2, joint_attention_dim=256),
    ),
    "sd1": Case(
        "sd1",
        "UNet2DConditionModel",
        "SD15",
        [(1, 4, 8, 8), TIME, TEXT],
        options=dict(use_linear_projection=False, layers_per_block=2),
    ),
    "sdxl": Case(
        "sdxl",
        "UNet2DConditionModel",
        "SDXL",
        [(1, 4, 8, 8), TIME, (1, 7, 24), (1, 1556)],
        sizes=dict(num_head_channels=32),
        options=SDXL | dict(layers_per_block=2),
    ),
    "aura": Case(
        "aura",
        "aura.mmdit.MMDiT",
        "AuraFlow",
        [(1, 4, 8, 8), HALF, (1, 7, 2048)],
        sizes=dict(dim=256, n_layers=5, n_heads=2, global_conddim=256, max_seq=64),
    ),
    "hidream": Case(
        "hidream",
        "hidream.model.HiDreamImageTransformer2DModel",
        "HiDream",
        [IMAGE, TIME, (1, 64), TEXT, (1, 2, 7, 256)],
        sizes=HIDREAM,
    ),
    "cosmos": Case("cosmos", "cosmos.predict2.MiniTrainDIT", "CosmosT2IPredict2", [VIDEO, HALF, TEXT], sizes=COSMOS),
    "lumina2": Case("lumina2", "lumina.model.NextDiT", "Lumina2", [IMAGE, HALF, TEXT, 7], sizes=LUMINA),
}


def write_source(case, folder):
    """Returns the source, and the file that has the same weights under the names that ComfyUI reads."""
    torch.manual_seed(0)
    native = folder / "native.safetensors"
    folder.mkdir()
    if "." in case.source:
        module, name = f"comfy.ldm.{case.source}".rsplit(".", 1)
        model = getattr(importlib.import_module(module), name)(**case.sizes, operations=ops.disable_weight_init)
        save_file(models.randomised(model).bfloat16().state_dict(), native)
        return native, native
    model = getattr(diffusers, case.source)(**models.DENOISERS[case.source] | case.options)
    torch.nn.Module.to(models.randomised(model), torch.bfloat16).save_pretrained(folder / "source")
    if case.architecture == "qwen_image":
        # The two libraries have the same names for it.
        return folder / "source", folder / "source"
    forge("rename", folder / "source", native, "--to", "native")
    return folder / "source", native


def decoded(reader):
    tensors = {}
    for tensor in reader.tensors:
        recorded = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = recorded.contents() if recorded else tensor.shape[::-1].tolist()
        tensors[tensor.name] = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).reshape(shape)
    return tensors


def in_comfyui(tensors):
    """ComfyUI's model for `tensors`, which must have a parameter for each."""
    model = sd.load_diffusion_model_state_dict(dict(tensors), dict(dtype=torch.float32)).model
    model.diffusion_model.load_state_dict(model.model_config.process_unet_state_dict(dict(tensors)))
    return model


def loaded(case, loader, given):
    """The model that `loader` makes of `given`, with the case's sizes."""
    detect = detection.model_config_from_unet_config

    def at_tiny_size(config, *arguments):
        # ComfyUI tells one UNet from another only by its release's sizes.
        is_unet = case.source == "UNet2DConditionModel"
        found = getattr(supported, case.taken_for)(config) if is_unet else detect(config, *arguments)
        assert type(found).__name__ == case.taken_for, found
        found.unet_config |= case.sizes
        return found

    with mock.patch.object(detection, "model_config_from_unet_config", at_tiny_size):
        return loader(given)


def output(case, model):
    generator = torch.Generator().manual_seed(1)

    def made(value):
        return torch.randn(value, generator=generator) if isinstance(value, tuple) else value

    named = {name: made(value) for name, value in case.named_inputs.items()}
    return model.diffusion_model(*map(made, case.inputs), **named)


def weights_that_the_node_decodes(model, tensors):
    """All other tensors reach the model as raw bytes, unless they are F32 or F16."""
    modules = dict(model.diffusion_model.named_modules())
    layers = (ops.disable_weight_init.Linear, ops.disable_weight_init.Conv2d)
    names = {id(tensor): name for name, tensor in tensors.items()}
    return {
        names[id(tensor)]
        for own, tensor in model.model_config.process_unet_state_dict(dict(tensors)).items()
        if isinstance(modules.get(own.removesuffix(".weight")), layers)
    }


def check(name, folder):
    case = CASES[name]
    source, native = write_source(case, folder)
    tensors = load(native)
    model = loaded(case, in_comfyui, tensors)
    wanted = output(case, model)
    for format, budget in BUDGETS.items():
        path = folder / f"{format}.gguf"
        forge(*(["cast", "--dtype"] if format == "bf16" else ["quantize", "--format"]), format, source, path)
        reader = gguf.GGUFReader(path)
        assert reader.get_field("general.architecture").contents() == case.architecture
        encoded = {tensor.name for tensor in reader.tensors if tensor.tensor_type.name not in ("F32", "F16")}
        assert encoded and not encoded - weights_that_the_node_decodes(model, tensors), name
        values = decoded(reader)
        error = float((output(case, loaded(case, in_comfyui, values)) - wanted).norm() / wanted.norm())
        assert budget / 100 <= error <= budget, (name, format, error)

    forge("dequantize", path, folder / "back.safetensors", "--dtype", "f32")
    back = load(folder / "back.safetensors")
    assert back.keys() == values.keys() and all(torch.equal(back[key].float(), values[key]) for key in values)


if __name__ == "__main__":
    with torch.no_grad():
        for name in sys.argv[2:] or CASES:
            check(name, Path(sys.argv[1]) / name)
