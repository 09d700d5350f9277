"""ComfyUI as a library on the CPU, with no server, and a tiny Wan to run in it."""

import importlib.machinery
import importlib.util
import sys
from unittest import mock

import torch

# transformers must be imported before the stand-ins are there, or it takes them for the real packages.
from transformers import CLIPTokenizer, T5TokenizerFast  # noqa: F401

# ComfyUI imports these for images and sound, and no model here uses them.
UNUSED = {"torchvision": ["transforms", "transforms.functional", "ops", "models"], "torchsde": [], "av": []}
for package, parts in (UNUSED | {"torchaudio": ["transforms", "functional"]}).items():
    if not importlib.util.find_spec(package):
        for name in [package, *(f"{package}.{part}" for part in parts)]:
            sys.modules[name] = mock.MagicMock(__path__=[], __spec__=importlib.machinery.ModuleSpec(name, None))
importlib.import_module("comfy.cli_args").args.cpu = True
sd, ops, quant_ops, wan = (
    importlib.import_module(f"comfy.{name}") for name in ("sd", "ops", "quant_ops", "ldm.wan.model")
)


def tiny_wan():
    """Its feed-forward layers have 576 rows or columns, which fill no whole tile of scales."""
    sizes = dict(dim=256, ffn_dim=576, num_heads=2, num_layers=2)
    model = wan.WanModel(model_type="t2v", **sizes, operations=ops.disable_weight_init, device="meta")
    tensors = {}
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape)
        if tensor.dim() > 1:
            values /= tensor[0].numel() ** 0.5
        else:
            values = 1 + 0.3 * values if "norm" in name and "bias" not in name else 0.02 * values
        tensors[name] = values.bfloat16()
    return tensors


def forward(file):
    model = sd.load_diffusion_model(str(file)).model
    generator = torch.Generator().manual_seed(1)
    dtype = model.manual_cast_dtype or model.get_dtype()
    shapes = [(1, 16, 2, 8, 8), (1, 7, 4096)]
    latent, text = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    return model.diffusion_model(latent, torch.tensor([500.0]), text).float()


def encode(weight, format, **options):
    """Returns the stored tensors, and what they decode to."""
    layout = quant_ops.QUANT_ALGOS[format]["comfy_tensor_layout"]
    quantized = quant_ops.QuantizedTensor.from_float(weight, layout, **options)
    tensors = quantized.state_dict("weight").items()
    stored = {name: tensor.view(torch.uint8) if "e8m0" in str(tensor.dtype) else tensor for name, tensor in tensors}
    return stored, quantized.dequantize()
