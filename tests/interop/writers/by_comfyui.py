import json

import torch

from .common import save, save_expected, under
from .in_comfyui import encode, tiny_wan

ROTATED = dict(convrot=True, convrot_groupsize=64)
# Each has its format, the encoder's options, and what else the marker says.
CASES = {
    "e4m3": ("float8_e4m3fn", dict(scale="recalculate"), {}),
    "e5m2": ("float8_e5m2", dict(scale="recalculate"), {}),
    "mxfp8": ("mxfp8", {}, {}),
    "nvfp4": ("nvfp4", {}, {}),
    "int8": ("int8_tensorwise", {}, {}),
    "int8-row": ("int8_tensorwise", dict(per_channel=True), {}),
    "int8-convrot": ("int8_tensorwise", dict(per_channel=True, **ROTATED), ROTATED),
    "w4a4": ("convrot_w4a4", dict(convrot_groupsize=64), dict(params=dict(convrot_groupsize=64))),
}


def write(folder):
    plain = {name: tensor for name, tensor in tiny_wan().items() if name.startswith("blocks.0.")}
    for case, (format, options, settings) in CASES.items():
        stored, decoded, markers = dict(plain), {}, {}
        for name, weight in plain.items():
            if weight.dim() == 2 and name.endswith(".weight"):
                module = name.removesuffix(".weight")
                tensors, decoded[name] = encode(weight.float(), format, **options)
                stored |= under(module, tensors)
                markers[module] = {"format": format} | settings
        header = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": markers})}
        save(stored, folder / f"{case}-header/model/model.safetensors", header)
        for module, marker in markers.items():
            stored[f"{module}.comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
        save(stored, folder / f"{case}/model/model.safetensors")
        for name in (case, f"{case}-header"):
            save_expected(folder / name, decoded, rounds_otherwise=bool(settings))
